# An .npz file, or a folder of .npy files: x and y, or x_train, y_train and any of x_val, y_val,
# x_test, y_test. Integer targets mean classification, float targets regression.
name: npz
path: null
classes: null # null: the largest training label plus one
val_path: null # a validation set of your own, in the same form
test_path: null
crop_padding: 0 # augmentation: shift each training image by up to this many pixels
flip: false # augmentation: mirror half of the training images
val_fraction: 0.15 # cut from the training data where no validation set is given
test_fraction: null # null: as val_fraction, unless the data brings a validation or test set
split_seed: 0 # of the split; the run's seed never moves it
shuffle: true # a new order each epoch
drop_last: false # skip an epoch's last batch if it is smaller
num_workers: 0 # loader processes; data that is held in memory needs none, and ignores this
