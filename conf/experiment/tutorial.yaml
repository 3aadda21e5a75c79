# @package _global_
# The small GPT of docs/tutorial.md, on the characters of input.txt.
defaults:
  - override /data: text
  - override /model: gpt
  - override /scheduler: wsd

data:
  path: input.txt
  context: 32
  val_fraction: 0.02
model:
  depth: 2
  width: 32
  init: xavier
optimizer:
  betas: [0.9, 0.95]
scheduler:
  warmup_steps: 100
trainer:
  max_steps: 400
  batch_size: 16
  eval_every: 100
