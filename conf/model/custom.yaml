# Your own nn.Module. Keys added with + are its arguments; in_features, out_features, input_shape
# and vocab_size are filled from the data unless given.
_target_: null # module.Class
init: default # as the layers' constructors do it; or kaiming, xavier, orthogonal
freeze: [] # name patterns of parameters that aren't trained, such as [hidden.0]
mup_base: null # muP, relative to the model with these keys, such as {width:32}
