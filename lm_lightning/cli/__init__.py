"""The command line: its options, and the one place that turns a config into a run."""
