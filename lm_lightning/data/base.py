"""The base class of every corpus."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

from lm_lightning import storage
from lm_lightning.batch import BatchSource, CorpusLayout
from lm_lightning.data import state, summary, vocabulary
from lm_lightning.data.markers import Markers
from lm_lightning.data.rank import Rank
from lm_lightning.data.sampling.loader import Progress, TrainLoader
from lm_lightning.data.sampling.order import Order
from lm_lightning.data.sampling.shard_store import ShardStore
from lm_lightning.data.sampling.windows import Positions, TokenWindows, Windows
from lm_lightning.data.scoring.held_out import Split
from lm_lightning.data.scoring.loader import ScoringLoader, ScoringWindows
from lm_lightning.data.scoring.protocol import ScoringProtocol, TextWindows
from lm_lightning.data.scoring.trained import UNKNOWN, Exchange, TrainedText
from lm_lightning.data.sources.collection import Collection
from lm_lightning.data.sources.source import Source
from lm_lightning.data.store.cache import CacheFolder
from lm_lightning.data.text import CorpusText, open_source
from lm_lightning.errors import require, require_positive
from lm_lightning.tokenization import Tokenizer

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
        separator_id: The separator, by default the tokenizer's end-of-text token.
        min_chars: Shorter documents are left out.
        max_documents: Train on only this many documents of each source, and repeat them.
        max_tokens: Train on only this many tokens of each source, and repeat them.
        shuffle_documents: Windows are shuffled within groups of at least this many documents.
        val_bytes: The most text to score from each source. If null, a validation or test split is scored whole, and at
            most 2 MB are held out of a source that has none.
        stride: Tokens between scoring windows, by default a whole window. Less gives each token more context.
        retry_seconds: How long an outage of the Hub may last before the run stops.
    """

    FREE_ON_RESUME: ClassVar[frozenset[str]] = frozenset(
        {"batch_size", "num_workers", "cache_dir", "cache_gb", "retry_seconds", "path", "validation_path", "sources"}
    )
    """The options that may change on resume. Paths may, because `load_state_dict` compares the text itself."""
    usual_tokenizer: ClassVar[str] = "gpt2"
    has_prompts = False  # whether many targets are IGNORE, so that the model gains by skipping its head for them
    pack = False  # whether a batch has `documents`
    reduce_vocab = False
    rules = state.RULES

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
        self.cache = CacheFolder(cache_dir, cache_gb * 1e9)
        self.rules = int(os.environ.get(state.RULES_VARIABLE, self.rules))
        self.inherited: TrainedText | None = None  # what the weights were trained on before this run or resume
        self._adopted: Tokenizer | None = None

    # What a corpus supplies. Most write only `sources`.

    def sources(self) -> Sequence[Source]:
        """Name the text, without reading it. A corpus that generates its windows has no sources."""
        raise NotImplementedError(f"{type(self).__name__} must define sources()")

    def open(self, source: Source, commit: str | None) -> Collection:
        """Find a source's files. `commit` is set when the run is pinned to a version of a Hub dataset."""
        return open_source(source, commit, self.cache, self.min_chars, self.retry_seconds)

    def training_windows(self) -> Windows:
        """The training windows, by default cut from the sources' tokens. Return `NumberedWindows` to make your own."""
        return TokenWindows(self.orders, self.shares, self.source_names, self.markers, self.is_finite)

    def scoring_windows(self, split: Split) -> ScoringWindows:
        """The windows to score, by default cut from the held-out text. A list of your own windows works too."""
        return TextWindows(self.text.scored(split), self.tokenizer, self.scoring_protocol())

    def scoring_protocol(self) -> ScoringProtocol:
        """How held-out text is cut into windows."""
        return ScoringProtocol.full(self.seq_len, self.stride, self.markers)

    # The text and its tokens

    @cached_property
    def text(self) -> CorpusText:
        return CorpusText(self.sources(), self.open, self.val_bytes, self.rules, commits={})

    @cached_property
    def seed(self) -> int:
        """The seed of the window order. Unless it is set, it is the one given to `seed_everything`."""
        return int(os.environ.get("PL_GLOBAL_SEED", 0))

    @property
    def name(self) -> str:  # type: ignore[override]
        return "+".join(self.source_names)[:80]

    @property
    def source_names(self) -> list[str]:
        return self.text.names or [type(self).__name__.lower()]

    @property
    def shares(self) -> list[float]:
        return self.text.shares

    @property
    def collections(self) -> list[Collection]:
        return self.text.collections

    @property
    def tokenizer(self) -> Tokenizer:
        name = self.tokenizer_name or self.usual_tokenizer
        return self._adopted or vocabulary.tokenizer_for(self.text, name, reduce=self.reduce_vocab)

    def adopt(self, tokenizer: Tokenizer, context: int | None) -> None:
        """Use a trained model's tokenizer in place of the configured one, and its context if no `seq_len` is set."""
        self._adopted = tokenizer
        if not self._seq_len_given:
            self.seq_len = min(context or LONGEST_DEFAULT_WINDOW, LONGEST_DEFAULT_WINDOW)

    @property
    def markers(self) -> Markers:
        return Markers.of(self.tokenizer, self.separator_id, self.insert_separator, self.rules)

    @property
    def orders(self) -> list[Order]:
        """For each source, the order in which its tokens are read."""
        sizes = (self.seq_len, self.shuffle_documents, self.max_documents, self.max_tokens, 1 + self.num_workers)
        exclusions, markers = self.text.exclusions, self.markers
        inserted = (markers.separator, markers.insert, markers.document_bos)
        return [
            Order(collection, ShardStore(collection, exclusions, self.tokenizer, *inserted), (self.seed, index), *sizes)
            for index, collection in enumerate(self.collections)
        ]

    @property
    def is_finite(self) -> bool:
        """False for a stream that is too long to count."""
        return bool(self.max_documents or self.max_tokens) or not any(each.streamed for each in self.collections)

    @property
    def train_windows(self) -> int | None:
        """The windows in one pass, or None for a stream. Counting them tokenises all of the text."""
        return self.training_windows().count()

    # Checks and reports

    def layout(self) -> CorpusLayout:
        return CorpusLayout(self.source_names, self.has_prompts, self.pack, self.tokenizer)

    def check(self, stage: str) -> None:
        """Raise the errors that can be found without long work. `stage` is fit, validate or test."""
        if stage == "fit":
            self.text.check_training_text()
            self.training_windows().check(self.position)
        self.text.scored("test" if stage == "test" else "validation")
        self.scoring_protocol()

    def summary(self) -> str:
        """A few lines that say what is trained on, held out and left out."""
        return summary.describe(self.text, self.orders) or self.name

    def is_partial(self, split: Split) -> bool:
        """Whether `val_bytes` or the trainer's limit on batches leaves a part of the split unscored."""
        share = summary.scored_share(self.trainer, split, lambda: len(self._scoring_loader(split)))
        return share < 1 or not all(each.complete for each in self.text.scored(split))

    def report(self, split: Split) -> dict[str, Any]:
        """What a reader needs to compare a score with another."""
        share = summary.scored_share(self.trainer, split, lambda: len(self._scoring_loader(split)))
        facts = summary.report(self.text.scored(split), self.tokenizer, self.scoring_protocol(), share)
        return {"corpus": self.name, "split": split} | facts

    def held_out_text(self, split: Split = "validation", *, whole: bool = True) -> Iterator[str]:
        """The documents that are scored. With `whole=False`, a document of many megabytes comes in pieces."""
        for held_out in self.text.scored(split):
            yield from held_out.documents() if whole else (passage.text for passage in held_out.passages())

    def exchanges(self, split: str) -> Iterator[Exchange]:
        """In a corpus of conversations: for each scored answer of a split, the message before it and the answer."""
        return iter(())

    @cached_property
    def _own_record(self) -> TrainedText:
        if self.text.names:
            return state.record_of(self.text)
        trained = list(self.exchanges("train"))
        return TrainedText.of_exchanges(trained, self.exchanges("validation")) if trained else UNKNOWN

    @property
    def trained_text(self) -> TrainedText:
        """The record of this corpus's training text, and of all that the weights were trained on before."""
        return (self.inherited or TrainedText()) + self._own_record

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        model: Any = self.trainer.lightning_module if self.trainer else None
        if getattr(model, "tokenizer", None) and not self._adopted and not self.text.tokenizer:
            self.adopt(model.tokenizer, getattr(model, "max_len", None) or getattr(model, "seq_len", None))
        if stage == "fit" and self.inherited is None:
            if path := getattr(model, "init_from", None):
                self.inherited = state.trained_text(storage.read_checkpoint(path))
            elif getattr(model, "has_weights", False):
                self.inherited = UNKNOWN
        if stage == "fit" and self.trainer and self.trainer.world_size > 1:
            # Ranks may have resolved a branch at different moments, and nodes may hold different copies of the text.
            self.load_state_dict(self.trainer.strategy.broadcast(self.state_dict()))

    def train_dataloader(self) -> TrainLoader:
        if self.trainer:  # not in `setup`, which runs before a checkpoint has restored the run's rules
            self.check("fit")
            if self.trainer.is_global_zero:
                summary.log_warnings(self.text, self._adopted, self.reduce_vocab)
        return TrainLoader(self, self._rank())

    def val_dataloader(self) -> ScoringLoader:
        return self._scoring_loader("validation")

    def test_dataloader(self) -> ScoringLoader:
        return self._scoring_loader("test")

    def predict_dataloader(self) -> ScoringLoader:
        return self._scoring_loader("validation")

    def teardown(self, stage: str) -> None:
        if stage == "fit" and self._rank().index == 0:
            summary.log_passes(self.source_names, self.position)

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
        return state.dump(self.text, state.settings_of(self), self.position, self.trained_text)

    def pin(self, state_dict: dict[str, Any]) -> None:
        """Read the text as a saved run did: under its rules, and at its commits of Hub datasets."""
        vars(self).pop("_own_record", None)
        rules, commits = state.pins(state_dict)
        if (rules, commits) != (self.rules, self.text.commits):
            self.rules = rules
            self.text = CorpusText(self.sources(), self.open, self.val_bytes, rules, commits)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a saved position. Refuses other text or other settings."""
        if self.trainer and self.trainer.state.fn in ("validate", "test", "predict"):
            return  # Lightning offers the training position here too, but any text may be scored
        self.pin(state_dict)
        self.progress.reset(state.load(state_dict, self.text, lambda: state.settings_of(self)))
        if "trained" in state_dict:
            self.inherited = TrainedText.load(state_dict["trained"])

    def _scoring_loader(self, split: Split) -> ScoringLoader:
        return ScoringLoader(self.scoring_windows(split), self.batch_size, self._rank())

    def _rank(self) -> Rank:
        return Rank.of(self.trainer)
