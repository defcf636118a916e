"""Activation checkpointing for the cheap operations in front of a linear layer."""

from collections.abc import Callable

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lm_lightning.ops.modes import is_eager_cpu_training

MIN_ELEMENTS = 2**21  # a smaller input saves too little memory to be worth the overhead


def recompute(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return `function(x)`, saving only x for the backward pass. The function should end in a linear layer.

    Recomputation stops once that layer has its input, so the matmul runs only once.
    A GPU skips this, because it would have to wait for the extra Python.
    """
    if is_eager_cpu_training(x) and x.numel() >= MIN_ELEMENTS:
        return checkpoint(function, x, use_reentrant=False)
    return function(x)
