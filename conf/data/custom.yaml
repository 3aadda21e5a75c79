# Your own code, which returns a map-style Dataset, or a mapping with train and any of val and test.
# Keys added with + are its arguments.
_target_: null # module.name
collate: null # module.function that makes a batch from a list of items
target: null # where items are dicts, the target's key; null: labels, label, targets, target or y
classes: null # null: the largest training label plus one, which takes a pass over the data
val_fraction: 0.15 # cut from the training data where no validation set is given
test_fraction: null # null: as val_fraction, unless the data brings a validation or test set
split_seed: 0 # of the split; the run's seed never moves it
shuffle: true # a new order each epoch
drop_last: false # skip an epoch's last batch if it is smaller
num_workers: 0 # loader processes; data that is held in memory needs none, and ignores this
