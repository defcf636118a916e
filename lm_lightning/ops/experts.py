"""A linear map with one weight matrix for each expert, applied to rows that are sorted by expert."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lm_lightning.ops.modes import product_dtype


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Rows ends[e - 1] to ends[e] of x, which is (rows, inputs), times weight[e].T, for each expert e.

    weight is (experts, outputs, inputs) and ends is int32. Follows autocast. An expert with no rows gets a zero
    gradient.
    """
    x = x.to(product_dtype(x)).contiguous()
    product = _capturable if _stays_on_gpu(x, weight.shape[1:]) else _waiting
    return product(x, weight.to(x.dtype).mT, ends)


def _aligned(x: Tensor, sizes: Sequence[int]) -> bool:
    return all(size * x.element_size() % 16 == 0 for size in sizes)


def _stays_on_gpu(x: Tensor, sizes: Sequence[int]) -> bool:
    """Whether torch has a grouped CUDA kernel for this. Any other way reads `ends` on the host."""
    on_gpu = x.is_cuda and x.dtype == torch.bfloat16 and torch.cuda.get_device_capability(x.device)[0] in (9, 10)
    return on_gpu and _aligned(x, sizes)


def _product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """`F.grouped_mm` for any dtype and size. `ends` cuts a's rows if b is a stack, and else the summed axis."""
    sizes = b.shape[1:] if b.ndim == 3 else (len(a), b.shape[1])
    if _stays_on_gpu(a, sizes) or (a.is_cpu and a.dtype != torch.float64 and _aligned(a, sizes)):
        return F.grouped_mm(a, b, offs=ends)
    out = _empty_product(a, b, ends)
    for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if b.ndim == 3:
            torch.mm(a[start:end], b[expert], out=out[start:end])
        else:
            torch.mm(a[:, start:end], b[start:end], out=out[expert])
    return out


def _empty_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty((len(a), b.shape[2]) if b.ndim == 3 else (len(ends), len(a), b.shape[1]))


def _operator(name: str, *tags: torch.Tag) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """`_product` as a custom operator: `torch.compile` takes `F.grouped_mm` only in bfloat16, and not the loop."""
    operator = torch.library.custom_op(f"lm_lightning::{name}", _product, mutates_args=(), tags=tags)

    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        x, matrices, ends = ctx.saved_tensors
        upstream = upstream.contiguous()
        return operator(upstream, matrices.mT, ends), operator(upstream.T, x, ends).mT, None

    operator.register_fake(_empty_product)
    operator.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    return operator


_capturable = _operator("grouped_product")
_waiting = _operator("waiting_grouped_product", torch.Tag.cudagraph_unsafe)  # CUDA graphs are cut around it
