"""The base class of every corpus."""

import logging
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

from lm_lightning import storage
from lm_lightning.batch import BatchSource, CorpusLayout, Model
from lm_lightning.data import state
from lm_lightning.data.bookmark import Bookmark
from lm_lightning.data.cache import CacheFolder
from lm_lightning.data.corpus_text import CorpusText, Pins
from lm_lightning.data.facts import render
from lm_lightning.data.fingerprints import UNKNOWN
from lm_lightning.data.generated import GeneratedText
from lm_lightning.data.loaders import Rank, ScoringLoader, TrainLoader, scored_share
from lm_lightning.data.sources.source import Source
from lm_lightning.data.text.running import RunningText
from lm_lightning.data.text.validation_sets import SetScores, check_sets, read_option
from lm_lightning.data.windows import ScoringWindows, Split, Windows
from lm_lightning.errors import UserError, printable, require, require_positive
from lm_lightning.tokenization import Tokenizer

log = logging.getLogger(__name__)

LONGEST_DEFAULT_WINDOW = 2048


class Corpus(BatchSource):
    """Batches of tokens, in an order that depends only on these settings and the seed. A subclass writes `sources`.

    Args:
        seq_len: Tokens in a window. By default a trained model's own context up to 2048, else 512.
        batch_size: Windows in a micro-batch, on each device.
        num_workers: Shards to fetch and tokenise in parallel, besides the one that is always built ahead.
        tokenizer: `gpt2`, `cl100k`, `olmoe`, a tiktoken name, a Hub id, a `tokenizer.json` or its folder, `bytes`, or
            `bpe:N` to train one. A trained model always uses its own. By default the corpus's usual one.
        cache_dir: Where tokens are kept. By default $LM_LIGHTNING_CACHE, else the user's cache folder.
        cache_gb: The size above which shards of streamed text are deleted, least recently used first.
        insert_separator: Where each training document gets a separator token.
        separator_id: The separator, by default the tokenizer's end-of-text token. If this id also stands for text,
            `train/bpb` leaves that text out, and `val/bpb` counts it.
        min_chars: Shorter documents are left out.
        max_documents: Train on only this many documents of each source, and repeat them. Every seed keeps the same.
        max_tokens: Train on only this many tokens of each source, and repeat them.
        shuffle_documents: Windows are shuffled within groups of at least this many documents.
        val_bytes: The most text to score from each source. If null, a validation or test split is scored whole, and at
            most 2 MB are held out of a source that has none.
        stride: Tokens between scoring windows, by default a whole window. Less gives each token more context.
        retry_seconds: How long an outage of the Hub may last before the run stops.
        validation_sets: Named texts that are also scored, and never trained on: `{wiki: PATH}` gives `val/wiki/bpb`.
    """

    FREE_ON_RESUME: ClassVar[frozenset[str]] = frozenset(
        {"batch_size", "num_workers", "cache_dir", "cache_gb", "retry_seconds"}
        | {"path", "validation_path", "sources", "column", "validation_sets"}
    )
    """The options that may change on resume. Those that name the text may, because the text itself is compared."""
    usual_tokenizer: str = "gpt2"
    reduce_vocab = False

    def __init__(
        self,
        seq_len: int | None = None,
        batch_size: int = 8,
        num_workers: int = 1,
        tokenizer: str | None = None,
        cache_dir: str | None = None,
        cache_gb: float = 20.0,
        insert_separator: Literal["before", "after", "none"] = "after",
        separator_id: int | None = None,
        min_chars: int = 0,
        max_documents: int | None = None,
        max_tokens: int | None = None,
        shuffle_documents: int = 10_000,
        val_bytes: int | None = None,
        stride: int | None = None,
        retry_seconds: float = 300.0,
        validation_sets: dict | None = None,
    ) -> None:
        super().__init__()
        sizes = {
            "seq_len": seq_len,
            "batch_size": batch_size,
            "cache_gb": cache_gb,
            "max_documents": max_documents,
            "max_tokens": max_tokens,
            "shuffle_documents": shuffle_documents,
            "val_bytes": val_bytes,
            "stride": stride,
        }
        require_positive(**{f"--data.{name}": size for name, size in sizes.items()})
        for name, value in {"num_workers": num_workers, "min_chars": min_chars, "retry_seconds": retry_seconds}.items():
            require(value >= 0, f"--data.{name} must be 0 or more, not {value}")
        require(
            insert_separator in ("before", "after", "none"),
            f"--data.insert_separator must be before, after or none, not {insert_separator}",
        )
        self.seq_len, self._seq_len_given = seq_len or 512, seq_len is not None
        self.batch_size, self.num_workers, self.tokenizer_name = batch_size, num_workers, tokenizer
        self.insert_separator: str = insert_separator
        self.separator_id, self.min_chars = separator_id, min_chars
        self.max_documents, self.max_tokens, self.shuffle_documents = max_documents, max_tokens, shuffle_documents
        self.val_bytes, self.stride, self.retry_seconds = val_bytes, stride, retry_seconds
        self.cache = CacheFolder(cache_dir, cache_gb * 1e9)
        self.validation_sets = read_option(validation_sets or {}, self.cache)
        self.adopted_tokenizer: Tokenizer | None = None
        self.bookmark = Bookmark(self)
        self.__text: CorpusText | None = None  # two underscores, because a subclass may well have its own `_text`

    # What a corpus supplies: either its sources, or its windows.

    def sources(self) -> Sequence[Source]:
        """Name the running text, without reading it."""
        return []

    def training_windows(self) -> Windows:
        """The training windows, by default cut from the sources' tokens. Return `NumberedWindows` to make your own."""
        return self.text.training_windows()

    def scoring_windows(self, split: Split) -> ScoringWindows:
        """The windows to score, by default cut from the held-out text. A list of your own windows works too."""
        return self.text.scoring_windows(split)

    def make_text(self, pins: Pins) -> CorpusText:
        """The object that does the work on the text. Override this for text that is read in another way."""
        if sources := self.sources():
            return RunningText(self, pins, sources)
        return GeneratedText(self, pins, [type(self).__name__.lower()])

    # What the rest of the package reads

    @property
    def text(self) -> CorpusText:
        if self.__text is None or self.__text.pins != self.bookmark.pins:
            self.__text = self.make_text(self.bookmark.pins)
        return self.__text

    @text.setter
    def text(self, value: Any) -> None:
        raise UserError(f"{type(self).__name__} sets self.text, which every Corpus has: choose another name")

    @cached_property
    def seed(self) -> int:
        """The seed of the window order. Unless it is set, it is the one given to `seed_everything`."""
        return int(os.environ.get("PL_GLOBAL_SEED", 0))

    @property
    def source_names(self) -> list[str]:
        return self.text.names

    @property
    def tokenizer(self) -> Tokenizer:
        return self.text.tokenizer

    def adopt(self, tokenizer: Tokenizer, context: int | None) -> None:
        """Use a trained model's tokenizer in place of the configured one, and its context if no `seq_len` is set."""
        self.adopted_tokenizer, self.__text = tokenizer, None
        if not self._seq_len_given:
            self.seq_len = min(context or LONGEST_DEFAULT_WINDOW, LONGEST_DEFAULT_WINDOW)

    def layout(self) -> CorpusLayout:
        return CorpusLayout(self.source_names, tokenizer=self.tokenizer)

    def is_partial(self, split: Split) -> bool:
        return scored_share(self, split) < 1 or self.text.is_cut_short(split)

    @property
    def train_windows(self) -> int | None:
        """The windows in one pass, or None for a stream. Counting them tokenises all of the text."""
        return self.training_windows().count()

    def held_out_text(self, split: Split = "validation", *, whole: bool = True) -> Iterator[str]:
        """The documents that are scored. With `whole=False`, a document of many megabytes comes in pieces."""
        return self.text.held_out_text(split, whole=whole)

    def identity(self) -> dict[str, Any]:
        """Plain values that change whenever the text, its weights or the settings that shape the windows change.

        They hold no path or name, so a copy of the text has the same identity.
        """
        identity = {"tokenizer": self.tokenizer.fingerprint, "seed": self.seed, "seq_len": self.seq_len}
        identity |= self.text.identity()
        if self.validation_sets:
            identity["validation_sets"] = {name: each.text.digest for name, each in self.validation_sets.items()}
        return identity

    def check(self, stage: str) -> None:
        """Raise the errors that can be found without long work. `stage` is fit, validate or test."""
        check_sets(self)
        self.text.check(stage)
        if stage == "fit":
            windows = self.training_windows()
            require(isinstance(windows, Windows), "training_windows() must return NumberedWindows: see docs/data.md")
            windows.check(self.bookmark.position)

    def facts(self, *, in_full: bool = False) -> dict[str, Any]:
        """What is trained on, held out and left out. `in_full` counts all local text, which tokenises it."""
        sets = {name: each.text.bytes for name, each in self.validation_sets.items()}
        return {"name": self.text.name, "validation_sets": sets} | self.text.facts(in_full=in_full)

    def summary(self) -> str:
        """The facts, in a few lines."""
        return render(self.facts())

    def warnings(self) -> Iterator[str]:
        """Say where the text is split, filtered or repeated in a way that the user probably did not mean."""
        return self.text.warnings()

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        if not self.trainer:
            return
        model, bookmark = self.trainer.lightning_module, self.bookmark
        tokenizer = getattr(model, "tokenizer", None)  # any LightningModule may hold one of our tokenizers
        if isinstance(tokenizer, Tokenizer) and not (self.adopted_tokenizer or self.text.has_tokenizer):
            self.adopt(tokenizer, getattr(model, "max_len", None) or getattr(model, "seq_len", None))
        if stage == "fit" and bookmark.inherited is None and isinstance(model, Model):
            if model.init_from:
                bookmark.inherited = state.trained_text(storage.read_checkpoint(model.init_from))
            elif model.has_weights:
                bookmark.inherited = UNKNOWN
        if self.validation_sets:
            SetScores(self).join(self.trainer)
        if stage == "fit" and self.trainer.world_size > 1:
            # Ranks may have resolved a branch at different moments, and nodes may hold different copies of the text.
            self.load_state_dict(self.trainer.strategy.broadcast(self.state_dict()))

    def train_dataloader(self) -> TrainLoader:
        if self.trainer:  # not in `setup`, which runs before a checkpoint has restored the run's pins
            self.check("fit")
            if self.trainer.is_global_zero:
                for warning in self.warnings():
                    log.warning(printable(warning))
        return TrainLoader(self, self.bookmark.progress, self._rank())

    def val_dataloader(self) -> ScoringLoader:
        return ScoringLoader(self.scoring_windows("validation"), self.batch_size, self._rank())

    def test_dataloader(self) -> ScoringLoader:
        return ScoringLoader(self.scoring_windows("test"), self.batch_size, self._rank())

    predict_dataloader = val_dataloader

    def teardown(self, stage: str) -> None:
        if stage == "fit" and self._rank().index == 0:
            for note in self.text.closing_notes(self.bookmark.position):
                log.info(note)

    def state_dict(self) -> dict[str, Any]:
        """The position that belongs to `trainer.global_step`. It holds for any number of ranks and any batch size."""
        return self.bookmark.dump()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Lightning also offers the training position before it scores, but any text may be scored.
        if not (self.trainer and self.trainer.state.fn in ("validate", "test", "predict")):
            self.bookmark.load(state_dict)

    def _rank(self) -> Rank:
        return Rank.of(self.trainer)
