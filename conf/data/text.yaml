# Text in a plain file, JSON Lines or Parquet; or token ids in a .bin or .npy file.
# Splits are cut from the end.
defaults: [/data_keys@_here_, /sampling_keys@_here_, _self_]
name: text
path: null # a file or a glob of shards; a list of such is a mixture
weights: null # of a mixture's sources, as [3,1]; null: by their sizes
field: null # that holds the text in JSON Lines or Parquet; null: text, or the only one with text
tokenizer: null # of Hugging Face, by its name on the hub or its folder; null: characters
context: 64 # tokens per example
encoding: null # of a text file, such as cp1250; null: found from the file
token_dtype: uint16 # of a .bin file
vocab_size: null # null: from the data
val_path: null # a validation set of your own, in the same form; or one for each source
test_path: null
val_fraction: 0.1 # cut from the training data where no validation set is given
test_fraction: null # null: none
split_seed: 0 # unused, since text isn't split at random
