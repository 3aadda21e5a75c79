# Interleaved spiral arms in the plane, generated from split_seed.
defaults: [/data_keys@_here_, /sampling_keys@_here_, _self_]
name: spiral
points: 3000
arms: 3 # the classes
turns: 1.25
noise: 0.06
