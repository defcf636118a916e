"""Several weighted sums of the same large tensors. The gradients add up in place, in half of autograd's passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lm_lightning.ops.modes import is_eager_training


def lerps(start: Tensor, end: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """start + weight * (end - start) for each weight, which has an entry for each channel of the last axis."""
    return _Lerps.apply(start, end, *weights)


def weighted_sums(vectors: Sequence[Tensor], weights: Tensor) -> Sequence[Tensor]:
    """Σ_i weights[i, j] vectors[i] for each j. weights[i, j] broadcasts against a vector."""
    return (_WeightedSums.apply if is_eager_training() else _weighted_sums)(weights.to(vectors[0].dtype), *vectors)


def _weighted_sums(weights: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    return tuple(_dot(vectors, column.unbind()) for column in weights.unbind(1))


class _Lerps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, start: Tensor, end: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        change = end - start
        ctx.save_for_backward(change, *weights)
        return tuple(start.addcmul(change, weight) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        change, *weights = ctx.saved_tensors
        d_end = _dot(grads, weights)
        d_start = grads[0] - d_end
        for grad in grads[1:]:
            d_start += grad
        return d_start, d_end, *((grad * change).flatten(0, -2).sum(0) for grad in grads)


class _WeightedSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(weights, *vectors)
        return _weighted_sums(weights, *vectors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        weights, *vectors = ctx.saved_tensors
        d_weights = [(vector * grad).sum_to_size(weights.shape[2:]) for vector in vectors for grad in grads]
        return torch.stack(d_weights).view(weights.shape), *(_dot(grads, row.unbind()) for row in weights.unbind())


def _dot(vectors: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    total = vectors[0] * weights[0]
    for vector, weight in zip(vectors[1:], weights[1:], strict=True):
        total.addcmul_(vector, weight)
    return total
