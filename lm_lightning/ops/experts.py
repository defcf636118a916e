"""A linear map with one weight matrix for each expert, applied to rows that are sorted by expert."""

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
    dtype = product_dtype(x)
    return _grouped_product(x.to(dtype).contiguous(), weight.to(dtype).mT, ends)


@torch.library.custom_op("lm_lightning::grouped_product", mutates_args=())
def _grouped_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """`F.grouped_mm` for any dtype and size. `ends` cuts a's rows if b is a stack, and else the summed axis.

    A custom operator, since `torch.compile` takes `F.grouped_mm` only in bfloat16, and cannot trace the loop.
    """
    if _has_kernel(a, b):
        return F.grouped_mm(a, b, offs=ends)
    out = _empty_product(a, b, ends)
    for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):  # on a GPU, this waits for the device
        if b.ndim == 3:
            torch.mm(a[start:end], b[expert], out=out[start:end])
        else:
            torch.mm(a[:, start:end], b[start:end], out=out[expert])
    return out


def _has_kernel(a: Tensor, b: Tensor) -> bool:
    sizes = b.shape[1:] if b.ndim == 3 else (len(a), b.shape[1])
    aligned = all(size * a.element_size() % 16 == 0 for size in sizes)
    on_gpu = a.is_cuda and a.dtype == torch.bfloat16 and torch.cuda.get_device_capability(a.device) >= (8, 0)
    return aligned and (on_gpu or (a.is_cpu and a.dtype != torch.float64))


@_grouped_product.register_fake
def _(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return _empty_product(a, b, ends)


def _empty_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty((len(a), b.shape[2]) if b.ndim == 3 else (len(ends), len(a), b.shape[1]))


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
    x, matrices, ends = ctx.saved_tensors
    upstream = upstream.contiguous()
    return _grouped_product(upstream, matrices.mT, ends), _grouped_product(upstream.T, x, ends).mT, None


_grouped_product.register_autograd(_backward, setup_context=_save)
