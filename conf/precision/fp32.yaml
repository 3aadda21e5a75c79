# Single precision.
name: fp32
