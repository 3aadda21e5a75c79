# The task follows from the data. A key that it has no use for is refused.
name: auto
class_weights: null # a list with one for each class, or balanced
label_smoothing: 0.0 # in training only
ignore_index: -100 # a label that counts for nothing
loss: mse # for regression; or l1
