"""From a checked config to PyTorch objects, and to the loop made of them."""
