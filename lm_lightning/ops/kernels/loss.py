"""The softmax of a chunk of logits. It reads each logit twice, and overwrites it with its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def softmax(
    logits: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    vocab: int,
    z_weight: float,
    scale: float,
    softcap: float | None,
    gradient: bool,
) -> tuple[Tensor, Tensor]:
    """logits is (rows, padded vocab), and contiguous. A negative target is not scored."""
    rows, padded = logits.shape
    nats, lse = torch.empty((2, rows), dtype=torch.float32, device=logits.device)
    block = min(8192, triton.next_power_of_2(padded))
    sizes, rule = (vocab, padded), (float(z_weight), float(scale), float(softcap) if softcap else None)
    with torch.cuda.device_of(logits):
        _softmax[(rows,)](
            logits,
            bias,
            targets.contiguous(),
            nats,
            lse,
            *sizes,
            *rule,
            gradient,
            block,
            num_warps=max(1, block // 512),
        )
    return nats, lse


@triton.jit
def _softmax(
    logits: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    all_nats: tl.tensor,
    all_lse: tl.tensor,
    vocab: tl.tensor,
    padded: tl.tensor,
    z_weight: tl.constexpr,
    scale: tl.constexpr,
    softcap: tl.constexpr,
    gradient: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * padded
    target = tl.load(targets + row).to(tl.int32)
    top, total, chosen = -1e30, 0.0, tl.zeros([block], tl.float32)
    for start in range(0, padded, block):
        ids = start + tl.arange(0, block)
        x = tl.where(ids < vocab, _load(logits, bias, ids, padded, scale, softcap), -float("inf"))
        chosen += tl.where(ids == target, x, 0)
        higher = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher))
        top = higher
    lse = top + tl.log(total)
    tl.store(all_nats + row, top - tl.sum(chosen) + tl.log(total))
    tl.store(all_lse + row, lse)

    if gradient:
        for start in range(0, padded, block):
            ids = start + tl.arange(0, block)
            x = _load(logits, bias, ids, padded, scale, softcap)
            grad = (tl.exp(x - top) * ((1 + 2 * z_weight * lse) / total) - tl.where(ids == target, 1.0, 0.0)) * scale
            if softcap is not None:
                grad *= 1 - x * x / (softcap * softcap)
            tl.store(logits + ids, tl.where((ids < vocab) & (target >= 0), grad, 0), ids < padded)


@triton.jit
def _load(
    logits: tl.tensor, bias: tl.tensor, ids: tl.tensor, padded: tl.tensor, scale: tl.constexpr, softcap: tl.constexpr
) -> tl.tensor:
    x = tl.load(logits + ids, ids < padded, 0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + ids, ids < padded, 0).to(tl.float32)
    x *= scale
    if softcap is not None:
        x = softcap * (2 * tl.sigmoid(x * (2 / softcap)) - 1)  # tanh
    return x
