"""Many jobs: in turn, side by side, or on SLURM."""
