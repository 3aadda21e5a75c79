"""The built-in models, and what can be done to any model's weights."""
