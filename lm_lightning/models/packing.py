"""Run a packed window through a model that cannot keep its documents apart: each gets a padded row of its own."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lm_lightning.errors import require
from lm_lightning.models.cache import token_positions

log = logging.getLogger(__name__)


def run_unpacked(
    model: Any, ids: Tensor, documents: Tensor, *, alone: bool = False
) -> tuple[Tensor, dict[str, tuple[float, Tensor]], dict[str, Tensor]]:
    """Return the fields of `Features`, with the hidden states back in the packed layout.

    With `alone`, each document gets a call of its own, and no padding.
    """
    states, places = [], []
    losses: dict[str, tuple[float, Any]] = {}
    stats: dict[str, Any] = {}
    is_sharded = hasattr(model, "unshard")  # every rank must then make the same number of calls
    require(not (alone and is_sharded), "FSDP cannot run this model's conversations one by one: lower --data.seq_len")
    for index, is_real in _rows(documents, one_group=is_sharded, alone=alone):
        features = model.features(ids.flatten()[index])
        states.append(features.hidden[is_real])
        places.append(index[is_real])
        share = len(places[-1]) / ids.numel()
        for name, (weight, mean) in features.losses.items():
            losses[name] = weight, losses.get(name, (weight, 0))[1] + share * mean
        for name, value in features.stats.items():
            stats[name] = stats.get(name, 0) + share * value
    return torch.cat(states)[torch.cat(places).argsort()].unflatten(0, ids.shape), losses, stats


def _rows(documents: Tensor, one_group: bool, alone: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Group the documents by length, within a factor of two, so that padding never doubles the work.

    Yields each group's (documents, longest) indices into the flattened batch, and which of them are not padding.
    """
    starts = (token_positions(documents, None, documents) == 0).flatten().nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_tensor([documents.numel()]))
    groups = torch.zeros_like(lengths) if one_group else lengths.float().log2().ceil()
    groups = torch.arange(len(lengths), device=lengths.device) if alone else groups
    for group in groups.unique():
        start, length = starts[groups == group, None], lengths[groups == group, None]
        steps = torch.arange(int(length.max()), device=documents.device)
        yield start + steps.minimum(length - 1), steps < length


def announce(model: Any) -> None:
    """Say so if a corpus packs its windows and the model will pad them. Padded rows vary too much to compile."""
    if model.corpus_layout.is_packed and not model.separates_documents:
        note = " It runs uncompiled, unless you pass --data.pack false." * (
            model.acceleration.compile not in (False, "auto")
        )
        model.acceleration.compile = False
        if model.trainer.is_global_zero:
            log.warning(
                f"This {type(model).__name__} cannot keep packed conversations apart, so each one is padded.{note}"
            )
