# Your own truestep.Task, loss module or function of (outputs, targets).
# Keys added with + are its constructor's arguments.
name: custom
_target_: null # module.name
