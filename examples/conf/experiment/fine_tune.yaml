# @package _global_
defaults:
  - override /data: custom
  - override /model: custom

data:
  _target_: fine_tune.reviews
  collate: fine_tune.tokenise
model:
  _target_: fine_tune.classifier
  freeze: [distilbert.embeddings]
optimizer:
  lr: 5.0e-5
  groups:
    - { pattern: "*classifier", lr_scale: 10.0 }
trainer:
  epochs: 2
  batch_size: 16
