# A small causal transformer, for data=text.
name: gpt
depth: 4
heads: 4
width: 128
dropout: 0.0
tie_weights: true # the head shares the token embedding's weights
init: default # as the layers' constructors do it; or kaiming, xavier, orthogonal
freeze: [] # name patterns of parameters that aren't trained, such as [hidden.0]
mup_base: null # muP, relative to the model with these keys, such as {width:32}
