# @package _global_
# Does the narrow MLP's best rate suit the wide one? Run it with --multirun, which trains each width
# with and without muP.
data:
  points: 12000
  arms: 6
model:
  depth: 3
trainer:
  max_steps: 400
  eval_every: 100
sweep:
  by: [model.mup_base, model.width]

hydra:
  sweeper:
    params:
      model.mup_base: null,{width:32}
      model.width: 32,128,512
      optimizer.lr: 0.001,0.002,0.004,0.008,0.016,0.032,0.064,0.128
      seed: 0,1,2
