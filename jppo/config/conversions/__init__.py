"""Other libraries' whole configs as jppo's fields. What has no equal in jppo is refused by name."""
