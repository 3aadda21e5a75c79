# Muon on the hidden matrices; AdamW on embeddings, the first and last layer, and all the rest.
name: muon
lr: 0.02 # the peak rate, under every scheduler
weight_decay: 0.1
momentum: 0.95
adamw_lr_scale: 0.25 # AdamW's rate, as a multiple of lr
betas: [0.9, 0.999] # AdamW's
decay_bias_and_norm: false # whether biases and norm weights decay too
groups: [] # such as [{pattern: head, lr_scale: 10, weight_decay: 0}]; the first match applies
