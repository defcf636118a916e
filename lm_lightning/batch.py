"""What passes from a corpus to a model, and from a model to its objective. Corpora and models share nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NotRequired, Protocol, TypedDict, runtime_checkable

from lightning.pytorch import LightningDataModule, Trainer
from torch import Tensor

from lm_lightning.errors import require
from lm_lightning.tokenization import Tokenizer

IGNORE = -100
"""A target that is not scored: padding, a prompt, or context that another window scores. This is the loss mask."""
PADDING = -1
"""In `documents`: a position that belongs to no document, and whose hidden state may be anything."""
ENDLESS_BATCHES = 2**62
"""The length of a corpus's training loader when the trainer has no `max_steps`."""


class Batch(TypedDict):
    """Windows of tokens. Targets are already shifted: `targets[b, t]` follows `inputs[b, t]`."""

    inputs: Tensor  # (batch, time) int64
    targets: Tensor  # (batch, time) int64, IGNORE where not scored
    bytes: NotRequired[Tensor]  # (batch, time) int64: the UTF-8 bytes of text in each target. BPB needs it
    is_text: NotRequired[Tensor]  # (batch, time) bool: the target is scored, and is not a separator
    source: NotRequired[Tensor]  # (batch,) int64: the row's index in the corpus's `source_names`
    documents: NotRequired[Tensor]  # (batch, time) int64: numbers the documents that are packed into a window
    rejected: NotRequired[Tensor]  # (batch, time) int64: like `targets`, for the worse answer of each preference pair


@dataclass
class Features:
    """Hidden states, with auxiliary losses and statistics. Both dicts hold scalars, logged as `train/NAME`."""

    hidden: Tensor
    losses: dict[str, tuple[float, Tensor]] = field(default_factory=dict)  # name: (weight, mean over tokens)
    stats: dict[str, Tensor] = field(default_factory=dict)


class CorpusLayout(NamedTuple):
    """What a model may know about the batches to come. The defaults describe a plain `DataLoader`."""

    source_names: Sequence[str] = ("text",)
    has_prompts: bool = False  # whether many targets are IGNORE, so that the model gains by skipping its head for them
    is_packed: bool = False  # whether several documents share a window
    tokenizer: Tokenizer | None = None
    has_pairs: bool = False  # whether documents 2n and 2n + 1 of a window are a chosen and a rejected answer


class BatchSource(LightningDataModule):
    """The side of a corpus that a model sees. `Corpus` is its subclass, and `models` never imports that."""

    def layout(self) -> CorpusLayout:
        raise NotImplementedError

    def is_partial(self, split: Literal["validation", "test"]) -> bool:
        """Whether `val_bytes` or the trainer's limit on batches leaves a part of the split unscored."""
        raise NotImplementedError


@runtime_checkable
class Model(Protocol):
    """The side of a `LanguageModel` that a corpus sees. `data` never imports that class."""

    max_len: int | None
    init_from: str | None
    has_weights: bool
    results: dict[str, float]

    def report(self, metrics: dict[str, float]) -> None: ...


def as_batch(batch: Any, *, needs_targets: bool = True) -> Batch:
    """Accept what a plain `DataLoader` gives: a dict, an (inputs, targets) pair or, for prediction, ids alone."""
    if not isinstance(batch, Mapping):
        batch = dict(zip(("inputs", "targets"), [batch] if isinstance(batch, Tensor) else batch, strict=False))
    require(
        "inputs" in batch and ("targets" in batch or not needs_targets),
        "a batch must be a dict or a pair of `inputs` and `targets`: (batch, time) ids, the targets shifted by one",
    )
    return batch


def packed(documents: Tensor | None) -> dict[str, Any]:
    """`documents` as a keyword argument, or none at all, so that an override which does not take it still works."""
    return {} if documents is None else {"documents": documents}


def corpus_of(trainer: Trainer) -> BatchSource | None:
    """The trainer's data module, if it is one of our corpora."""
    datamodule = trainer.datamodule  # type: ignore[attr-defined]
    return datamodule if isinstance(datamodule, BatchSource) else None


def is_one_epoch(trainer: Trainer) -> bool:
    """Whether the trainer reads a corpus as one long epoch. It does unless `limit_train_batches` cuts several."""
    is_cut = isinstance(trainer.limit_train_batches, int) and trainer.max_epochs != 1
    return corpus_of(trainer) is not None and not is_cut
