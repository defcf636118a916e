"""The base class of every corpus."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from lm_lightning import storage
from lm_lightning.batch import IGNORE, BatchSource, CorpusLayout
from lm_lightning.data import state
from lm_lightning.data.cache import CacheFolder, digest
from lm_lightning.data.corpus_text import CorpusText, Pins
from lm_lightning.data.extra_scores import SetScores
from lm_lightning.data.facts import render
from lm_lightning.data.fingerprints import NOTABLE_SHARE, UNKNOWN, TrainedText
from lm_lightning.data.loaders import Progress, Rank, ScoringLoader, TrainLoader
from lm_lightning.data.sources.source import Source
from lm_lightning.data.text.running import RunningText
from lm_lightning.data.text.scoring import ScoringProtocol, TextWindows
from lm_lightning.data.text.shards import Markers
from lm_lightning.data.text.validation_sets import read_option
from lm_lightning.data.windows import Arrays, NumberedWindows, Position, Positions, ScoringWindows, Split, Windows
from lm_lightning.errors import printable, require, require_positive
from lm_lightning.migrate import data_state
from lm_lightning.tokenization import Tokenizer
from lm_lightning.tokenization.chat import Conversation, Message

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
        self.inherited: TrainedText | None = None  # what the weights were trained on before this run or resume
        self._pins = Pins()
        self._parent: tuple[state.State, Positions] | None = None  # the state that `branch` took, and its own start

    def __setattr__(self, name: str, value: Any) -> None:
        require(name != "text", f"{type(self).__name__} sets self.text, which every Corpus has: choose another name")
        super().__setattr__(name, value)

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
        return CorpusText(self, pins, [type(self).__name__.lower()])

    # What the rest of the package reads

    @cached_property
    def text(self) -> CorpusText:
        return self.make_text(self._pins)

    @cached_property
    def seed(self) -> int:
        """The seed of the window order. Unless it is set, it is the one given to `seed_everything`."""
        return int(os.environ.get("PL_GLOBAL_SEED", 0))

    @property
    def name(self) -> str:  # type: ignore[override]
        return "+".join(self.source_names)[:80]

    @property
    def source_names(self) -> list[str]:
        return self.text.names

    @property
    def tokenizer(self) -> Tokenizer:
        return self.text.tokenizer

    def adopt(self, tokenizer: Tokenizer, context: int | None) -> None:
        """Use a trained model's tokenizer in place of the configured one, and its context if no `seq_len` is set."""
        self.adopted_tokenizer = tokenizer
        vars(self).pop("text", None)
        if not self._seq_len_given:
            self.seq_len = min(context or LONGEST_DEFAULT_WINDOW, LONGEST_DEFAULT_WINDOW)

    def layout(self) -> CorpusLayout:
        return CorpusLayout(self.source_names, tokenizer=self.tokenizer)

    @property
    def train_windows(self) -> int | None:
        """The windows in one pass, or None for a stream. Counting them tokenises all of the text."""
        return self.training_windows().count()

    def held_out_text(self, split: Split = "validation", *, whole: bool = True) -> Iterator[str]:
        """The documents that are scored. With `whole=False`, a document of many megabytes comes in pieces."""
        return self.text.held_out_text(split, whole=whole)

    def held_out_prompts(self) -> list[tuple[Conversation, Message]]:
        """A few validation conversations up to their last answer, each with that answer. Empty for other text."""
        return self.text.held_out_prompts()

    def local_files(self) -> Iterator[str]:
        """Every file that the corpus reads on this machine."""
        yield from self.text.local_files()
        for each in self.validation_sets.values():
            yield from each.files.files["validation"]

    @property
    def trained_text(self) -> TrainedText:
        """The record of this corpus's training text, and of all that the weights were trained on before."""
        return self.inherited + self.text.record if self.inherited else self.text.record

    def identity(self) -> dict[str, Any]:
        """Plain values that change whenever the text, its weights or the settings that shape the windows change.

        They hold no path or name, so a copy of the text has the same identity.
        """
        identity = {"tokenizer": self.tokenizer.fingerprint, "seed": self.seed, "seq_len": self.seq_len}
        identity |= self.text.identity()
        if self.validation_sets:
            identity["validation_sets"] = {name: each.text.digest for name, each in self.validation_sets.items()}
        if first := self._first_generated():  # a generated corpus has no files to hash, so hash its first windows
            identity["content"] = digest([[each["inputs"].tolist(), each["targets"].tolist()] for each in first])
        return identity

    # Checks and reports

    def check(self, stage: str) -> None:
        """Raise the errors that can be found without long work. `stage` is fit, validate or test."""
        for name, each in self.validation_sets.items():
            require(
                len(self.source_names) == 1 or name not in self.source_names,
                f"val/{name}/bpb would be the score of both a source and a validation set: give one another name",
            )
            _ = each.text, self._set_protocol()
        self.text.check(stage)
        if stage == "fit":
            self.training_windows().check(self.position)
        if stage == "fit" and self.trainer is None:  # with a trainer, the model may have more ids than the tokenizer
            for window in self._first_generated():
                self._check_ids(window)

    def facts(self, *, in_full: bool = False) -> dict[str, Any]:
        """What is trained on, held out and left out. `in_full` counts all local text, which tokenises it."""
        sets = {name: each.text.bytes for name, each in self.validation_sets.items()}
        facts = {"name": self.name, "validation_sets": sets} | self.text.facts(in_full=in_full)
        if in_full and (first := self._first_generated()):
            facts["sample"] = self.tokenizer.decode(first[0]["inputs"].tolist())
        return facts

    def summary(self) -> str:
        """The facts, in a few lines."""
        return render(self.facts())

    def warnings(self) -> Iterator[str]:
        """Say where the text is split, filtered or repeated in a way that the user probably did not mean."""
        yield from self.text.warnings()
        for split in ("validation", "test"):
            for overlap in self.text.overlaps(split, self.text.record):
                if overlap.share and overlap.share > NOTABLE_SHARE:
                    yield (
                        f"About {overlap.share:.0%} of the {split} text of {overlap.where} is also in the training "
                        f"text. Remove the copy, or give other {split} text."
                    )

    def is_partial(self, split: Split) -> bool:
        """Whether `val_bytes` or the trainer's limit on batches leaves a part of the split unscored."""
        return self._scored_share(split) < 1 or self.text.is_cut_short(split)

    def report(self, split: Split) -> dict[str, Any]:
        """What a reader needs to compare a score with another."""
        facts = self.text.report(split, self._scored_share(split))
        return {"corpus": self.name, "split": split, "partial": self.is_partial(split)} | facts

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        if not self.trainer:
            return
        model = self.trainer.lightning_module  # any LightningModule, which may lack all of these attributes
        has_tokenizer = self.adopted_tokenizer or "tokenizer" in vars(self.text)
        if not has_tokenizer and (tokenizer := getattr(model, "tokenizer", None)):
            self.adopt(tokenizer, getattr(model, "max_len", None) or getattr(model, "seq_len", None))
        if self.validation_sets:
            SetScores(self, self._set_loaders).join(self.trainer)
        if stage == "fit" and self.inherited is None:
            if path := getattr(model, "init_from", None):
                self.inherited = state.trained_text(storage.read_checkpoint(path))
            elif getattr(model, "has_weights", False):
                self.inherited = UNKNOWN
        if stage == "fit" and self.trainer.world_size > 1:
            # Ranks may have resolved a branch at different moments, and nodes may hold different copies of the text.
            self.load_state_dict(self.trainer.strategy.broadcast(self.state_dict()))

    def train_dataloader(self) -> TrainLoader:
        if self.trainer:  # not in `setup`, which runs before a checkpoint has restored the run's pins
            self.check("fit")
            if self.trainer.is_global_zero:
                for warning in self.warnings():
                    log.warning(printable(warning))
        return TrainLoader(self, self._rank())

    def val_dataloader(self) -> ScoringLoader:
        return self._scoring_loader("validation")

    def test_dataloader(self) -> ScoringLoader:
        return self._scoring_loader("test")

    def predict_dataloader(self) -> ScoringLoader:
        return self._scoring_loader("validation")

    def teardown(self, stage: str) -> None:
        if stage == "fit" and self._rank().index == 0:
            for note in self.text.closing_notes(self.position):
                log.info(note)

    # Resuming

    @cached_property
    def progress(self) -> Progress:
        return Progress(len(self.source_names))

    @property
    def position(self) -> Positions:
        """For each source, the position at which the trainer's current step starts."""
        return self.progress.at(self.trainer)

    def state_dict(self) -> dict[str, Any]:
        """The position that belongs to `trainer.global_step`. It holds for any number of ranks and any batch size."""
        pins = replace(self._pins, commits=self.text.commits())
        return state.dump(self.identity(), self.source_names, self.position, pins, self.trained_text)

    def pin(self, state_dict: dict[str, Any]) -> None:
        """Read the text as a saved run did: for example, at its commits of Hub datasets."""
        pins = Pins(**data_state(state_dict)["pins"])
        if pins != self._pins:
            self._pins = pins
            vars(self).pop("text", None)

    def branch(self, state_dict: dict[str, Any]) -> bool:
        """Like `load_state_dict`, but the sources, weights and validation sets may be new. Return whether any is."""
        saved = data_state(state_dict)
        self.pin(saved)
        changed = self.sources() and state.branched(saved, self.identity(), self.source_names, self.text.commits())
        self.load_state_dict(changed or saved)
        if changed:
            self._parent = saved, self.position
            sources = zip(self.source_names, self.position, strict=True)
            new = ", ".join(name for name, position in sources if position == Position())
            log.info(f"The branch changes the run's data from here on. Sources that start afresh: {new or 'none'}.")
        return bool(changed)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a saved position. Refuses other text or other settings."""
        if self.trainer and self.trainer.state.fn in ("validate", "test", "predict"):
            return  # Lightning offers the training position here too, but any text may be scored
        saved = data_state(state_dict)
        if self._parent and saved == self._parent[0]:  # Lightning loads the checkpoint that the branch started from
            self.progress.reset(self._parent[1])
            return
        self.pin(saved)
        positions = state.positions(saved)
        locations = [collection.where for collection in self.text.collections]
        for index in state.compare(saved, self.identity(), locations):
            positions[index] = self.training_windows().next_pass(positions[index])
            if positions[index] != self.position[index]:  # `fit` loads the state twice
                where = printable(locations[index])
                log.warning(f"{where} now reads differently than when the run started, so its next pass starts here.")
        if len(positions) > 1:  # the metrics of a mixture keep their keys when a folder is renamed
            self.text.names = [source["name"] for source in saved["sources"]]
        self.progress.reset(tuple(positions))
        self.inherited = TrainedText.load(saved["trained"])

    def _first_generated(self) -> list[Arrays]:
        """The first training windows of a corpus that has no files."""
        windows = None if self.text.collections else self.training_windows()
        return list(map(windows.window, range(windows.compared))) if isinstance(windows, NumberedWindows) else []

    def _check_ids(self, window: Arrays) -> None:
        tokenizer, targets = self.tokenizer, window["targets"]
        ids = np.concatenate([window["inputs"], targets[targets != IGNORE]])
        require(
            ids.min() >= 0 and ids.max() < tokenizer.vocab_size,
            f"A window of {type(self).__name__} has ids from {ids.min()} to {ids.max()}, and the tokenizer "
            f"{tokenizer.name} has 0 to {tokenizer.vocab_size - 1}: change the ids, or --data.tokenizer",
        )

    def _scored_share(self, split: Split) -> float:
        """The share of a split's batches that the trainer's `limit_val_batches` or `limit_test_batches` allows."""
        if self.trainer is None:
            return 1.0
        limit = self.trainer.limit_test_batches if split == "test" else self.trainer.limit_val_batches
        return min(1.0, limit / len(self._scoring_loader(split))) if isinstance(limit, int) else limit

    def _scoring_loader(self, split: Split) -> ScoringLoader:
        return ScoringLoader(self.scoring_windows(split), self.batch_size, self._rank())

    def _set_protocol(self) -> ScoringProtocol:
        markers = Markers.of(self.tokenizer, self.separator_id, self.insert_separator, use_bos=self._pins.use_bos)
        return ScoringProtocol.full(self.seq_len, self.stride, markers)

    def _set_loaders(self) -> dict[str, ScoringLoader]:
        loaders = {}
        for name, each in self.validation_sets.items():
            windows = TextWindows([each.text], self.tokenizer, self._set_protocol())
            loaders[name] = ScoringLoader(windows, self.batch_size, self._rank())
        return loaders

    def _rank(self) -> Rank:
        return Rank.of(self.trainer)
