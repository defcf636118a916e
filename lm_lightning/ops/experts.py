"""A linear layer with one weight matrix for each expert, applied to rows that are sorted by expert.

The number of rows for each expert depends on the data. A custom operator hides that from `torch.compile`, which would
otherwise break the graph or have to run every expert on every token.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lm_lightning.ops.modes import matmul_dtype


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiply x[ends[e - 1] : ends[e]] by weight[e].T, for each expert e. Follows autocast.

    x is (rows, inputs), weight is (experts, outputs, inputs) and ends is int32. An idle expert gets a zero gradient.
    """
    x = x.to(matmul_dtype(x)).contiguous()
    matmul = _kernel_matmul if _has_kernel(x, weight.shape[1:]) else _loop_matmul
    return matmul(x, weight.to(x.dtype).mT, ends)


def _has_kernel(x: Tensor, sizes: Sequence[int]) -> bool:
    """True if torch has a grouped CUDA kernel for x and matrices of these sizes. torch 2.9 has no `F.grouped_mm`."""
    return (
        x.is_cuda
        and hasattr(F, "grouped_mm")
        and x.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(x.device)[0] in (9, 10)
        and all(size % 8 == 0 for size in sizes)
    )


def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """`F.grouped_mm` for any dtype and size. `ends` splits a's rows if b is 3-D, and otherwise the summed axis."""
    if _has_kernel(a, b.shape[1:] if b.ndim == 3 else (len(a), b.shape[1])):
        return F.grouped_mm(a, b, offs=ends)
    out = _empty_output(a, b, ends)
    for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if b.ndim == 3:
            torch.mm(a[start:end], b[expert], out=out[start:end])
        else:
            torch.mm(a[:, start:end], b[start:end], out=out[expert])
    return out


def _empty_output(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty((len(a), b.shape[2]) if b.ndim == 3 else (len(ends), len(a), b.shape[1]))


def _register(name: str, *tags: torch.Tag) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    operator = torch.library.custom_op(f"lm_lightning::{name}", _grouped_mm, mutates_args=(), tags=tags)

    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        x, matrices, ends = ctx.saved_tensors
        upstream = upstream.contiguous()
        return operator(upstream, matrices.mT, ends), operator(upstream.T, x, ends).mT, None

    operator.register_fake(_empty_output)
    operator.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    return operator


_kernel_matmul = _register("grouped_mm")
_loop_matmul = _register("grouped_mm_loop", torch.Tag.cudagraph_unsafe)  # the loop reads `ends` on the host
