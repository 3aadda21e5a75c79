# Any dense optimizer class, also one with a closure, or with train() and eval().
# Keys added with + are its arguments.
lr: 1.0e-3 # the peak rate, under every scheduler
weight_decay: 0.0
_target_: null # such as torch.optim.RMSprop
decay_bias_and_norm: false # whether biases and norm weights decay too
groups: [] # such as [{pattern: head, lr_scale: 10, weight_decay: 0}]; the first match applies
