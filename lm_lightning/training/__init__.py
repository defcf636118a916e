"""What turns a Lightning loop into a run: its folder, checkpoints, loggers and progress."""
