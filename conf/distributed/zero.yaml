# As ddp, with the optimizer's state shared out (ZeroRedundancyOptimizer).
name: zero
timeout_minutes: 30.0 # the longest wait for one collective, or for one batch
sync_batch_norm: true # on CUDA, BatchNorm takes its statistics from all ranks
