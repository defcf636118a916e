"""The mode that an operation is called in, for those with a backward pass of their own."""

import torch
from torch import Tensor


def product_dtype(x: Tensor) -> torch.dtype:
    """Autocast's dtype where it is on, and otherwise x's. Autocast does not reach a hand-written backward pass."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def is_eager_training() -> bool:
    """Whether it is for us to choose what the backward pass keeps. A compiler makes its own choice."""
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()
