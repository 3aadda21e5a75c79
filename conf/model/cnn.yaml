# Stages of 3x3 convolutions that each halve the image, then a dense head.
name: cnn
channels: [32, 64] # per stage
convs_per_stage: 1
width: 128 # of the head's hidden layer; 0 is none
activation: relu # or leaky_relu, gelu, silu, tanh, sigmoid
dropout: 0.0 # before the last layer
norm: batch # or layer, null
init: default # as the layers' constructors do it; or kaiming, xavier, orthogonal
freeze: [] # name patterns of parameters that aren't trained, such as [hidden.0]
mup_base: null # muP, relative to the model with these keys, such as {channels:[8,16],width:32}
