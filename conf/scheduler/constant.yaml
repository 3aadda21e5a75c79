# The peak rate throughout.
name: constant
warmup_steps: 0 # updates of linear warm-up; auto is a tenth of the run, at most 100
