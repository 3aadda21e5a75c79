# PyTorch's ReduceLROnPlateau, stepped after each evaluation on trainer.monitor.
name: plateau
warmup_steps: 0 # updates of linear warm-up; auto is a tenth of the run, at most 100
min_lr: 0.0
factor: 0.1
patience: 10 # evaluations
threshold: 1.0e-4 # the relative gain that counts as one
cooldown: 0 # evaluations
