# Your own truestep.Task, loss module or function of (outputs, targets).
# Keys added with + are its constructor's arguments.
_target_: null # module.name
