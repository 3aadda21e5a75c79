# Warm-up, then half a cosine down to min_lr at the end of the run.
name: cosine
warmup_steps: auto # updates of linear warm-up; auto is a tenth of the run, at most 100
min_lr: 0.0
interval: step # or epoch: the cosine moves once per epoch
