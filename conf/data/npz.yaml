# An .npz file, or a folder of .npy files: x and y, or x_train, y_train and any of x_val, y_val,
# x_test, y_test. Integer targets mean classification, float targets regression.
defaults: [/data_keys@_here_, /sampling_keys@_here_, _self_]
name: npz
path: null
classes: null # null: the largest training label plus one
val_path: null # a validation set of your own, in the same form
test_path: null
crop_padding: 0 # augmentation: shift each training image by up to this many pixels
flip: false # augmentation: mirror half of the training images
