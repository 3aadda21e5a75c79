# @package _global_
# A perceptron on Fashion-MNIST. Add data.path=DIR, the folder with the four IDX files.
defaults:
  - override /data: idx
  - override /model: mlp

data:
  labels: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
model:
  width: 512
  dropout: 0.2
  norm: batch
task:
  label_smoothing: 0.1
optimizer:
  lr: 2.0e-3
  weight_decay: 0.05
trainer:
  epochs: 20
  batch_size: 256
  monitor: val/accuracy
