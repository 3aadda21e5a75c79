# The same grid. Trials that differ only in schedule or length compute their shared updates once.
_target_: hydra_plugins.truestep_sweepers.Branching
params: null # the sweep's overrides, as for Hydra's basic sweeper
