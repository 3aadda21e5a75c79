# Trials side by side on this machine. Each worker gets one GPU, or its share of the cores.
_target_: hydra_plugins.truestep_launchers.Parallel
workers: auto # one per GPU, else one per core
