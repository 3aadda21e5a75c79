# @package _global_
# Four convolutions with BatchNorm on Fashion-MNIST. Add data.path=DIR, the folder with the IDX files.
defaults:
  - override /data: idx
  - override /model: cnn
  - override /scheduler: onecycle
  - override /precision: amp

data:
  labels: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
  val_fraction: 0.05
  flip: true
model:
  channels: [32, 64]
  convs_per_stage: 2
  width: 256
  dropout: 0.3
task:
  label_smoothing: 0.1
optimizer:
  lr: 4.0e-3
  weight_decay: 0.1
trainer:
  epochs: 10
  batch_size: 128
  monitor: val/accuracy
