# Your own shape(step, total_steps): the rate of the update after `step` updates, as a multiple of
# optimizer.lr. Keys added with + are its further arguments.
_target_: null # such as my.shape
