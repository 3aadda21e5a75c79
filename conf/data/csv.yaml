# A table: CSV, TSV or Parquet. path and target are enough.
name: csv
path: null
target: null # the column to predict
drop: [] # columns to leave out
keep: [] # columns to use although they look like identifiers
categorical: [] # columns of numbers or dates that are really categories
group: null # rows with the same value in this column stay in one split
missing: [] # more spellings of a missing value, such as [-999,unknown]
decimal: auto # point or comma, where the file doesn't show it
delimiter: null # null: found from the file
val_path: null # a validation set of your own, in the same form
test_path: null
val_fraction: 0.15 # cut from the training data where no validation set is given
test_fraction: null # null: as val_fraction, unless the data brings a validation or test set
split_seed: 0 # of the split; the run's seed never moves it
shuffle: true # a new order each epoch
drop_last: false # skip an epoch's last batch if it is smaller
num_workers: 0 # loader processes; data that is held in memory needs none, and ignores this
