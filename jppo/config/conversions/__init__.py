"""Other libraries' whole configs as jppo's fields. What can't carry over is named in a warning."""
