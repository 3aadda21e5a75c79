# A scheduler's class or function whose first argument is `optimizer`, or your own
# shape(step, total_steps) that gives a multiple of the rate. Keys added with + are its arguments.
_target_: null # such as torch.optim.lr_scheduler.StepLR, or my.shape
interval: null # when a scheduler steps: step, epoch or evaluation
