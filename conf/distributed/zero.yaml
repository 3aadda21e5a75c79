# As ddp, with the optimizer's state shared out (ZeroRedundancyOptimizer).
name: zero
timeout_minutes: 30.0 # how long a rank waits for the others in one exchange
sync_batch_norm: true # on CUDA, BatchNorm takes its statistics from all ranks
