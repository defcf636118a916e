"""Loss, perplexity and bits per byte, each a ratio of float64 sums."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lm_lightning.batch import IGNORE, Batch

__all__ = ["TextMetrics"]


def sum_device(device: torch.device) -> torch.device:
    """Where sums are kept: Apple's GPUs have no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def _terms(nats: Tensor, batch: Batch) -> Tensor:
    """Each position's nats, tokens, nats of text and bytes: (4, batch, time)."""
    terms = torch.stack([nats, batch["targets"] != IGNORE, nats * batch["is_text"], batch["bytes"]])
    return terms.to(sum_device(nats.device)).double()


def _ratios(nats: float, tokens: float, text_nats: float, n_bytes: float) -> dict[str, float]:
    loss = nats / tokens if tokens else math.nan
    bpb = text_nats / (math.log(2) * n_bytes) if n_bytes else math.nan
    return {"loss": loss, "ppl": math.inf if loss > 700 else math.exp(loss), "bpb": bpb}


class TextMetrics(Metric):
    """Scores a split: overall, for each source, and by position in the window.

    Sums are reduced across ranks once, in `compute`, so the result depends on neither batch size nor ranks.
    """

    full_state_update = False
    sums: Tensor
    by_position: Tensor

    def __init__(self, sources: Sequence[str] = ("text",), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sources = list(sources)
        self.add_state("sums", torch.zeros(len(sources), 4, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("by_position", torch.zeros(32, 2, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, nats: Tensor, batch: Batch) -> None:
        """nats is (batch, time), and 0 where the target is not scored."""
        terms = _terms(nats, batch)
        self.sums.index_add_(0, batch["source"].to(terms.device), terms.sum(2).T)
        context = torch.arange(1, nats.shape[1] + 1, device=terms.device)
        self.by_position.index_add_(0, torch.frexp(context.float()).exponent - 1, terms[:2].sum(1).T)

    def compute(self) -> dict[str, float]:
        """`loss`, `ppl`, `bpb`, `tokens` and `bytes`, and the same under `SOURCE/` when there are several.

        `position/N` is the loss of tokens with N to 2N - 1 tokens before them in their window.
        """
        groups = {"": self.sums.sum(0)}
        if len(self.sources) > 1:
            groups |= {f"{name}/": sums for name, sums in zip(self.sources, self.sums, strict=True)}
        results: dict[str, float] = {}
        for prefix, sums in groups.items():
            values = _ratios(*sums.tolist()) | {"tokens": int(sums[1]), "bytes": int(sums[3])}
            results |= {prefix + key: value for key, value in values.items()}
        for octave, (nats, tokens) in enumerate(self.by_position.tolist()):
            if tokens:
                results[f"position/{2**octave}"] = nats / tokens
        return results


class TrainTotals:
    """The sums behind the training metrics. They stay on the device until `report`, so that a step never waits."""

    def __init__(self) -> None:
        self.step: dict[str, Tensor] = {}  # this rank's share of the step in progress
        self.recent: dict[str, Tensor] = {}  # all ranks' finished steps since the last report
        self.tokens: Tensor | float = 0.0
        self.skipped: Tensor | float = 0.0
        self.skipped_in_a_row: Tensor | float = 0.0

    def add(self, nats: Tensor, batch: Batch, means: dict[str, Tensor]) -> Tensor:
        """Count a micro-batch, with other per-token means such as auxiliary losses. Returns its scored tokens."""
        sums = _terms(nats, batch).sum((1, 2))
        added = {"": sums} | {name: mean.detach().to(sums.device).view(1) * sums[1] for name, mean in means.items()}
        for name, value in added.items():
            self.step[name] = self.step.get(name, 0) + value
        return sums[1]

    def gather(self, all_reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """Sum the step over all ranks, in one call. Returns its scored tokens."""
        parts = all_reduce(torch.cat(list(self.step.values()))).split([len(sums) for sums in self.step.values()])
        self.step = dict(zip(self.step, parts, strict=True))
        return self.step[""][1]

    def finish_step(self, finite: Tensor) -> None:
        finite = finite.to(self.step[""].device)
        self.tokens = self.tokens + self.step[""][1]
        self.skipped = self.skipped + (~finite).double()
        self.skipped_in_a_row = (self.skipped_in_a_row + 1) * (~finite).double()
        for name, sums in self.step.items():
            self.recent[name] = self.recent.get(name, 0) + torch.where(finite, sums, 0)
        self.step = {}

    def report(self) -> dict[str, float]:
        """The means since the last report, skipped steps left out."""
        recent, self.recent = self.recent, {}
        sums = recent.pop("").tolist()
        means = {name: float(total) / sums[1] if sums[1] else math.nan for name, total in recent.items()}
        results = _ratios(*sums) | means | {"tokens": int(self.tokens), "skipped_steps": int(self.skipped)}
        return {f"train/{key}": value for key, value in results.items()}

    def state_dict(self) -> dict[str, Any]:
        counts = {name: float(getattr(self, name)) for name in ("tokens", "skipped", "skipped_in_a_row")}
        return counts | {"recent": {name: sums.tolist() for name, sums in self.recent.items()}}

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        self.tokens, self.skipped, self.skipped_in_a_row = state["tokens"], state["skipped"], state["skipped_in_a_row"]
        self.recent = {
            name: torch.tensor(sums, dtype=torch.float64, device=sum_device(device))
            for name, sums in state["recent"].items()
        }
