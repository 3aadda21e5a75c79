# A folder of images for each class, with or without train/, val/ and test/ above them.
defaults: [/data_keys@_here_, /sampling_keys@_here_, _self_]
name: images
path: null
size: null # the side of a square; null: the most common size, shrunk to at most 64
val_path: null # a validation set of your own, in the same form
test_path: null
crop_padding: 0 # augmentation: shift each training image by up to this many pixels
flip: false # augmentation: mirror half of the training images
