"""Run folders and sweep folders: their one writer and their one reader."""
