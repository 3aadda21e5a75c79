# Stochastic gradient descent with momentum.
name: sgd
lr: 0.1 # the peak rate, under every scheduler
weight_decay: 0.0
momentum: 0.9
nesterov: false
decay_bias_and_norm: false # whether biases and norm weights decay too
groups: [] # such as [{pattern: head, lr_scale: 10, weight_decay: 0}]; the first match applies
