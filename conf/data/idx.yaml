# The MNIST family's IDX files, gzipped or not.
defaults: [/data_keys@_here_, /sampling_keys@_here_, _self_]
name: idx
path: null # the folder that holds them
labels: null # the classes' names, for the report and for predictions
crop_padding: 0 # augmentation: shift each training image by up to this many pixels
flip: false # augmentation: mirror half of the training images
val_fraction: 0.1 # cut from the training data where no validation set is given
