"""Learning from logged data: datasets, what is worked out from them once, and the learners."""
