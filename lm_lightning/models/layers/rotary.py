"""Rotary position embeddings (RoFormer, arXiv:2104.09864)."""

import torch
from torch import Tensor


def rotary_at(positions: Tensor, size: int, theta: float) -> Tensor:
    """The cosine and sine of t * theta^(-2j / size), for each position t and pair j: (..., time, 1, size / 2, 2).

    Call this once in each forward pass. A buffer would be rounded to 16 bits along with the weights under `bf16-true`.
    """
    frequencies = theta ** (torch.arange(0, size, 2, dtype=torch.float32, device=positions.device) / -size)
    angles = positions[..., None, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], -1)


def rotary_table(start: int, length: int, size: int, theta: float, device: torch.device) -> Tensor:
    """`rotary_at` for `length` consecutive positions from `start`."""
    return rotary_at(torch.arange(start, start + length, device=device), size, theta)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Rotate the last `size` entries of each head of x, which is (batch, time, heads, head_dim), in float32.

    A pair is entries (2j, 2j + 1), which can be viewed as a complex number. Llama pairs (j, j + size / 2) instead.
    """
    unrotated = x.shape[-1] - 2 * table.shape[-2]
    if unrotated:
        first, last = x.split([unrotated, x.shape[-1] - unrotated], -1)
        return torch.cat([first, rotate(last.contiguous(), table)], -1)
    pairs = x.to(torch.promote_types(x.dtype, table.dtype)).unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # Inductor generates no kernels for complex numbers
        (a, b), (cos, sin) = pairs.unbind(-1), table.unbind(-1)
        rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], -1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(table))
    return rotated.flatten(-2).to(x.dtype)
