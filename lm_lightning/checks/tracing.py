"""Compares two forward passes module by module, to find where they first differ."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lm_lightning.models import Cache, LanguageModel

LOGITS = ("", 0)
Trace = dict[tuple[str, int], Tensor]
"""Maps (module name, call number) to that call's (batch, time, ...) output, in order of completion."""


def trace(model: LanguageModel, ids: Tensor, pieces: Sequence[int] | None = None) -> Trace:
    """Run the model in one pass, or through a cache in pieces of the given lengths. Seeds torch, for equal dropout."""
    parts: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
    calls: Counter[str] = Counter()
    inputs, cache = (ids.split(list(pieces), 1), Cache()) if pieces else ([ids], None)

    def record(name: str, _module: Any, _args: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if isinstance(output, Tensor) and output.shape[:2] == piece.shape:
            parts[name, calls[name]].append(output.detach().to(torch.float32, copy=True))
        calls[name] += 1

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(record, name)))
        torch.manual_seed(0)
        for piece in inputs:
            calls.clear()
            logits = model(piece, cache)
            if logits.shape != (*piece.shape, model.vocab_size):
                raise ValueError(f"the logits are {tuple(logits.shape)}, not (batch, time, vocab_size)")
    return {
        key: torch.cat(found, 1)
        for key, found in parts.items()
        if len(found) == len(inputs) and len({part.shape[2:] for part in found}) == 1
    }


def difference(one: Trace, other: Trace, tolerance: float, rows: int | None = None, time: int | None = None) -> str:
    """Describe how the logits differ in the first `rows` and `time` positions, or return "" if they agree.

    The tolerance is relative to the standard deviation of the output.
    """

    def gap(key: tuple[str, int]) -> float:
        a, b = one[key][:rows, :time], other[key][:rows, :time]
        return float((a - b).abs().max() / (a.std(correction=0) + 1e-12)) if a.shape == b.shape and a.numel() else 0.0

    if gap(LOGITS) <= tolerance:
        return ""
    first = next(key for key in one if key in other and not gap(key) <= tolerance)
    where = f"first in the output of {first[0]}" if first[0] else "in `logits`"
    if not all(side[LOGITS].isfinite().all() for side in (one, other)):
        return f"logits are not finite, {where}"
    return f"logits move by {gap(LOGITS):.2g} standard deviations, {where}"
