"""From a config to a finished run: the plan, run folders, checkpoints and loggers."""
