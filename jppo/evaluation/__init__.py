"""What a policy is used for: playing episodes, drawing them, exporting, and `check_env`."""
