"""Sinkhorn's iteration on many tiny matrices, laid out as (rows, columns, ...) so that each step is vectorised.

The backward pass is hand-written so that a GPU can run each pass as one kernel, instead of launching hundreds.
"""

from typing import Any

import torch
from torch import Tensor

from lm_lightning.ops import kernels


def sinkhorn(matrices: Tensor, iterations: int, eps: float) -> Tensor:
    """Divide each column of positive matrices by its sum + eps; then `iterations - 1` times the rows, then columns."""
    return _Sinkhorn.apply(matrices, 2 * iterations - 1, eps)


class _Sinkhorn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrices: Tensor, steps: int, eps: float) -> Tensor:
        iterates = _iterates(matrices, steps, eps)
        ctx.save_for_backward(matrices, iterates)
        return iterates[-1].clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        matrices, iterates = ctx.saved_tensors
        return _log_gradient(upstream, iterates) / matrices, None, None


# The loops are custom operators so that `torch.compile` does not unroll them.


@torch.library.custom_op("lm_lightning::sinkhorn_iterates", mutates_args=())
def _iterates(x: Tensor, steps: int, eps: float) -> Tensor:
    if kernels.supports(x):
        from lm_lightning.ops.kernels.sinkhorn import iterate

        return iterate(x, steps, eps)
    iterates, floor = x.new_empty(steps, *x.shape), x.new_full((), eps)
    for step, out in enumerate(iterates):
        x = torch.div(x, x.sum(step % 2, keepdim=True).add_(floor), out=out)
    return iterates


@_iterates.register_fake
def _(x: Tensor, steps: int, eps: float) -> Tensor:
    return x.new_empty(steps, *x.shape)


@torch.library.custom_op("lm_lightning::sinkhorn_log_gradient", mutates_args=())
def _log_gradient(upstream: Tensor, iterates: Tensor) -> Tensor:
    """The gradient with respect to the logarithm of the input. In logarithms, each step is a log-softmax."""
    if kernels.supports(iterates):
        from lm_lightning.ops.kernels.sinkhorn import log_gradient

        return log_gradient(upstream, iterates)
    d_log = iterates[-1] * upstream
    for step, iterate in reversed(list(enumerate(iterates))):
        d_log.addcmul_(iterate, d_log.sum(step % 2, keepdim=True), value=-1)
    return d_log


@_log_gradient.register_fake
def _(upstream: Tensor, iterates: Tensor) -> Tensor:
    return iterates[-1] * upstream
