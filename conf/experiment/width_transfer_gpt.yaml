# @package _global_
# The study of width_transfer, on a GPT. Run it with --multirun, and add data.path=FILE.
# muP carries over all of the base model's faults, so that needs a start and a warm-up that suit it.
defaults:
  - override /data: text
  - override /model: gpt
  - override /scheduler: wsd

data:
  context: 32
  val_fraction: 0.02
model:
  depth: 2
  init: xavier
optimizer:
  betas: [0.9, 0.95]
scheduler:
  warmup_steps: 100
  decay_share: 0.5
trainer:
  max_steps: 300
  batch_size: 8
  eval_every: 300
sweep:
  by: [model.mup_base, model.width]

hydra:
  sweeper:
    params:
      model.mup_base: null,{width:32}
      model.width: 32,64,256
      optimizer.lr: 0.001,0.002,0.004,0.008,0.016,0.032
      seed: 0,1,2
