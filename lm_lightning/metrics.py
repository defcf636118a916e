"""Loss, perplexity and bits per byte. Each is a ratio of float64 sums."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torchmetrics import Metric

from lm_lightning.batch import IGNORE, Batch
from lm_lightning.errors import require

__all__ = ["TextMetrics"]

COUNTS = ("tokens", "skipped", "skipped_in_a_row")
OWN_METRICS = ("loss", "ppl", "bpb", "tokens", "bytes", "partial", "skipped_steps")


class Loss(NamedTuple):
    """What an objective returns for a micro-batch. A step minimises the sum of `total` over the sum of `count`."""

    total: Tensor  # a sum, with its gradient
    count: Tensor  # type: ignore[assignment]  # how many things it is a sum over, such as scored tokens or pairs
    nats: Tensor  # (batch, time): each target's cross-entropy, for loss, PPL and BPB
    means: Mapping[str, Tensor] = {}  # other means over the same things, logged as train/NAME and val/NAME

    def checked(self, batch: Batch) -> Self:
        """Refuse what could not train or be logged. In the result, `count` is a tensor, and `nats` are masked."""
        total, targets = self.total, batch["targets"]
        require(total.ndim == 0, "an objective's `total` must be one number: the sum of its losses")
        require(self.nats.shape == targets.shape, "an objective's `nats` must have the shape of the batch's targets")
        for name in self.means:
            require(name not in OWN_METRICS, f"train/{name} is one of our metrics: give your mean another name")
        nats = torch.where(targets != IGNORE, self.nats.detach(), 0)
        return type(self)(total, torch.as_tensor(self.count, device=total.device).detach(), nats, self.means)


def sum_device(device: torch.device) -> torch.device:
    """The device that keeps the sums. Apple's GPUs have no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def _terms(nats: Tensor, batch: Batch) -> Tensor:
    """For each position: nats, scored tokens, nats of text (separators left out) and bytes. (4, batch, time)."""
    scored = batch["targets"] != IGNORE
    sizes = batch["bytes"] * scored if "bytes" in batch else torch.zeros_like(nats)
    terms = torch.stack([nats, scored, nats * batch.get("is_text", scored), sizes])
    return terms.to(sum_device(nats.device)).double()


def _weighted(means: Mapping[str, Tensor], count: Tensor) -> dict[str, Tensor]:
    """Turn means back into sums, each of shape (1,). A mean over nothing may be NaN, and adds nothing."""
    return {name: torch.where(count > 0, mean.detach().to(count.device) * count, 0) for name, mean in means.items()}


def _ratios(nats: float, tokens: float, text_nats: float, n_bytes: float) -> dict[str, float]:
    loss = nats / tokens if tokens else math.nan
    ratios = {"loss": loss, "ppl": math.inf if loss > 700 else math.exp(loss)}
    if tokens and not n_bytes:  # the batches did not say how much text their tokens stand for
        return ratios
    return ratios | {"bpb": text_nats / (math.log(2) * n_bytes) if n_bytes else math.nan}


