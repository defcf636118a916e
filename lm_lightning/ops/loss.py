"""The output head and the cross-entropy in one pass, a few rows at a time."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lm_lightning.batch import IGNORE
from lm_lightning.ops import kernels
from lm_lightning.ops.modes import product_dtype
from lm_lightning.ops.products import wide_products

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
    rows = rows or chunk_rows(len(weight), device)
    options = (z_weight, scale, softcap, rows, product_dtype(weight), torch.is_grad_enabled())
    with torch.autocast(device.type, enabled=False), wide_products(torch.is_grad_enabled()):
        objective, nats, z = _ChunkedLoss.apply(hidden.flatten(0, -2), weight, bias, targets.flatten(), options)
    return Score(objective, nats.view(targets.shape), z)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: tuple
    ) -> tuple[Tensor, Tensor, Tensor]:
        z_weight, scale, softcap, rows, dtype, grad_enabled = options
        wants_hidden, wants_weight, wants_bias = (grad_enabled and wanted for wanted in ctx.needs_input_grad[:3])
        x, w, vocab = hidden.to(dtype), weight.to(dtype), len(weight)
        if fused := kernels.serve(x):
            from lm_lightning.ops.kernels.loss import softmax

            if padding := -vocab % 64:  # tensor cores are several times slower on rows that are not aligned
                w, bias = F.pad(w, (0, 0, 0, padding)), bias if bias is None else F.pad(bias, (0, padding))
        wants_any = wants_hidden or wants_weight or wants_bias
        nats, lse = torch.empty((2, len(x)), dtype=torch.float32, device=x.device)
        d_hidden = torch.empty_like(x) if wants_hidden else None
        d_weight = torch.empty_like(w, dtype=torch.float32) if wants_weight else None
        d_bias = w.new_zeros(len(w), dtype=torch.float32) if wants_bias else None
        buffer = x.new_empty(len(w) * min(rows, len(x)))  # reused, since fresh pages cost more than the softmax

        for start in range(0, len(x), rows):
            part = slice(start, start + rows)
            # (vocabulary, rows). Without padding, it also lies so in memory, where an odd vocabulary misaligns nothing.
            space = buffer[: len(w) * len(x[part])]
            logits = torch.mm(w, x[part].T, out=space.view(-1, len(w)).T if fused else space.view(len(w), -1))
            nats[part], lse[part], grad = (softmax if fused else _softmax)(
                logits, bias, targets[part], vocab, z_weight, scale, softcap, wants_any
            )
            if d_bias is not None:
                d_bias += grad.sum(1, dtype=torch.float32)
            if d_hidden is not None:
                torch.mm((grad := grad.to(dtype)).T, w, out=d_hidden[part])
            if d_weight is not None:
                _add_product(d_weight, grad.to(dtype), x[part], first=not start)

        scored = targets != IGNORE
        nats, z = torch.where(scored, nats, 0), torch.where(scored, lse, 0).square().sum()
        ctx.grads = (d_hidden, *(grad if grad is None else grad[:vocab] for grad in (d_weight, d_bias)))
        ctx.mark_non_differentiable(nats, z)
        return nats.sum() + z_weight * z, nats, z

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.grads is None:
            raise RuntimeError("the chunked loss gives up its gradients in the first backward pass")
        grads, ctx.grads = ctx.grads, None  # scaled in place and let go, so that the head's is never copied
        return *(None if grad is None else grad.float().mul_(upstream) for grad in grads), None, None


def _softmax(
    logits: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    vocab: int,
    z_weight: float,
    scale: float,
    softcap: float | None,
    gradient: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's nats and logsumexp, and if asked for the gradient of the (vocab, rows) logits, which are used up."""
    logits, scored = logits.float(), targets != IGNORE
    index = (targets * scored)[None]
    if bias is not None:
        logits += bias[:, None]
    if scale != 1:
        logits *= scale
    if softcap:
        squashed = logits.div_(softcap).tanh_()
        logits = squashed * softcap
    top = logits.amax(0) / LN2
    bits = torch.add(-top, logits, alpha=1 / LN2, out=logits)  # exp2 is up to twice as fast as exp on a CPU
    chosen = bits.gather(0, index)[0]
    total = bits.exp2_().sum(0)
    nats, lse = (total.log2() - chosen) * LN2, (total.log2() + top) * LN2
    if gradient:  # d objective / d logits = p (1 + 2 z_weight lse) - onehot
        row_weight = scored.float() * scale
        bits.mul_((1 + 2 * z_weight * lse) * row_weight / total).scatter_add_(0, index, -row_weight[None])
        if softcap:
            bits *= squashed.square_().neg_().add_(1)
    return nats, lse, bits


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """total += a @ b, or total = a @ b at first. total is float32."""
    if a.dtype == torch.float32:
        total.addmm_(a, b, beta=0 if first else 1)
    elif a.is_cuda and a.element_size() == 2 and kernels.serve(a):  # cuBLAS can write 16-bit products as float32
        torch.addmm(total, a, b, torch.float32, beta=0 if first else 1, out=total)
    else:
        (total.copy_ if first else total.add_)(a @ b)
