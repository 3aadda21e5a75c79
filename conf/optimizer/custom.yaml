# Any dense optimizer class, or your own function of the model that builds one.
# Keys added with + are its arguments.
lr: null # the peak rate; null: the class's or the function's own
weight_decay: null # null: its own, and for a class on all parameters, as in PyTorch
_target_: null # such as torch.optim.RMSprop, or my.make for make(model, lr)
decay_bias_and_norm: false # for a class: whether weight_decay applies to those too
groups: [] # for a class: such as [{pattern: head, lr_scale: 10, weight_decay: 0}]
