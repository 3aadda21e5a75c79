"""The checks before training, the doctor, and explanations of a divergence."""
