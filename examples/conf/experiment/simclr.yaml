# @package _global_
# Add data.path=DIR, the folder with Fashion-MNIST's four IDX files.
defaults:
  - override /data: idx
  - override /model: custom
  - override /task: custom

model:
  _target_: simclr.Encoder
  width: 24
task:
  _target_: simclr.Contrastive
  temperature: 0.2
optimizer:
  lr: 3.0e-3
trainer:
  epochs: 6
  batch_size: 256
  monitor: val/neighbour_accuracy
