# Every option of data has these too. custom takes them without listing them, so that your own
# function can have arguments of these names.
folds: null # cross-validation; --multirun runs them all
fold: null # the one to validate on, from 0
sampler: null # balanced: draw every class equally often
