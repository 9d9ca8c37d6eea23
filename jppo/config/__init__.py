"""Settings: the fields of both configs, their parsing, schedules, presets and files."""
