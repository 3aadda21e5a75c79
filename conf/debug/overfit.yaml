# @package _global_
# Train and validate on one batch. A sound model drives its loss to nearly zero.
debug:
  name: overfit
trainer:
  max_steps: 500
  eval_every: 50
