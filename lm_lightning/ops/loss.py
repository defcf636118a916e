"""The output head and the cross-entropy in one pass, a few rows at a time."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lm_lightning.batch import IGNORE

CHUNK_ELEMENTS = {"cpu": 2**23, "cuda": 2**27}  # logits held at once, whatever the batch and window
MIN_ROWS = 320  # with fewer, the products wait for the weights to be read
LN2 = math.log(2)


class Score(NamedTuple):
    objective: Tensor  # nats.sum() + z_weight * z: the only field with a gradient
    nats: Tensor  # float32, shaped like the targets; 0 where they are IGNORE
    z: Tensor  # the sum of logsumexp(logits)² over scored positions


def chunk_rows(vocab_size: int, device: torch.device) -> int:
    """An odd multiple of 64: aligned, and free of the cache conflicts of a power of two."""
    return max(MIN_ROWS, (CHUNK_ELEMENTS.get(device.type, 2**25) // vocab_size // 64 | 1) * 64)


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    *,
    z_weight: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
    rows: int | None = None,
) -> Score:
    """Score targets under logits = cap(scale * (hidden @ weight.T + bias)), where cap(x) = c tanh(x / c).

    hidden is (..., width) and targets is (...). Each chunk's gradients are taken while its logits are at hand, so
    nothing is recomputed and nothing of size rows x vocabulary is kept. Matrix products follow autocast; the softmax
    and all sums are float32.
    """
    device = hidden.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else weight.dtype
    rows = rows or chunk_rows(len(weight), device)
    options = (z_weight, scale, softcap, rows, dtype, torch.is_grad_enabled())
    with torch.autocast(device.type, enabled=False):
        objective, nats, z = _ChunkedLoss.apply(hidden.flatten(0, -2), weight, bias, targets.flatten(), options)
    return Score(objective, nats.view(targets.shape), z)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: tuple
    ) -> tuple[Tensor, Tensor, Tensor]:
        z_weight, scale, softcap, rows, dtype, grad_enabled = options
        wants_hidden, wants_weight, wants_bias = (grad_enabled and wanted for wanted in ctx.needs_input_grad[:3])
        x, w = hidden.to(dtype), weight.to(dtype)
        scored = targets != IGNORE
        index = (targets * scored)[None]
        nats, lse = torch.empty((2, len(x)), dtype=torch.float32, device=x.device)
        d_hidden = torch.empty_like(x) if wants_hidden else None
        d_weight = torch.empty_like(w, dtype=torch.float32) if wants_weight else None
        d_bias = w.new_zeros(len(w), dtype=torch.float32) if wants_bias else None
        buffer = x.new_empty(len(w) * min(rows, len(x)))  # reused, since fresh pages cost more than the softmax

        for start in range(0, len(x), rows):
            part = slice(start, start + rows)
            # (vocabulary, rows): the other way round, an odd vocabulary misaligns every row and slows the product.
            logits = torch.mm(w, x[part].T, out=buffer[: len(w) * len(x[part])].view(len(w), -1)).float()
            if bias is not None:
                logits += bias[:, None]
            if scale != 1:
                logits *= scale
            if softcap:
                squashed = logits.div_(softcap).tanh_()
                logits = squashed * softcap
            top = logits.amax(0) / LN2
            bits = torch.add(-top, logits, alpha=1 / LN2, out=logits)  # exp2 is up to twice as fast as exp on a CPU
            chosen = bits.gather(0, index[:, part])[0]
            total = bits.exp2_().sum(0)
            nats[part], lse[part] = (total.log2() - chosen) * LN2, (total.log2() + top) * LN2
            if not (wants_hidden or wants_weight or wants_bias):
                continue

            # d objective / d logits = p (1 + 2 z_weight lse) - onehot
            row_weight = scored[part] * float(scale)
            grad = bits.mul_((1 + 2 * z_weight * lse[part]) * row_weight / total)
            grad.scatter_add_(0, index[:, part], -row_weight[None])
            if softcap:
                grad *= squashed.square_().neg_().add_(1)
            if d_bias is not None:
                d_bias += grad.sum(1)
            grad = grad.to(dtype)
            if d_hidden is not None:
                torch.mm(grad.T, w, out=d_hidden[part])
            if d_weight is not None and dtype == torch.float32:
                d_weight.addmm_(grad, x[part], beta=1 if start else 0)
            elif d_weight is not None:
                (d_weight.add_ if start else d_weight.copy_)(grad @ x[part])

        nats, z = torch.where(scored, nats, 0), torch.where(scored, lse, 0).square().sum()
        ctx.grads = (d_hidden, d_weight, d_bias)
        ctx.mark_non_differentiable(nats, z)
        return nats.sum() + z_weight * z, nats, z

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.grads is None:
            raise RuntimeError("the chunked loss gives up its gradients in the first backward pass")
        grads, ctx.grads = ctx.grads, None  # scaled in place and let go, so that the head's is never copied
        return *(None if grad is None else grad.float().mul_(upstream) for grad in grads), None, None
