# @package _global_
defaults:
  - override /data: custom
  - override /model: custom
  - override /task: custom

data:
  _target_: sequences.RunningMaximum
  collate: sequences.pad
model:
  _target_: sequences.Tagger
task:
  _target_: sequences.FocalLoss
  gamma: 2.0
optimizer:
  lr: 0.02
trainer:
  epochs: 10
  monitor: val/accuracy
