"""Everything with a side effect: process set-up, the Python loop and its display."""
