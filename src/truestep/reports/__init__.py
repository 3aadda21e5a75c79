"""Pages and pictures. They read run folders and nothing else, and never import torch."""
