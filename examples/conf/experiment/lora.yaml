# @package _global_
# Add data.path=FILE, a play with an empty line between speeches, such as Tiny Shakespeare.
defaults:
  - override /data: custom
  - override /model: custom
  - override /task: custom

data:
  _target_: lora.dialogues
  collate: lora.pad
  path: ???
  pretrained: ${model.pretrained}
  longest: 48
  held_out: 48
model:
  _target_: lora.with_adapter
  pretrained: distilbert/distilgpt2
  rank: 8
task:
  _target_: lora.Answering
  pretrained: ${model.pretrained}
optimizer:
  lr: 2.0e-3
trainer:
  max_steps: 80
  batch_size: 8
  eval_batch_size: 8
  eval_every: 20
checkpoint:
  trainable_only: true
