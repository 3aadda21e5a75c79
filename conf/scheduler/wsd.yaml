# Warm-up, steady at the peak, then a straight line down to min_lr.
name: wsd
warmup_steps: auto # updates of linear warm-up; auto is a tenth of the run, at most 100
min_lr: 0.0
decay_share: 0.2 # of the run
