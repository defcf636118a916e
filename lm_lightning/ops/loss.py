"""The fused loss: the output head and the cross-entropy in one pass, a chunk of rows at a time."""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lm_lightning.batch import IGNORE
from lm_lightning.ops import kernels
from lm_lightning.ops.modes import matmul_dtype
from lm_lightning.ops.onednn import onednn_matmuls

CHUNK_ELEMENTS = {"cpu": 2**23, "cuda": 2**27}  # logits held at once, whatever the batch and window
MIN_ROWS = 320  # with fewer rows, reading the head's weights takes longer than the matmul
LN2 = math.log(2)


class Score(NamedTuple):
    objective: Tensor  # nats.sum() + z_weight * z: the only field with a gradient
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
    logits, so they are neither kept nor recomputed. Matmuls follow autocast. The softmax and all sums are float32.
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
    if use_kernel := kernels.supports(x):
        from lm_lightning.ops.kernels.loss import softmax

        if padding := -vocab % 64:  # tensor cores are several times slower on unaligned rows
            w = F.pad(w, (0, 0, 0, padding))
            bias = None if bias is None else F.pad(bias, (0, padding))
    nats, lse, d_hidden, d_weight, d_bias = _empty_outputs(x, w, dtype, wanted)
    wants_hidden, wants_weight, wants_bias = wanted
    buffer = x.new_empty(len(w) * min(rows, len(x)))  # reused, because fresh pages cost more than the softmax

    with torch.autocast(x.device.type, enabled=False), onednn_matmuls() if any(wanted) else nullcontext():
        for start in range(0, len(x), rows):
            chunk = slice(start, start + rows)
            # The logits are (vocab, rows). The kernel needs each row contiguous. Otherwise the vocabulary is the outer
            # axis in memory too, where an odd size misaligns nothing.
            space = buffer[: len(w) * len(x[chunk])]
            logits = torch.mm(w, x[chunk].T, out=space.view(-1, len(w)).T if use_kernel else space.view(len(w), -1))
            nats[chunk], lse[chunk], grad = (softmax if use_kernel else _softmax)(
                logits, bias, targets[chunk], vocab, z_weight, scale, softcap, any(wanted)
            )
            if wants_bias:
                d_bias += grad.sum(1, dtype=torch.float32)
            if wants_hidden:
                grad = grad.to(dtype)
                torch.mm(grad.T, w, out=d_hidden[chunk])
            if wants_weight:
                _accumulate_matmul(d_weight, grad.to(dtype), x[chunk], first=start == 0)
    return [nats, lse, d_hidden, d_weight[:vocab], d_bias[:vocab]]


def _empty_outputs(hidden: Tensor, weight: Tensor, dtype: torch.dtype, wanted: list[bool]) -> list[Tensor]:
    wants_hidden, wants_weight, wants_bias = wanted
    return [
        hidden.new_empty(len(hidden), dtype=torch.float32),
        hidden.new_empty(len(hidden), dtype=torch.float32),
        hidden.new_empty(hidden.shape if wants_hidden else 0, dtype=dtype),
        weight.new_empty(weight.shape if wants_weight else 0, dtype=torch.float32),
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
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's nats and logsumexp and, if asked for, the gradient of the (vocab, rows) logits. Overwrites logits."""
    logits, scored = logits.float(), targets != IGNORE
    index = (targets * scored)[None]
    if bias is not None:
        logits += bias[:, None]
    if scale != 1:
        logits *= scale
    if softcap:
        tanh = logits.div_(softcap).tanh_()
        logits = tanh * softcap
    top = logits.amax(0) / LN2
    bits = torch.add(-top, logits, alpha=1 / LN2, out=logits)  # exp2 is up to twice as fast as exp on a CPU
    chosen = bits.gather(0, index)[0]
    total = bits.exp2_().sum(0)
    nats, lse = (total.log2() - chosen) * LN2, (total.log2() + top) * LN2
    if gradient:  # d objective / d logits = p (1 + 2 z_weight lse) - onehot
        row_weight = scored.float() * scale
        bits.mul_((1 + 2 * z_weight * lse) * row_weight / total).scatter_add_(0, index, -row_weight[None])
        if softcap:
            bits *= tanh.square_().neg_().add_(1)
    return nats, lse, bits


def _accumulate_matmul(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """Add a @ b to the float32 total. The first call overwrites it."""
    if a.dtype == torch.float32:
        total.addmm_(a, b, beta=0 if first else 1)
    elif a.is_cuda and a.element_size() == 2 and kernels.supports(a):  # cuBLAS can write a 16-bit matmul as float32
        torch.addmm(total, a, b, torch.float32, beta=0 if first else 1, out=total)
    elif first:
        total.copy_(a @ b)
    else:
        total.add_(a @ b)
