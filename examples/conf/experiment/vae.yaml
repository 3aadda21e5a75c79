# @package _global_
# Add data.path=DIR, the folder with Fashion-MNIST's four IDX files.
defaults:
  - override /data: idx
  - override /model: custom
  - override /task: custom

model:
  _target_: vae.VAE
  width: 512
  latent: 16
task:
  _target_: vae.Elbo
  annealing_share: 0.3
optimizer:
  lr: 2.0e-3
trainer:
  epochs: 10
  batch_size: 128
  clip_norm: null
