# PyTorch's CyclicLR, between lr / div_factor and lr.
name: cyclic
cycles: 4 # in the whole run
div_factor: 10.0
mode: triangular # or triangular2, which halves each peak
cycle_momentum: false # true overwrites the optimizer's momentum
