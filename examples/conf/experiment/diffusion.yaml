# @package _global_
# Add data.path=DIR, the folder with Fashion-MNIST's four IDX files.
defaults:
  - override /data: idx
  - override /model: custom
  - override /task: custom
  - override /scheduler: wsd

data:
  val_fraction: 0.02
model:
  _target_: diffusion.UNet
  width: 32
task:
  _target_: diffusion.Denoising
  sampling_steps: 30
optimizer:
  lr: 3.0e-3
trainer:
  max_steps: 1500
  batch_size: 64
  eval_every: 250
  ema_decay: 0.99
