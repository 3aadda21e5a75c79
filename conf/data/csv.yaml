# A table: CSV, TSV or Parquet. path and target are enough.
defaults: [/data_keys@_here_, _self_]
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
encoding: null # such as cp1251; null: found from the file
val_path: null # a validation set of your own, in the same form
test_path: null
