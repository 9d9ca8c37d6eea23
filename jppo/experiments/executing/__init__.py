"""Where the jobs of an experiment run: in this process, in others, or on a cluster."""
