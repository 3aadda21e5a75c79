# Only the run folder. metrics.jsonl is written with every logger.
name: local
