# Cross-entropy; accuracy, macro F1 and AUROC.
name: classification
class_weights: null # a list with one for each class, or balanced
label_smoothing: 0.0 # in training only
ignore_index: -100 # a label that counts for nothing
