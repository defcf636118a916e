"""Sinkhorn's iteration and its gradient, each in one launch, with the matrices held in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def iterate(x: Tensor, steps: int, eps: float) -> Tensor:
    out = x.new_empty(steps, *x.shape)
    _launch(x.contiguous(), out, None, eps)
    return out


def log_gradient(upstream: Tensor, iterates: Tensor) -> Tensor:
    d_log = iterates.new_empty(upstream.shape)
    _launch(upstream.contiguous(), iterates, d_log, 0.0)
    return d_log


def _launch(given: Tensor, iterates: Tensor, d_log: Tensor | None, eps: float) -> None:
    size, count = len(given), given[0, 0].numel()
    side = triton.next_power_of_2(size)
    block = max(1, 512 // side**2)
    with torch.cuda.device_of(given):
        _sinkhorn[(triton.cdiv(count, block),)](given, iterates, d_log, count, len(iterates), eps, size, side, block)


@triton.jit
def _sinkhorn(
    given: tl.tensor,
    iterates: tl.tensor,
    d_log: tl.tensor,
    count: tl.tensor,
    steps: tl.constexpr,
    eps: tl.constexpr,
    size: tl.constexpr,
    side: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, column = tl.arange(0, side)[:, None, None], tl.arange(0, side)[None, :, None]
    matrix = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)[None, None, :]
    inside, at = (row < size) & (column < size) & (matrix < count), (row * size + column) * count + matrix
    stride = tl.cast(count, tl.int64) * size * size
    x = tl.load(given + at, inside, 0)
    if d_log is None:
        for step in range(steps):
            x = tl.where(inside, x / (_sums(x, step) + eps), 0)
            tl.store(iterates + step * stride + at, x, inside)
    else:
        x *= tl.load(iterates + (steps - 1) * stride + at, inside, 0)
        for step in range(steps - 1, -1, -1):
            x -= tl.load(iterates + step * stride + at, inside, 0) * _sums(x, step)
        tl.store(d_log + at, x, inside)


@triton.jit
def _sums(x: tl.tensor, step: tl.tensor) -> tl.tensor:
    return tl.where(step % 2 == 0, tl.sum(x, 0, keep_dims=True), tl.sum(x, 1, keep_dims=True))
