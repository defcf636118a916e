"""A run on disk and on paper: its options, its plan, its folder, and the checkpoint that it resumes from."""
