"""Text and token files, for language models."""
