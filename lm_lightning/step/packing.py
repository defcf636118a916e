"""Run a packed window through a model that cannot keep its documents apart: each gets a padded row of its own."""

from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor

from lm_lightning.batch import Features

Grouping = Literal["by length", "together", "alone"]


def run_unpacked(
    features: Callable[[Tensor], Features], ids: Tensor, documents: Tensor, grouping: Grouping
) -> Features:
    """Call `features` on each group of documents, and put the hidden states back into the packed layout."""
    states, places = [], []
    losses: dict[str, tuple[float, Tensor]] = {}
    stats: dict[str, Tensor] = {}
    for index, is_real in _groups(documents, grouping):
        group = features(ids.flatten()[index])
        states.append(group.hidden[is_real])
        places.append(index[is_real])
        share = len(places[-1]) / ids.numel()
        for name, (weight, mean) in group.losses.items():
            so_far = losses[name][1] if name in losses else 0
            losses[name] = weight, so_far + share * mean
        for name, value in group.stats.items():
            stats[name] = stats.get(name, 0) + share * value
    return Features(torch.cat(states)[torch.cat(places).argsort()].unflatten(0, ids.shape), losses, stats)


def _groups(documents: Tensor, grouping: Grouping) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each group's (documents, longest) indices into the flattened batch, and which of them are not padding."""
    is_start = documents != documents.roll(1, 1)
    is_start[:, 0] = True
    starts = is_start.flatten().nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_tensor([documents.numel()]))
    if grouping == "by length":  # within a factor of two, so that padding never doubles the work
        groups = lengths.float().log2().ceil()
    else:
        groups = starts if grouping == "alone" else torch.zeros_like(starts)
    for group in groups.unique():
        start, length = starts[groups == group, None], lengths[groups == group, None]
        steps = torch.arange(int(length.max()), device=documents.device)
        yield start + steps.minimum(length - 1), steps < length
