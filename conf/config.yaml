# One run is one option from each group, and the keys below. Override any of them on the command
# line: python train.py optimizer=sgd optimizer.lr=0.05 trainer.epochs=10
defaults:
  - _self_
  - data: spiral
  - model: mlp
  - task: auto
  - optimizer: adamw
  - scheduler: cosine
  - precision: fp32
  - distributed: auto
  - logger: local
  - experiment: none
  - debug: none
  - override hydra/help: truestep
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0 # of the weights, the order of examples, dropout and augmentation; the split has its own
device: auto # CUDA, then MPS, then CPU; or cpu, cuda, cuda:1, mps
resume: null # a run folder to continue
fork: null # a checkpoint, or a run folder, from which a new run goes on
code: null # for a run or sweep that goes on: saved runs its copy of your code, current today's
init_from: null # a run folder, checkpoint, state dict or .safetensors file with the first weights
init_partial: false # let init_from skip keys that are missing, unexpected or of another shape
report: true # false skips the figures and report.html
allow: [] # findings to accept that would stop the run; a refusal prints the name

trainer:
  epochs: 30
  max_steps: null # where set, the length of the run and of the schedule, in updates
  max_examples: null # or the length in examples, rounded up to whole updates
  max_tokens: null # or in tokens, for data=text and data=tokens
  max_minutes: null # save and stop (exit 75) after training this long
  batch_size: 64 # examples per update, over all ranks and micro-batches
  micro_batch_size: null # most examples per forward pass on one rank; auto halves on out-of-memory
  virtual_ranks: null # fixed parts of a batch: the number of real ranks then changes no bit
  eval_batch_size: auto # over all ranks; auto is up to four times batch_size
  clip_norm: 1.0 # limit on the gradient's global L2 norm; auto follows recent norms; null is off
  skip_spikes: false # leave out an update whose loss or gradient norm is far above the recent ones
  log_every: 10 # updates between lines of metrics.jsonl
  eval_every: null # updates between evaluations; null is once per epoch
  sample_every: null # updates between calls of a task's samples(); null is four times in a run
  monitor: val/loss # what best.pt, plateau, early stopping and sweep ranking go by; null: the last
  monitor_mode: auto # min, max, or auto from the metric's name
  patience: null # stop after this many evaluations without a new best
  ema_decay: null # keep a moving average of the weights (0.999, say), and evaluate that
  diverge_factor: 10.0 # a loss this many times the first one (or 1) has exploded; null is off
  diverge_patience: 20 # ... and after this many such updates in a row the run has diverged
  checks: true # the doctor's cheap checks and the rehearsal, before training
  deterministic: false # on CUDA, give up speed for bit-identical results
  cudnn_benchmark: true # let cuDNN time its kernels for each new shape; off under deterministic
  compile: false # torch.compile the model for training
  activation_checkpointing: false # recompute activations in backward, to save memory
  threads: auto # CPU threads per rank; auto is OMP_NUM_THREADS, or follows the model's size

# How often last.pt is written, besides at a stop and at the end.
checkpoint:
  every_steps: null
  every_minutes: 5.0
  keep_every: null # also keep checkpoints/step-N.pt after every so many updates, to fork from
  trainable_only: false # leave out frozen weights that the model's constructor gives again

# For --multirun.
sweep:
  by: [] # keys that are conditions, not competitors: each value gets its own ranking
  zip: [] # swept keys that move together
  score: auto # the best steps, chosen without a run's own luck; or its best or last evaluation

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${unique:}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_sweep_${unique:}
    subdir: . # truestep names each trial's folder after its config
  output_subdir: null # config.yaml and run.json say it all, and a refused start must write nothing
