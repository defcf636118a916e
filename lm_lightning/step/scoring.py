"""The ways in which `LanguageModel.score` goes from hidden states to a cross-entropy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.utils.checkpoint import checkpoint

from lm_lightning.batch import IGNORE
from lm_lightning.ops.loss import Score, chunk_rows, chunked_cross_entropy

HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def is_plain_linear(head: nn.Module) -> bool:
    """Whether reading the head's weight is the same as calling it: it has no hook, wrapper or quantised weight."""
    if type(head).forward is not nn.Linear.forward or "forward" in head.__dict__:
        return False
    hooked = any(getattr(head, f"_{name}") or getattr(all_modules, f"_global_{name}") for name in HOOKS)
    return not hooked and type(head.weight) in (nn.Parameter, Tensor)


def fused_score(model: Any, hidden: Tensor, targets: Tensor, z_weight: float) -> Score:
    """Compute the head, the loss and their gradients in one pass."""
    return chunked_cross_entropy(
        hidden,
        model.head.weight,
        model.head.bias,
        targets,
        z_weight=z_weight,
        scale=model.logit_scale,
        softcap=model.logit_softcap,
    )


def sparse_score(score: Callable[..., Score], model: Any, hidden: Tensor, targets: Tensor, z_weight: float) -> Score:
    """Apply `score` to the scored positions only, which spares the head a prompt. It waits for the device once."""
    is_ignored = targets.flatten() == IGNORE
    count = max(1, -(-int((~is_ignored).sum()) // 16)) * 16  # few distinct shapes, and never an empty one
    kept = is_ignored.byte().argsort(stable=True)[:count]
    objective, nats, z = score(model, hidden.flatten(0, 1)[None, kept], targets.flatten()[None, kept], z_weight)
    return Score(objective, nats.new_zeros(targets.numel()).index_copy(0, kept, nats[0]).view_as(targets), z)


def module_score(model: Any, hidden: Tensor, targets: Tensor, z_weight: float) -> Score:
    """Call `model.logits` on a few positions at a time, and recompute each chunk in the backward pass."""

    def score_chunk(states: Tensor, wanted: Tensor) -> Tensor:
        logits = model.logits(states).float()
        nats = nn.functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="none")
        return torch.stack([nats.view_as(wanted), logits.logsumexp(-1).square() * (wanted != IGNORE)])

    positions = max(1, chunk_rows(model.vocab_size, hidden.device) // len(hidden))
    chunks = zip(hidden.split(positions, 1), targets.split(positions, 1), strict=True)
    nats, z = torch.cat([checkpoint(score_chunk, *chunk, use_reentrant=False) for chunk in chunks], 2)
    return Score(nats.sum() + z_weight * z.sum(), nats, z.sum())
