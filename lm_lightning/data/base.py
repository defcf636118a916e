"""The base of every corpus: a subclass names its sources, and the rest is shared."""

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from lightning.pytorch import LightningDataModule

from lm_lightning.data import vocabulary
from lm_lightning.data.sampling.loader import Rank, ScoredText, ScoringLoader, TrainLoader
from lm_lightning.data.sampling.order import Cursor, Order, Position
from lm_lightning.data.scoring.held_out import Exclusions, HeldOut, hold_out
from lm_lightning.data.sources.collection import Collection
from lm_lightning.data.sources.hub import HUB_ID, HubFiles
from lm_lightning.data.sources.local import LocalFiles
from lm_lightning.data.sources.source import Source
from lm_lightning.data.store.cache import Cache, digest
from lm_lightning.data.store.shards import ShardStore
from lm_lightning.errors import UserError, require, require_positive
from lm_lightning.tokenization import Tokenizer

log = logging.getLogger(__name__)

Split = Literal["validation", "test"]
RULES = 2
"""The version of the data rules that new runs follow. It is also the version of the data state."""
LONGEST_DEFAULT_WINDOW = 2048
COUNTED_BYTES = 2**24
"""The summary gives the tokens of a corpus up to this size, which the first step needs anyway."""


class Corpus(LightningDataModule):
    """Text as batches of tokens, in an order that depends only on these settings and the seed.

    Args:
        seq_len: Tokens in a window. By default a trained model's own context up to 2048, else 512.
        batch_size: Windows in a micro-batch, on each device.
        num_workers: Shards to fetch and tokenise side by side, beyond the one that is always built ahead.
        tokenizer: `gpt2`, `cl100k`, `olmoe`, a tiktoken name, a Hub id, a `tokenizer.json` or its folder, `bytes`, or
            `bpe:N` to train one. A trained model always uses its own. By default the corpus's usual one.
        cache_dir: Where tokens are kept. By default $LM_LIGHTNING_CACHE, else the user's cache folder.
        cache_gb: The size above which shards of streamed text are deleted, least recently used first.
        insert_separator: Where each training document gets a separator token.
        separator_id: The separator, by default the tokenizer's end-of-text token.
        min_chars: Shorter documents are left out.
        max_documents: Train on only this many documents of each source, again and again.
        max_tokens: Train on only this many tokens of each source, again and again.
        shuffle_documents: Windows are shuffled within groups of at least this many documents.
        val_bytes: The most text to score from each source. If null, a validation or test split is scored whole, and at
            most 2 MB are set aside from a source that has none.
        stride: Tokens between scoring windows, by default a whole window. Less gives each token more context.
        retry_seconds: How long an outage of the Hub may last before the run stops.
    """

    FREE_ON_RESUME: ClassVar[frozenset[str]] = frozenset(
        {"batch_size", "num_workers", "cache_dir", "cache_gb", "retry_seconds"}
    )
    usual_tokenizer: ClassVar[str] = "gpt2"
    reduce_vocab = False
    protocol = "full"
    rules = RULES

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
    ) -> None:
        super().__init__()
        sizes = {"seq_len": seq_len, "batch_size": batch_size, "cache_gb": cache_gb, "stride": stride}
        sizes |= {"max_documents": max_documents, "max_tokens": max_tokens, "val_bytes": val_bytes}
        require_positive(**{f"--data.{k}": v for k, v in (sizes | {"shuffle_documents": shuffle_documents}).items()})
        for name, value in {"num_workers": num_workers, "min_chars": min_chars, "retry_seconds": retry_seconds}.items():
            require(value >= 0, f"--data.{name} must be 0 or more, not {value}")
        require(
            insert_separator in ("before", "after", "none"),
            f"--data.insert_separator must be before, after or none, not {insert_separator}",
        )
        self.seq_len, self._seq_len_given = seq_len or 512, seq_len is not None
        self.batch_size, self.num_workers, self.tokenizer_name = batch_size, num_workers, tokenizer
        self.insert_separator, self.separator_id, self.min_chars = insert_separator, separator_id, min_chars
        self.max_documents, self.max_tokens, self.shuffle_documents = max_documents, max_tokens, shuffle_documents
        self.val_bytes, self.stride, self.retry_seconds = val_bytes, stride, retry_seconds
        self.cache = Cache(cache_dir, cache_gb * 1e9)
        self._seed: int | None = None
        self._adopted: Tokenizer | None = None
        self._commits: dict[str, str] = {}
        self._held_out: dict[str, list[HeldOut]] = {}
        self._scored: dict[str, list[ScoredText]] = {}

    def sources(self) -> Sequence[Source]:
        """The text of the corpus. Reads nothing."""
        raise NotImplementedError(f"{type(self).__name__} must define sources()")

    def open(self, source: Source, commit: str | None) -> Collection:
        """Find a source's files, for a Hub dataset at `commit` if the run has been pinned to one."""
        path = source.path
        if os.path.exists(os.path.expanduser(path)) or glob.has_magic(path):  # noqa: PTH110, PTH111 (these never raise)
            return LocalFiles(source, self.cache, self.min_chars, self.rules)
        require(
            HUB_ID.fullmatch(path),
            f"{path} does not exist: give a file, a folder, a glob, or a Hub id with its owner (Salesforce/wikitext)",
        )
        return HubFiles(source, self.cache, self.min_chars, self.rules, self.retry_seconds, commit)

    # What the corpus is

    @property
    def name(self) -> str:  # type: ignore[override]
        return "+".join(self.source_names)[:80]

    @cached_property
    def source_names(self) -> list[str]:
        labels = [source.label for source in self.sources()]
        return [f"{label}-{n}" if labels.count(label) > 1 else label for n, label in enumerate(labels, 1)]

    @property
    def shares(self) -> list[float]:
        weights = [source.weight for source in self.sources()]
        return [weight / sum(weights) for weight in weights]

    @property
    def seed(self) -> int:
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self._seed is None else self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = seed
        self._forget("orders", "train_windows", "_identity")

    @cached_property
    def collections(self) -> list[Collection]:
        pairs = zip(self.sources(), self.source_names, strict=True)
        return [self.open(source, self._commits.get(name)) for source, name in pairs]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._adopted or vocabulary.build(self, self.tokenizer_name or self.usual_tokenizer)

    @property
    def separator(self) -> int:
        tokenizer = self.tokenizer
        separator = tokenizer.eos_id if self.separator_id is None else self.separator_id
        if separator is None:
            raise UserError(f"{tokenizer.name} has no end-of-text token: give a separator as --data.separator_id")
        require(
            0 <= separator < tokenizer.vocab_size,
            f"--data.separator_id {separator} is not an id of {tokenizer.name}: use 0 to {tokenizer.vocab_size - 1}",
        )
        return separator

    def adopt(self, tokenizer: Tokenizer, context: int | None) -> None:
        """Use a trained model's tokenizer in place of the configured one, and its context if no `seq_len` is set."""
        self._adopted = tokenizer
        if not self._seq_len_given:
            self.seq_len = min(context or LONGEST_DEFAULT_WINDOW, LONGEST_DEFAULT_WINDOW)
        self._scored = {}
        self._forget("tokenizer", "orders", "train_windows", "_identity")

    def check(self, stage: str) -> None:
        """Raise what errors can be found without long work. `stage` is fit, validate or test."""
        self._window()
        if stage == "fit":
            self.exclusions  # noqa: B018 (the faults of the text come before those of the tokenizer)
            for order, position in zip(self.orders, self.position, strict=True):
                if position.windows == 0:
                    order.check_length()
        self._texts("test" if stage == "test" else "validation")

    def setup(self, stage: str) -> None:
        model: Any = self.trainer.lightning_module if self.trainer else None
        if getattr(model, "tokenizer", None) and not self._adopted and "tokenizer" not in vars(self):
            self.adopt(model.tokenizer, getattr(model, "max_len", None) or getattr(model, "seq_len", None))
        if stage == "fit" and self.trainer and self.trainer.world_size > 1:
            # Ranks may have resolved a branch at different moments, and nodes may hold different copies of the text.
            self.load_state_dict(self.trainer.strategy.broadcast(self.state_dict()))
        self.check(stage)

    def summary(self) -> str:
        """One line about the training text."""
        parts = []
        for name, share, order in zip(self.source_names, self.shares, self.orders, strict=True):
            collection = order.collection
            if collection.streamed:
                size = f"streamed at {collection.version[:7]}"
            elif (total := sum(part.size for part in collection.all_parts())) > COUNTED_BYTES:
                size = f"{total / 1e6:,.0f} MB"
            else:
                size = f"{sum(len(run) for _, run, _ in order.shards(Cursor())):,} tokens"
            facts = [f"{share:.0%} {name}" if share < 1 else name, size]
            facts += [f"column {columns}"] if (columns := collection.columns()) else []
            if passed := collection.passed_over:
                facts.append(f"{len(passed):,} passed over ({Path(passed[0][0]).name}{', ...' * (len(passed) > 1)})")
            parts.append(", ".join(facts))
        return "; ".join(parts)

    # Training

    @cached_property
    def exclusions(self) -> Exclusions:
        for collection in self.collections:
            require(
                collection.files["train"],
                f"{collection.where} has only validation or test text, which is never trained on: "
                "give training text, or use validate or test",
            )
        return Exclusions(self.held_out("validation") + self.held_out("test"))

    @cached_property
    def orders(self) -> list[Order]:
        self._seed = self.seed
        return [
            Order(
                collection,
                ShardStore(collection, self.exclusions, self.tokenizer, self.separator, self.insert_separator),
                (self.seed, index),
                self.seq_len,
                self.shuffle_documents,
                self.max_documents,
                self.max_tokens,
                threads=1 + self.num_workers,
            )
            for index, collection in enumerate(self.collections)
        ]

    @property
    def is_finite(self) -> bool:
        """Whether a pass over all of the text is within reach."""
        return all(order.capped or not order.collection.streamed for order in self.orders)

    @cached_property
    def train_windows(self) -> int | None:
        """Windows until every source has been through once, or None for a stream. Tokenises all of the text."""
        if not self.is_finite:
            return None
        pairs = zip(self.orders, self.shares, strict=True)
        return max(round(order.build() / share) for order, share in pairs)

    @cached_property
    def position(self) -> tuple[Position, ...]:
        """For each source, what all ranks together have been handed."""
        return tuple(Position() for _ in self.source_names)

    def move_to(self, position: tuple[Position, ...]) -> None:
        for name, old, new, order in zip(self.source_names, self.position, position, self.orders, strict=True):
            passes = new.cursor.passes
            unexpected = len(position) > 1 or order.collection.streamed
            if unexpected and passes.bit_length() > old.cursor.passes.bit_length() and self._rank().index == 0:
                log.info(f"{name} repeats: it has been read {passes} time{'s' * (passes > 1)}")  # at 1, 2, 4, 8...
        self.position = position

    def train_dataloader(self) -> TrainLoader:
        return TrainLoader(self, self._rank())

    def teardown(self, stage: str) -> None:
        if stage == "fit" and len(self.position) > 1 and self._rank().index == 0:
            for name, position in zip(self.source_names, self.position, strict=True):
                if passes := position.cursor.passes:
                    log.info(f"{name} was read in full {passes:,} time{'s' * (passes > 1)}")

    def state_dict(self) -> dict[str, Any]:
        """The position in the data, valid for any number of ranks and any batch size. Cheap."""
        settings, sources = self._identity
        places = [vars(position) | {"cursor": dict(vars(position.cursor))} for position in self.position]
        return {
            "version": self.rules,
            "settings": dict(settings),
            "sources": [source | place for source, place in zip(sources, places, strict=True)],
        }

    def pin(self, state_dict: dict[str, Any]) -> None:
        """Read Hub sources at the commits that a position was reached on. Reads nothing itself."""
        version = state_dict.get("version")
        require(version in (1, RULES), f"The checkpoint's data position has version {version}: upgrade lm_lightning")
        commits = {source["name"]: source["revision"] for source in state_dict["sources"] if source["streamed"]}
        opened = zip(self.source_names, vars(self).get("collections", []), strict=False)
        moved = any(collection.version != commits.get(name, collection.version) for name, collection in opened)
        if moved or version != self.rules:
            self._held_out, self._scored = {}, {}
            self._forget("collections", "exclusions", "tokenizer", "orders", "train_windows", "_identity")
        self._commits, self.rules = commits, state_dict["version"]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a position, at the revisions that it was reached on. Refuses other text or settings."""
        if self.trainer and self.trainer.state.fn in ("validate", "test"):
            return  # Lightning offers the training position here too, and any text may be scored
        self.pin(state_dict)
        saved, advice = state_dict["sources"], "restore it to go on, or start a new run with another --run_dir"
        names = ", ".join(source["name"] for source in saved)
        require(len(saved) == len(self.source_names), f"The run was started on the sources {names}: {advice}")
        for source, collection in zip(saved, self.collections, strict=True):
            same = source["revision"] == collection.version
            require(same, f"The text of {collection.where} is not what the run was started on: {advice}")
        settings, sources = self._identity
        for name, value in settings.items():
            was = state_dict["settings"].get(name)
            change = "" if name == "tokenizer" else f" ({was} then, {value} now)"
            require(was == value, f"The data's {name} is not what the run was started with{change}: {advice}")
        for source, now in zip(saved, sources, strict=True):
            same = source["selection"] == now["selection"]
            require(same, f"The config, split, column or filter of {now['name']} has changed: {advice}")
        self.position = tuple(Position(Cursor(**each["cursor"]), each["used"], each["windows"]) for each in saved)

    @cached_property
    def _identity(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Everything that the order of windows depends on."""
        names = ["seed", "seq_len", "insert_separator", "separator", "min_chars", "max_documents", "max_tokens"]
        names += ["shuffle_documents", "val_bytes", "shares"]
        settings = {"tokenizer": self.tokenizer.fingerprint} | {name: getattr(self, name) for name in names}
        sources = [
            {
                "name": name,
                "streamed": each.streamed,
                "revision": each.version,
                "selection": digest(each.options.identity, each.files["train"] if each.streamed else None),
            }
            for name, each in zip(self.source_names, self.collections, strict=True)
        ]
        return settings, sources

    # Scoring

    def held_out(self, split: str) -> list[HeldOut]:
        if split not in self._held_out:
            self._held_out[split] = [hold_out(collection, split, self.val_bytes) for collection in self.collections]
        return self._held_out[split]

    def held_out_text(self, split: Split = "validation") -> Iterator[str]:
        """The documents that are scored, source by source."""
        return (text for texts in self._texts(split) for text in texts)

    def val_dataloader(self) -> ScoringLoader:
        return self._scoring_loader("validation")

    def test_dataloader(self) -> ScoringLoader:
        return self._scoring_loader("test")

    def report(self, split: Split) -> dict[str, Any]:
        """What a reader needs to compare a score with another."""
        return {
            "corpus": self.name,
            "split": split,
            "protocol": self.protocol,
            "window": self.seq_len,
            "stride": self._window()[1],
            "spelled_bytes": sum(map(self.tokenizer.spelled_bytes, self.held_out_text(split))),
        }

    def _texts(self, split: Split) -> list[list[str]]:
        for collection, held_out in zip(self.collections, self.held_out(split), strict=True):
            other = "test" if split == "validation" else "validate"
            remedy = f"use {other}" if held_out.how == "none" else "check its text, and the filters on it"
            require(held_out.texts, f"{collection.where} has no {split} text: {remedy}")
        return [held_out.texts for held_out in self.held_out(split)]

    def _window(self) -> tuple[int, int]:
        """The inputs in a scoring window, and the stride."""
        stride, width = self.stride or self.seq_len, self.seq_len - (self.protocol == "huggingface")
        require(stride <= self.seq_len, f"--data.stride {stride} would skip text: use at most seq_len, {self.seq_len}")
        require(width, "--data.protocol huggingface scores nothing in a window of one token: raise --data.seq_len")
        return width, stride

    def _scoring_loader(self, split: Split) -> ScoringLoader:
        if split not in self._scored:
            opening = [] if self.protocol == "huggingface" else [self.separator]
            between = [] if self.insert_separator == "none" else opening
            self._scored[split] = [
                ScoredText.of(texts, self.tokenizer, opening, between) for texts in self._texts(split)
            ]
            for collection, held_out in zip(self.collections, self.held_out(split), strict=True):
                if not held_out.complete and self._rank().index == 0:
                    log.info(
                        f"Scoring only the first {self.val_bytes:,} bytes of the {split} split of {collection.where}: "
                        "--data.val_bytes null scores all of it"
                    )
        return ScoringLoader(self._scored[split], *self._window(), self.batch_size, self._rank())

    def _rank(self) -> Rank:
        if not (trainer := self.trainer):
            return Rank()
        device = trainer.strategy.root_device
        return Rank(trainer.global_rank, trainer.world_size, device.type == "cuda", device.index or 0)

    def _forget(self, *names: str) -> None:
        for name in names:
            vars(self).pop(name, None)
