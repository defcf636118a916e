"""Fair comparisons: equal terms, a process for each run, then the scores and their reports."""
