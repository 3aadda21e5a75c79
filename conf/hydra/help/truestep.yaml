app_name: truestep
header: ""
footer: ""
template: |
  truestep: train a model. Choose options with GROUP=OPTION, and set keys with KEY=VALUE.

    python train.py optimizer=adamw precision=amp
    python train.py data=csv data.path=FILE data.target=COLUMN
    python train.py --multirun optimizer.lr=1e-4,1e-3,1e-2 trainer.clip_norm=0.5,1.0,null
    python train.py --multirun hydra/launcher=slurm optimizer.lr=1e-3,1e-2
    torchrun --standalone --nproc_per_node=2 train.py
    python train.py resume=RUN
    python train.py fork=RUN/checkpoints/step-100.pt optimizer.lr=1e-4

  == Groups ==
  $APP_CONFIG_GROUPS
  hydra/launcher: basic, parallel, slurm
  hydra/sweeper: basic, branching, halving, search

  == Keys ==
  These are the keys of the options that you chose, with their values. To see another option's keys,
  choose it: `data=csv --help`. docs/configuration.md explains every key.

  $CONFIG
  hydra.run.dir and hydra.sweep.dir choose the folder. --hydra-help lists Hydra's own flags.
