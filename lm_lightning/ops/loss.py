"""The fused losses: the output head and a loss in one pass, a chunk of rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lm_lightning.batch import IGNORE
from lm_lightning.ops import kernels
from lm_lightning.ops.modes import matmul_dtype

CHUNK_ELEMENTS = {"cpu": 2**23, "cuda": 2**27}  # logits held at once, whatever the batch and window
MIN_ROWS = 320  # with fewer rows, reading the head's weights takes longer than the matmul
CACHED_ELEMENTS = 2**19  # a CPU takes the softmax of this many logits at a time, so that they stay in its cache
LN2 = math.log(2)

RowLoss = Callable[..., tuple[Tensor, Tensor]]
"""From (rows, vocab) logits and other tensors of these rows, to their summed loss and (rows, ...) values to keep."""


class Score(NamedTuple):
    objective: Tensor  # nats.sum() + z_weight * z. In the fused loss, the only field with a gradient
    nats: Tensor  # float32, shaped like the targets; 0 where they are IGNORE
    z: Tensor  # the sum of logsumexp(logits)² over scored positions


def chunk_rows(vocab_size: int, device: torch.device) -> int:
    """Rows in a chunk of logits. An odd multiple of 64 is aligned, and avoids a power of two's cache conflicts."""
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

    hidden is (..., width) and targets is (...). The forward pass computes each chunk's gradients while it has the
    logits, so they are neither kept nor recomputed. Matmuls follow autocast. The softmax and the loss are float32.
    """
    rows = rows or chunk_rows(len(weight), hidden.device)
    wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in (hidden, weight, bias)]
    options = (z_weight, scale, softcap, rows, matmul_dtype(weight), wanted)
    objective, nats, z = _ChunkedLoss.apply(hidden.flatten(0, -2), weight, bias, targets.flatten(), options)
    return Score(objective, nats.view(targets.shape), z)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: tuple
    ) -> tuple[Tensor, Tensor, Tensor]:
        z_weight, *_, ctx.wanted = options
        score_chunks = _score_chunks_op if torch.compiler.is_compiling() else _score_chunks
        nats, lse, *grads = score_chunks(hidden, weight, bias, targets, *options)
        scored = targets != IGNORE
        nats, z = torch.where(scored, nats, 0), torch.where(scored, lse, 0).square().sum()
        ctx.save_for_backward(*grads)
        ctx.mark_non_differentiable(nats, z)
        return nats.sum() + z_weight * z, nats, z

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # In eager mode, scale in place: a copy of the head's gradient would raise the peak memory.
        multiply = torch.mul if torch.compiler.is_compiling() else Tensor.mul_
        grads = [multiply(grad.float(), upstream) for grad in ctx.saved_tensors]
        return *(grad if wanted else None for grad, wanted in zip(grads, ctx.wanted, strict=True)), None, None


def bounded_chunks(vocab_size: int, hidden: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split rows into chunks of equally many logits at any vocabulary. Autograd holds several copies of a chunk."""
    rows = max(1, CHUNK_ELEMENTS.get(hidden.device.type, 2**25) // 4 // vocab_size)
    return zip(*(each.split(rows) for each in (hidden, *others)), strict=True)


def chunked_loss(
    loss: RowLoss, hidden: Tensor, weight: Tensor, bias: Tensor | None, others: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Like `chunked_cross_entropy`, for any loss of the logits. hidden is (rows, width)."""
    wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in (hidden, weight, bias)]
    return _AnyChunkedLoss.apply(hidden, weight, bias, others, (loss, wanted))


class _AnyChunkedLoss(_ChunkedLoss):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, others: Sequence[Tensor], options: tuple
    ) -> tuple[Tensor, Tensor]:
        loss, ctx.wanted = options
        wants_hidden, wants_weight, wants_bias = ctx.wanted
        dtype = matmul_dtype(weight)
        x, w = hidden.to(dtype), weight.to(dtype)
        *_, d_weight, d_bias = _empty_outputs(x, w, dtype, [False, wants_weight, wants_bias])
        sums, values, d_hidden = [], [], []
        for index, (rows, *rest) in enumerate(bounded_chunks(len(w), x, *others)):
            logits = F.linear(rows, w, None if bias is None else bias.to(dtype)).float().requires_grad_()
            with torch.set_grad_enabled(any(ctx.wanted)):
                total, kept = loss(logits, *rest)
            sums.append(total.detach())
            values.append(kept.detach())
            if any(ctx.wanted):
                grad = torch.autograd.grad(total, logits)[0].to(dtype)
            if wants_bias:
                d_bias += grad.sum(0)
            if wants_hidden:
                d_hidden.append(grad @ w)
            if wants_weight:
                _accumulate_matmul(d_weight, grad.T, rows, first=index == 0)
        all_values = torch.cat(values)
        ctx.save_for_backward(torch.cat(d_hidden) if wants_hidden else x.new_empty(0), d_weight, d_bias)
        ctx.mark_non_differentiable(all_values)
        return torch.stack(sums).sum(), all_values


def _score_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    z_weight: float,
    scale: float,
    softcap: float | None,
    rows: int,
    dtype: torch.dtype,
    wanted: list[bool],
) -> list[Tensor]:
    """Each row's nats and logsumexp, then the gradients of hidden, weight and bias: empty where not wanted."""
    x, w, vocab = hidden.to(dtype), weight.to(dtype), len(weight)
    softmax = _softmax
    if kernels.supports(x):
        from lm_lightning.ops.kernels import loss as kernel

        softmax = kernel.softmax
        if padding := -vocab % 64:  # tensor cores are several times slower on unaligned rows
            w = F.pad(w, (0, 0, 0, padding))
            bias = None if bias is None else F.pad(bias, (0, padding))
    nats, lse, d_hidden, d_weight, d_bias = _empty_outputs(x, w, dtype, wanted)
    wants_hidden, wants_weight, wants_bias = wanted
    buffer = x.new_empty(min(rows, len(x)), len(w))  # reused, because fresh pages cost more than the softmax

    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, len(x), rows):
            chunk = slice(start, start + rows)
            logits = torch.mm(x[chunk], w.T, out=buffer[: len(x[chunk])])
            options = (z_weight, scale, softcap, any(wanted))
            nats[chunk], lse[chunk] = softmax(logits, bias, targets[chunk], vocab, *options)
            grad = logits  # the softmax has overwritten them
            if wants_bias:
                d_bias += grad.sum(0)
            if wants_hidden:
                torch.mm(grad, w, out=d_hidden[chunk])
            if wants_weight:
                _accumulate_matmul(d_weight, grad.T, x[chunk], first=start == 0)
    return [nats, lse, d_hidden, d_weight[:vocab], d_bias[:vocab]]


def _empty_outputs(hidden: Tensor, weight: Tensor, dtype: torch.dtype, wanted: list[bool]) -> list[Tensor]:
    wants_hidden, wants_weight, wants_bias = wanted
    # A CPU's bfloat16 matmul cannot write float32. It adds each chunk in float32, and rounds the sum.
    sum_dtype = dtype if weight.is_cpu and dtype == torch.bfloat16 else torch.float32
    return [
        hidden.new_empty(len(hidden), dtype=torch.float32),
        hidden.new_empty(len(hidden), dtype=torch.float32),
        hidden.new_empty(hidden.shape if wants_hidden else 0, dtype=dtype),
        weight.new_empty(weight.shape if wants_weight else 0, dtype=sum_dtype),
        weight.new_zeros(len(weight) if wants_bias else 0, dtype=torch.float32),
    ]


# As a custom operator, the loop over chunks is a single node in a compiled graph.
_score_chunks_op = torch.library.custom_op("lm_lightning::score_chunks", _score_chunks, mutates_args=())
_score_chunks_op.register_fake(lambda hidden, weight, *rest: _empty_outputs(hidden, weight, *rest[-2:]))


def _softmax(
    logits: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    vocab: int,
    z_weight: float,
    scale: float,
    softcap: float | None,
    gradient: bool,
) -> tuple[Tensor, Tensor]:
    """Each row's nats and logsumexp. If `gradient` is true, the (rows, vocab) logits are replaced by their gradient."""
    scored = (targets != IGNORE)[:, None]
    indices, weights = targets[:, None] * scored, scored.float() * scale
    rows = max(1, CACHED_ELEMENTS // vocab) if logits.is_cpu else len(logits)
    all_nats, all_lse = [], []
    for part, index, weight in zip(logits.split(rows), indices.split(rows), weights.split(rows), strict=True):
        x = part.float()
        if bias is not None:
            x += bias
        if scale != 1:
            x *= scale
        if softcap:
            tanh = x.div_(softcap).tanh_()
            x = tanh * softcap
        # exp2 is up to twice as fast as exp on a CPU. Subtract before scaling: otherwise the rounding of a diverged
        # model's huge logits overflows it.
        top = x.amax(1, keepdim=True)
        bits = x.sub_(top).mul_(1 / LN2)
        chosen = bits.gather(1, index)
        total = bits.exp2_().sum(1, keepdim=True)
        all_nats.append((total.log2() - chosen) * LN2)
        all_lse.append(total.log2() * LN2 + top)
        if gradient:  # d objective / d logits = p (1 + 2 z_weight lse) - onehot
            bits.mul_((1 + 2 * z_weight * all_lse[-1]) * weight / total).scatter_add_(1, index, -weight)
            if softcap:
                bits *= tanh.square_().neg_().add_(1)
            part.copy_(bits)
    return torch.cat(all_nats)[:, 0], torch.cat(all_lse)[:, 0]


def _accumulate_matmul(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """Add a @ b to the total. The first call overwrites it."""
    if a.dtype == total.dtype:
        total.addmm_(a, b, beta=0 if first else 1)
    elif a.is_cuda and a.element_size() == 2 and kernels.supports(a):  # cuBLAS can write a 16-bit matmul as float32
        torch.addmm(total, a, b, torch.float32, beta=0 if first else 1, out=total)
    elif first:
        total.copy_(a @ b)
    else:
        total.add_(a @ b)
