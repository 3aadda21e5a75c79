# @package _global_
# No preset.
