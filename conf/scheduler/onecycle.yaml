# PyTorch's OneCycleLR over the whole run.
name: onecycle
pct_start: 0.3 # the share of the run in which the rate rises
div_factor: 25.0 # it starts at lr / div_factor
final_div_factor: 1.0e+4 # and ends at that divided by this
anneal_strategy: cos # or linear
cycle_momentum: false # true overwrites the optimizer's momentum
