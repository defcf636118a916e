"""The ways in which `LanguageModel` goes from hidden states to a loss."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.utils.checkpoint import checkpoint

from lm_lightning.batch import IGNORE
from lm_lightning.ops.loss import RowLoss, Score, bounded_chunks, chunk_rows

HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def is_plain_linear(head: nn.Module) -> bool:
    """Whether reading the head's weight is the same as calling it: it has no hook, wrapper or quantised weight."""
    if type(head).forward is not nn.Linear.forward or "forward" in head.__dict__:
        return False
    hooked = any(getattr(head, f"_{name}") or getattr(all_modules, f"_global_{name}") for name in HOOKS)
    return not hooked and type(head.weight) in (nn.Parameter, Tensor)


def sparse_score(score: Callable[[Tensor, Tensor], Score], hidden: Tensor, targets: Tensor) -> Score:
    """Apply `score` to the scored positions only, which spares the head a prompt. It waits for the device once."""
    is_ignored = targets.flatten() == IGNORE
    count = 16 * max(1, math.ceil(int((~is_ignored).sum()) / 16))  # few distinct shapes, and never an empty one
    kept = is_ignored.byte().argsort(stable=True)[:count]
    objective, nats, z = score(hidden.flatten(0, 1)[None, kept], targets.flatten()[None, kept])
    return Score(objective, nats.new_zeros(targets.numel()).index_copy(0, kept, nats[0]).view_as(targets), z)


def score_in_chunks(
    logits_of: Callable[[Tensor], Tensor], vocab_size: int, hidden: Tensor, targets: Tensor, z_weight: float
) -> Score:
    """Call `logits_of` on a few positions at a time, and recompute each chunk in the backward pass."""

    def score_chunk(states: Tensor, wanted: Tensor) -> Tensor:
        logits = logits_of(states).float()
        nats = nn.functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="none")
        return torch.stack([nats.view_as(wanted), logits.logsumexp(-1).square() * (wanted != IGNORE)])

    positions = max(1, chunk_rows(vocab_size, hidden.device) // len(hidden))
    chunks = zip(hidden.split(positions, 1), targets.split(positions, 1), strict=True)
    nats, z = torch.cat([checkpoint(score_chunk, *chunk, use_reentrant=False) for chunk in chunks], 2)
    return Score(nats.sum() + z_weight * z.sum(), nats, z.sum())


def loss_in_chunks(
    loss: RowLoss, logits_of: Callable[[Tensor], Tensor], vocab_size: int, hidden: Tensor, others: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Like `ops.loss.chunked_loss`, for a head that must be called. The backward pass recomputes each chunk."""

    def loss_of_chunk(states: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
        return loss(logits_of(states[None])[0].float(), *rest)

    chunks = bounded_chunks(vocab_size, hidden, *others)
    sums, values = zip(*(checkpoint(loss_of_chunk, *chunk, use_reentrant=False) for chunk in chunks), strict=True)
    return torch.stack(sums).sum(), torch.cat(values).detach()
