# A multi-layer perceptron. Its input and output sizes come from the data.
name: mlp
depth: 2 # hidden layers
width: 128
activation: relu # or leaky_relu, gelu, silu, tanh, sigmoid
dropout: 0.0
norm: null # or batch, layer
init: default # as the layers' constructors do it; or kaiming, xavier, orthogonal
freeze: [] # name patterns of parameters that aren't trained, such as [hidden.0]
mup_base: null # muP, relative to the model with these keys, such as {width:32}
