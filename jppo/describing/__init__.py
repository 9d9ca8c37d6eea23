"""What the user's objects are made of, to tell whether two of them are the same."""
