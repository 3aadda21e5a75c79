# A SLURM job array, with a job for each trial. Set these as hydra.launcher.KEY=VALUE. The other
# settings of Hydra's submitit launcher (qos, constraint, gres, exclude, ...) work too.
defaults:
  - /hydra/truestep/slurm_settings@_here_
  - _self_

_target_: hydra_plugins.truestep_launchers.Slurm
wait: true # false: submit and exit; the sweep carries on by itself
partition: null # null: the cluster's default
account: null
timeout_min: 60 # per start; near it the trial saves and is requeued
signal_delay_s: 120 # how long before the limit that happens; at most half of the limit
max_num_timeout: 100 # after this many restarts, a trial that times out stays interrupted
mem_gb: null # per node
nodes: 1 # per trial
tasks_per_node: 1 # ranks; all of a trial's form one group
gpus_per_node: null # one for each task
cpus_per_task: null
array_parallelism: 256 # most trials at the same time
setup: null # shell lines before each start, such as ["module load cuda"]
coordinator: # under wait=false: sbatch's options for the small job that follows each round
  time: 30 # minutes
  mem: 3G
