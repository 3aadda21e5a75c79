# Adam; its weight decay is added to the gradient.
name: adam
lr: 3.0e-3 # the peak rate, under every scheduler
weight_decay: 0.0
betas: [0.9, 0.999]
eps: 1.0e-8
decay_bias_and_norm: false # whether biases and norm weights decay too
groups: [] # such as [{pattern: head, lr_scale: 10, weight_decay: 0}]; the first match applies
