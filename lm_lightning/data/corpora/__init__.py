"""The corpora that ship with the project, one file each."""
