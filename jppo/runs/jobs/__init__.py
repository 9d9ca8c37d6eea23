"""Each kind of training as something that a Python loop can advance, save and evaluate."""
