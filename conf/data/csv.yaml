# A table: CSV, TSV, Parquet or .xlsx. path and target are enough.
defaults: [/data_keys@_here_, /sampling_keys@_here_, _self_]
name: csv
path: null
target: null # the column to predict, or several as [a,b]
drop: [] # columns to leave out
keep: [] # columns to use although they look like identifiers
categorical: [] # columns of numbers or dates that are really categories
group: null # rows with the same value in this column stay in one split
order_by: null # a column of times: validation comes after training in it, and test after that
missing: [] # more spellings of a missing value, such as [-999,unknown]
decimal: auto # point or comma, where the file doesn't show it
delimiter: null # null: found from the file
header: null # false: there is none, and the columns are named 1, 2, 3; null: refuse if in doubt
sheet: null # of a workbook; null: the first
encoding: null # such as cp1251; null: found from the file
val_path: null # a validation set of your own, in the same form
test_path: null
