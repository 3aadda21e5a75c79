"""Image folders, and the transforms of pixels."""
