"""Fast tensor functions behind the models. The tests compare each with its plain formula.

A hand-written backward pass is kept only if it saves at least 5% of a training step: see `benchmarks/fast_paths.py`.
"""
