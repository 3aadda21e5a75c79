# @package _global_
# Add data.path=DIR, the folder with Fashion-MNIST's four IDX files.
defaults:
  - override /data: idx
  - override /model: custom
  - override /task: custom
  - override /optimizer: adam
  - override /scheduler: wsd

data:
  val_fraction: 0.02
model:
  _target_: gan.GAN
  width: 32
  latent: 32
task:
  _target_: gan.Adversarial
optimizer:
  lr: 1.0e-3
  betas: [0.5, 0.999]
trainer:
  max_steps: 2500
  batch_size: 64
  clip_norm: null
  ema_decay: 0.99
  monitor: null # neither loss says how good the images are
