# Weights, gradients and optimizer state are all shared out (FSDP2).
name: fsdp
timeout_minutes: 30.0 # the longest wait for one collective, or for one batch
sync_batch_norm: true # on CUDA, BatchNorm takes its statistics from all ranks
