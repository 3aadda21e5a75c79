"""Many runs: in turn, side by side, or on SLURM."""
