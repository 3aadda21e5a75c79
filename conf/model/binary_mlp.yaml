# A perceptron whose activations are signs, trained with a straight-through estimator.
name: binary_mlp
depth: 2
width: 128
init: default # as the layers' constructors do it; or kaiming, xavier, orthogonal
freeze: [] # name patterns of parameters that aren't trained, such as [hidden.0]
mup_base: null # muP, relative to the model with these keys, such as {width:32}
