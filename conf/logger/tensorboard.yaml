# Event files in the run's tensorboard/ folder. Needs the tensorboard extra.
name: tensorboard
