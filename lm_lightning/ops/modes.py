"""Queries about autocast, autograd and compilation, for operations that choose a path by them."""

import torch
from torch import Tensor


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a matmul with x: autocast's if it is on, else x's. Autocast skips hand-written backward passes."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def is_eager_cpu_training(x: Tensor) -> bool:
    """True when x is on a CPU and gradients are on outside `torch.compile`, which optimises both passes itself."""
    return x.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling()
