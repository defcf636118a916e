"""A run's options, its plan, its folder, the checkpoint that it resumes from, and the record of its code."""
