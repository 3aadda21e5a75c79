# The keys that every option of data has, besides its own.
val_fraction: 0.15 # cut from the training data where no validation set is given
test_fraction: null # null: as val_fraction, unless the data brings a validation or test set
split_seed: 0 # of the split; the run's seed never moves it
shuffle: true # a new order each epoch
drop_last: false # skip an epoch's last batch if it is smaller
num_workers: 0 # loader processes; data that is held in memory needs none, and ignores this
