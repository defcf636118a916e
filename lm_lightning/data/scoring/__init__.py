"""Held-out text, and the loader that scores each of its tokens once."""
