"""Files: a run's folder with its record, log and checkpoints."""
