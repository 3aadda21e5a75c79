# The same grid, with losing trials stopped early.
_target_: hydra_plugins.truestep_sweepers.Halving
pauses: [0.2, 0.5] # shares of a trial's updates after which it is compared with the others
keep: 0.4 # the share that goes on each time
finalists: 3 # settings that get a second seed; the better two get the rest
params: null # the sweep's overrides, as for Hydra's basic sweeper