class TextMetrics(Metric):
    """Scores a split: overall, for each source, and by position in the window.

    The sums are reduced across ranks once, in `compute`, so the result depends on neither batch size nor ranks.
    """

    full_state_update = False
    sums: Tensor
    by_position: Tensor

    def __init__(self, sources: Sequence[str] = ("text",), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sources = list(sources)
        self.add_state("sums", torch.zeros(len(sources), 4, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("by_position", torch.zeros(32, 2, dtype=torch.float64), dist_reduce_fx="sum")
        self.other_sums: dict[str, Tensor] = {}  # for each of an objective's means: its sum, and its count

    def update(
        self, nats: Tensor, batch: Batch, means: Mapping[str, Tensor] | None = None, count: Tensor | None = None
    ) -> None:
        """nats is (batch, time), and 0 where the target is not scored. `means` and `count` are those of a `Loss`."""
        terms = _terms(nats, batch)
        if means and count is not None:
            count = count.to(terms.device).double().view(1)
            for name, total in _weighted(means, count).items():
                self.other_sums[name] = self.other_sums.get(name, 0) + torch.cat([total, count])
        source = batch["source"] if "source" in batch else torch.zeros(len(nats), dtype=torch.long)
        self.sums.index_add_(0, source.to(terms.device), terms.sum(2).T)
        context = torch.arange(1, nats.shape[1] + 1, device=terms.device)
        self.by_position.index_add_(0, torch.frexp(context.float()).exponent - 1, terms[:2].sum(1).T)

    def compute(self) -> dict[str, float]:
        """Return `loss`, `ppl`, `bpb`, `tokens` and `bytes`, and the same under `SOURCE/` if there are several.

        `position/N` is the loss of the tokens that have N to 2N - 1 tokens before them in their window.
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
        for name, own in sorted(self.other_sums.items()):
            total, count = _sum_over_ranks(own.clone()) if self.distributed_available_fn() else own
            results[name] = float(total / count)
        return results

    def reset(self) -> None:
        super().reset()
        self.other_sums = {}


def _sum_over_ranks(sums: Tensor) -> Tensor:
    torch.distributed.all_reduce(sums)  # `strategy.reduce` would add a barrier, which makes the host wait
    return sums


Sums = dict[str, Tensor]
"""The sums of some micro-batches, by name. Besides the two keys below, each of an objective's means has one."""
TEXT = ""  # nats, scored tokens, nats of text and bytes, as in `_terms`
SIZES = "/"  # scored tokens, the objective's count, and the weight of the loss in the backward pass


def training_sums(loss: Loss, batch: Batch, divisor: int = 1) -> Sums:
    """The sums of one micro-batch."""
    text = _terms(loss.nats, batch).sum((1, 2))
    count = loss.count.to(text.device).double().view(1)
    return {TEXT: text, SIZES: torch.cat([text[1:2], count, count / divisor])} | _weighted(loss.means, count)


def count_step(counts: Tensor, recent: Sums, step: Sums, grad_norm: Tensor) -> tuple[Tensor, Sums, Tensor, Tensor]:
    """Add a step to the totals. Return the new counts and recent sums, the recent loss, and 1 if the step is skipped.

    `counts` holds the scored tokens, the skipped steps, and the latest skipped steps in a row.
    """
    finite = grad_norm.isfinite()
    kept = finite.to(counts.device)
    tokens, skipped, in_a_row = counts.unbind()
    counts = torch.stack([tokens + step[SIZES][0] if step else tokens, skipped + ~kept, (in_a_row + 1) * ~kept])
    recent = {name: recent[name] + torch.where(kept, sums, 0) for name, sums in step.items()}
    loss = recent[TEXT][0] / recent[TEXT][1] if TEXT in recent else counts[0] * math.nan
    return counts, recent, loss, (~finite).float()


class TrainTotals:
    """The sums behind the training metrics. They stay on the device until `report`, so that a step never waits."""

    def __init__(self) -> None:
        self.step: Sums = {}  # the step in progress
        self.recent: Sums = {}  # the finished steps since the last report
        self.recent_loss = torch.tensor(math.nan)
        self.counts = torch.zeros(3, dtype=torch.float64)  # as in `count_step`
        self.divisor = 0  # a constant, by which each micro-batch's count is divided to give its weight
        self.latest: dict[str, Any] = {}  # the last step's rate and gradient norm
        self._targets: Tensor | None = None  # of the micro-batch in progress
        self._weight: Tensor | None = None  # of that micro-batch's loss

    tokens = property(lambda self: self.counts[0])
    skipped = property(lambda self: self.counts[1])
    skipped_in_a_row = property(lambda self: self.counts[2])

    @property
    def has_loss(self) -> bool:
        """False after a report, and for a model whose own `training_step` does not call ours."""
        return TEXT in self.recent

    def start_micro_batch(self, targets: Tensor | None) -> None:
        self._targets, self._weight = targets, None

    def add(self, sums: Sums) -> None:
        """Add a micro-batch. The sums are copied, because a CUDA graph reuses their memory."""
        copies = dict(zip(sums, torch._foreach_mul(list(sums.values()), 1), strict=True))
        self._weight = copies[SIZES][2] if self._weight is None else self._weight + copies[SIZES][2]
        if known := [name for name in sums if name in self.step]:
            torch._foreach_add_([self.step[name] for name in known], [copies[name] for name in known])
        self.step = copies | self.step

    def end_micro_batch(self) -> Tensor | None:
        """Return the weight of the micro-batch's mean loss. If `add` was not called, only count its tokens."""
        weight = self._weight
        if weight is None and self._targets is not None:
            tokens = (self._targets != IGNORE).sum()
            self.add({SIZES: tokens.to(sum_device(tokens.device)).double().repeat(3)})
        self.start_micro_batch(None)
        return weight

    def close_step(self, world_size: int) -> Tensor | None:
        """Sum the step over the ranks, and return the objective's count. None if no micro-batch had a weight."""
        if self.step and world_size > 1:
            sums = _sum_over_ranks(torch.cat(list(self.step.values())))
            self.step = dict(zip(self.step, sums.split([len(each) for each in self.step.values()]), strict=True))
        return self.step[SIZES][1] if TEXT in self.step else None

    def finish_step(self, grad_norm: Tensor, lr: float, count: Callable[..., Any] = count_step) -> Tensor:
        """Add the closed step to the totals. Return 1 if its gradient is not finite, and otherwise 0."""
        for name in self.step.keys() - self.recent.keys():
            self.recent[name] = torch.zeros_like(self.step[name])
        recent = {name: self.recent[name] for name in self.step}
        counts = self.counts.to(sum_device(grad_norm.device))
        self.counts, recent, self.recent_loss, failed = count(counts, recent, self.step, grad_norm)
        self.recent |= recent
        self.step = {}
        self.latest = {"lr": lr, "grad_norm": grad_norm}
        return failed

    def report(self) -> dict[str, float]:
        """The means since the last report, without the skipped steps."""
        recent, self.recent = self.recent, {}
        ratios = _ratios(*recent.pop(TEXT).tolist()) if TEXT in recent else {}
        count = recent.pop(SIZES)[1]
        means = {name: float(total / count) for name, total in recent.items()}
        results = ratios | means | {"tokens": int(self.tokens), "skipped_steps": int(self.skipped)}
        latest = {name: float(value) for name, value in self.latest.items()}
        return {f"train/{name}": value for name, value in results.items()} | latest

    def state_dict(self) -> dict[str, Any]:
        """The finished steps only, as a checkpoint holds no half-accumulated gradient."""
        counts = dict(zip(COUNTS, self.counts.tolist(), strict=True))
        latest = {name: float(value) for name, value in self.latest.items()}
        return counts | {"recent": {name: sums.tolist() for name, sums in self.recent.items()}, "latest": latest}

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device) -> Self:
        totals = cls()
        totals.counts = torch.tensor([state[name] for name in COUNTS], dtype=torch.float64)
        totals.latest = state["latest"]
        for name, sums in state["recent"].items():
            totals.recent[name] = torch.tensor(sums, dtype=torch.float64, device=sum_device(device))
        return totals
