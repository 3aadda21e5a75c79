"""Pages, figures and tables. They read run folders and nothing else, and never import torch."""
