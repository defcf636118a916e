"""The object that does a corpus's work on its text: the base of `RunningText`, `ChatText` and `GeneratedText`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Protocol

from lm_lightning.data.cache import CacheFolder
from lm_lightning.data.fingerprints import NOTABLE_SHARE, UNKNOWN, TrainedText
from lm_lightning.data.sources.collection import Collection
from lm_lightning.data.windows import Positions, ScoringWindows, Split, Windows
from lm_lightning.errors import UserError, require
from lm_lightning.tokenization import Tokenizer, load_tokenizer
from lm_lightning.tokenization.chat import Conversation, Message


class Options(Protocol):
    """What a text reads from its `Corpus`, which documents these options."""

    seq_len: int
    num_workers: int
    tokenizer_name: str | None
    usual_tokenizer: str
    adopted_tokenizer: Tokenizer | None
    reduce_vocab: bool
    cache: CacheFolder
    insert_separator: str
    separator_id: int | None
    min_chars: int
    max_documents: int | None
    max_tokens: int | None
    shuffle_documents: int
    val_bytes: int | None
    stride: int | None
    retry_seconds: float

    @property
    def seed(self) -> int: ...
    @property
    def tokenizer(self) -> Tokenizer: ...


@dataclass(frozen=True)
class Pins:
    """The choices that are made when a run starts. Its checkpoints store them, so that it resumes on the same text."""

    commits: dict[str, str] = field(default_factory=dict)  # of Hub datasets, by source name
    use_bos: bool = True  # whether running text gets the tokenizer's BOS
    one_document_in: int = 6  # at most one document in this many is held out, however small the documents are
    prefer_large_texts: bool = True  # of many texts, hold out the ends of the largest, and not of evenly spaced ones
    today: str | None = None  # the date that a chat template may write
    held_out_below: int | None = None  # if given, exactly the conversations with a lower key are held out
    # A branch that changes the mixture sets these two.
    mixture_start: int = 0  # the windows that the run had trained on by then
    source_seeds: list[int] = field(default_factory=list)  # each source's part of the seed, by default its index


class Overlap(NamedTuple):
    """How much of one source's held-out text some weights were trained on."""

    where: str
    share: float | None  # None if that is unknown
    size: int  # the source's weight in a mean over the sources
    is_doubtful: bool = False  # a run without fingerprints trained on this source, and held out other text of it


class CorpusText:
    """What a corpus asks of its text. The answers here are those for no text at all.

    A text computes everything on first use, and then keeps it. For other pins or another tokenizer, the corpus makes a
    new one.
    """

    is_finite = True
    """False for a stream that is too long to count."""

    def __init__(self, corpus: Options, pins: Pins, names: list[str]) -> None:
        self.corpus, self.pins, self.names = corpus, pins, names
        self._overlaps: dict[tuple[Split, TrainedText], list[Overlap]] = {}

    @property
    def name(self) -> str:
        return "+".join(self.names)[:80]

    @cached_property
    def collections(self) -> list[Collection]:
        """The files of each source."""
        return []

    def local_files(self) -> Iterator[str]:
        for collection in self.collections:
            if not collection.streamed:
                yield from chain.from_iterable(collection.files.values())

    def commits(self) -> dict[str, str]:
        """The commits that the sources on the Hub are read at."""
        return {name: each.version for name, each in zip(self.names, self.collections, strict=False) if each.streamed}

    # Tokens and windows

    @cached_property
    def tokenizer(self) -> Tokenizer:
        corpus = self.corpus
        return corpus.adopted_tokenizer or self.make_tokenizer(corpus.tokenizer_name or corpus.usual_tokenizer)

    @property
    def has_tokenizer(self) -> bool:
        """Whether the tokenizer has been made, and so may be in use."""
        return "tokenizer" in vars(self)

    def make_tokenizer(self, name: str) -> Tokenizer:
        problem = f"--data.tokenizer {name} is trained on running text, and this corpus has none: use bytes"
        require(not name.startswith("bpe:"), problem)
        return load_tokenizer(name)

    def training_windows(self) -> Windows:
        raise UserError(f"{type(self.corpus).__name__} has nothing to train on: define sources() or training_windows()")

    def scoring_windows(self, split: Split) -> ScoringWindows:
        raise UserError(f"{type(self.corpus).__name__} has nothing to score: define sources() or scoring_windows()")

    def check(self, stage: str) -> None:
        """Raise the faults of the text. Afterwards, saving a checkpoint reads no text."""

    def tokens_of_each(self, tokens: float) -> list[float]:
        """How many of a run's first `tokens` each source supplies."""
        return [tokens]

    def prepare(self, tokens: float | None) -> dict[str, int]:
        """Fill the cache for a run's first `tokens`, or for a whole pass. Return the tokens ready in each source."""
        return {}

    # Held-out text

    def held_out_text(self, split: Split, *, whole: bool) -> Iterator[str]:
        return iter(())

    def held_out_prompts(self) -> list[tuple[Conversation, Message]]:
        """A few validation conversations up to their last answer, each with that answer. Empty for other text."""
        return []

    def is_cut_short(self, split: Split) -> bool:
        """Whether `val_bytes` leaves out a part of the split."""
        return False

    @cached_property
    def record(self) -> TrainedText:
        """The fingerprints of the training text."""
        return UNKNOWN

    def overlaps(self, split: Split, trained: TrainedText) -> list[Overlap]:
        """Compare each source's held-out text with the text that some weights were trained on."""
        if (split, trained) not in self._overlaps:
            self._overlaps[split, trained] = list(self._compare(split, trained))
        return self._overlaps[split, trained]

    def _compare(self, split: Split, trained: TrainedText) -> Iterator[Overlap]:
        return iter(())

    # Reports. `Corpus` documents the first three.

    def identity(self) -> dict[str, Any]:
        return {"sources": []}

    def facts(self, *, in_full: bool) -> dict[str, Any]:
        return {"sources": []}

    def warnings(self) -> Iterator[str]:
        for split in ("validation", "test"):
            for overlap in self.overlaps(split, self.record):
                if overlap.share and overlap.share > NOTABLE_SHARE:
                    yield (
                        f"About {overlap.share:.0%} of the {split} text of {overlap.where} is also in the training "
                        f"text. Remove the copy, or give other {split} text."
                    )

    def report(self, split: Split, share: float) -> dict[str, Any]:
        """What a reader needs to compare two scores. `share` is the part of the split that the trainer scores."""
        window = self.corpus.seq_len
        return {"protocol": "full", "window": window, "stride": window, "spelled_bytes": 0, "xz_bpb": None}

    def closing_notes(self, positions: Positions) -> Iterator[str]:
        """What to tell the user when a run ends at these positions."""
        return iter(())
