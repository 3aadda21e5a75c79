# Cross-entropy per token; perplexity and accuracy.
name: language_model
label_smoothing: 0.0 # in training only
ignore_index: -100 # a label that counts for nothing
