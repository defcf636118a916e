"""Rotary positions (RoFormer, arXiv:2104.09864)."""

import torch
from torch import Tensor


def rotary_table(start: int, length: int, size: int, theta: float, device: torch.device) -> Tensor:
    """(length, 1, size / 2, 2): the cosine and sine of t * theta^(-2j / size), for pair j at positions t from `start`.

    Make it once a forward pass. It is not a buffer, which `.bfloat16()` would round along with the weights.
    """
    rates = theta ** (torch.arange(0, size, 2, dtype=torch.float32, device=device) / -size)
    angles = torch.arange(start, start + length, dtype=torch.float32, device=device)[:, None, None] * rates
    return torch.stack([angles.cos(), angles.sin()], -1)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Turn the last `size` entries of each head of x, which is (batch, time, heads, head_dim), in float32.

    A pair is entries (2j, 2j + 1), where Llama's is (j, j + size / 2): adjacent ones are complex numbers as they lie.
    """
    kept = x.shape[-1] - 2 * table.shape[-2]
    if kept:
        same, turned = x.split([kept, x.shape[-1] - kept], -1)
        return torch.cat([same, rotate(turned.contiguous(), table)], -1)
    pairs = x.to(torch.promote_types(x.dtype, table.dtype)).unflatten(-1, (-1, 2))
    if not torch.compiler.is_compiling():  # Inductor makes no kernels for complex numbers
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(table))
    else:
        (a, b), (cos, sin) = pairs.unbind(-1), table.unbind(-1)
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1)
    return turned.flatten(-2).to(x.dtype)
