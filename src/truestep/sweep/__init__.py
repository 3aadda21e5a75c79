"""Running a sweep's trials: in turn, side by side or on SLURM, and stopping the losing ones."""
