# Per layer: activations, dead units, gradients and the size of updates, drawn in the report.
name: layers
samples: 50 # updates that are looked at, spread over the run
