# @package _global_
# What clipping buys. Run it with --multirun. Plain SGD on a deeper network shows it best: without
# clipping, the higher rates break training.
defaults:
  - override /optimizer: sgd

model:
  depth: 4
  width: 64
  init: kaiming
trainer:
  epochs: 20

hydra:
  sweeper:
    params:
      optimizer.lr: 0.01,0.03,0.1,0.3,1.0,3.0
      trainer.clip_norm: 0.25,1.0,null
      seed: 0,1,2
