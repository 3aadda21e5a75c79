"""Code from other fields."""
