"""What each parameter of a `transformers` model is, as far as the optimiser needs to know."""

from torch import nn

RULES = 2
"""Version 1 grouped parameters by shape alone, and took the router loss over the whole micro-batch."""


def group_of(name: str, owner: nn.Module) -> str:
    """The group of a parameter with several dimensions: `matrix` only if it is a linear map, or a stack of them."""
    path, _, leaf = name.rpartition(".")
    if "bias" in leaf or "norm" in type(owner).__name__.lower():
        return "vector"
    if isinstance(owner, nn.Conv1d | nn.Conv2d | nn.Conv3d) or "conv" in leaf:
        return "kernel"
    # The others are per-channel values, such as Mamba's A_log, which decay would pull towards zero.
    is_map = leaf.endswith(("weight", "proj", "fn")) or "expert" in path
    return "matrix" if is_map else "vector"


def is_transposed(owner: nn.Module) -> bool:
    """Whether a module stores its matrices as (inputs, outputs), the other way round from `nn.Linear`."""
    return type(owner).__name__ in ("Conv1D", "Llama4TextExperts") or getattr(owner, "is_transposed", False)
