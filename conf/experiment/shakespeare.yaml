# @package _global_
# nanoGPT's CPU model on Tiny Shakespeare, by characters. Add data.path=FILE.
defaults:
  - override /data: text
  - override /model: gpt
  - override /optimizer: muon
  - override /scheduler: wsd
  - override /precision: amp

optimizer:
  lr: 0.03
  momentum: 0.9
  adamw_lr_scale: 0.4
  betas: [0.9, 0.95]
scheduler:
  warmup_steps: 20
  decay_share: 0.6
trainer:
  max_steps: 500
  batch_size: 12
  eval_every: 250
  eval_batch_size: 96
