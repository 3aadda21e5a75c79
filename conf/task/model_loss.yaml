# The model gets its labels and returns its own mean loss, as Hugging Face's models do.
name: model_loss
mean_over: auto # what that mean is over: examples, labels or shifted_labels; auto tries the model
ignore_index: -100 # a label that counts for nothing
