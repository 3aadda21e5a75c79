# Your own code, which returns a Dataset or a DataLoader, or a mapping with train and any of val,
# test and val_NAME. Keys added with + are its arguments.
# folds, fold and sampler can be set too, without a +.
defaults: [/data_keys@_here_, _self_]
_target_: null # module.name
collate: null # module.function that makes a batch from a list of items
eval_collate: null # the same for validation and test; null: as in training
target: null # where items are dicts, the target's key; null: labels, label, targets, target or y
classes: null # null: the largest training label plus one, which takes a pass over the data
