# Weights & Biases.
name: wandb
project: truestep
entity: null
group: null # null: in a sweep, the sweep folder's name
tags: []
mode: auto # online if you are logged in, else offline; or online, offline
