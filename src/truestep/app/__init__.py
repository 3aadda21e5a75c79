"""Configuration, the command line and launching. Only this package knows Hydra."""
