"""Tables: from a file as it was saved to a matrix of numbers."""
