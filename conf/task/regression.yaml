# RMSE and MAE in the target's own units, and R².
name: regression
loss: mse # for regression; or l1
