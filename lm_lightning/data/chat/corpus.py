"""A corpus of conversations, in which only the assistant is scored."""

import logging
from collections.abc import Iterator
from datetime import date
from functools import cached_property, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_lightning.batch import CorpusLayout
from lm_lightning.data.base import Corpus
from lm_lightning.data.cache import digest
from lm_lightning.data.chat import conversations
from lm_lightning.data.chat.conversations import Tokenised
from lm_lightning.data.chat.packing import ChatWindows, pack
from lm_lightning.data.corpus_text import CorpusText, Overlap, Pins
from lm_lightning.data.facts import LOPSIDED, counted, reasons_left_out, record_places
from lm_lightning.data.fingerprints import Exchange, TrainedText
from lm_lightning.data.readers.conversations import read_conversations
from lm_lightning.data.sources.collection import Collection
from lm_lightning.data.sources.source import Source
from lm_lightning.data.text.running import open_source
from lm_lightning.data.windows import Arrays, NumberedWindows, Positions, Split
from lm_lightning.errors import UserError, printable, require, require_positive
from lm_lightning.tokenization import Tokenizer, load_tokenizer
from lm_lightning.tokenization.chat import ChatTemplate, Conversation, Message
from lm_lightning.tokenization.chat.examples import check_template

log = logging.getLogger(__name__)


class Chat(Corpus):
    """Conversations, written with the model's chat template. Only the assistant's turns are scored.

    Args:
        path: A file, a folder, a glob or a Hub id. Its rows are OpenAI messages, ShareGPT, Alpaca, or pairs of columns.
        validation_path: Conversations to validate on. By default the source's validation files, else 5% of `path`.
        prompt_column: The column with the user's message, or a template such as `{question} {choices}`. By default
            found by name.
        response_column: The column with the assistant's answer, or a template. By default found by name.
        chat_template: A Jinja file, a model whose template to borrow, or `default`. By default the model's own.
        pack: Let conversations share a window. They never see each other.
        config: A Hub dataset's config.
        split: A Hub dataset's split to train on, by default `train`.
        revision: A branch, tag or commit on the Hub.
        encoding: The encoding of files that are not UTF-8.
        seq_len: Tokens in a window. Longer conversations are left out, and counted.
        batch_size: Windows in a micro-batch, on each device.
        tokenizer: The tokenizer of a fresh model, by default gpt2. A trained model always uses its own.
        cache_dir: Where tokens are kept. By default $LM_LIGHTNING_CACHE, else the user's cache folder.
        max_documents: Read only the first this many rows of the training files.
        val_bytes: The most text to hold out or score. If null, a split is scored whole, and at most 2 MB are held out.
        min_seq_len: If set, the window shrinks to the longest conversation, but not below this many tokens.
        validation_sets: Named running texts that are also scored, as in `{wiki: PATH}` for `val/wiki/bpb`.
    """

    FREE_ON_RESUME = Corpus.FREE_ON_RESUME | {"prompt_column", "response_column"}  # the tokens are compared instead
    text: "ChatText"

    def __init__(
        self,
        path: str | None = None,
        validation_path: str | None = None,
        prompt_column: str | None = None,
        response_column: str | None = None,
        chat_template: str | None = None,
        pack: bool = True,
        config: str | None = None,
        split: str | None = None,
        revision: str | None = None,
        encoding: str | None = None,
        seq_len: int | None = None,
        batch_size: int = 8,
        tokenizer: str | None = None,
        cache_dir: str | None = None,
        max_documents: int | None = None,
        val_bytes: int | None = None,
        min_seq_len: int | None = None,
        validation_sets: dict | None = None,
    ) -> None:
        super().__init__(
            seq_len,
            batch_size,
            tokenizer=tokenizer,
            cache_dir=cache_dir,
            max_documents=max_documents,
            val_bytes=val_bytes,
            validation_sets=validation_sets,
        )
        if not path:
            raise UserError("There are no conversations to read: pass --data.path FILE")
        self.source = Source(path, 1, config, split, revision, encoding=encoding, validation_path=validation_path)
        self.columns = prompt_column, response_column
        require_positive(**{"--data.min_seq_len": min_seq_len})
        self.template_name, self.pack, self.min_seq_len = chat_template, pack, min_seq_len
        self.bookmark.pins = Pins(today=date.today().isoformat())

    def make_text(self, pins: Pins) -> "ChatText":
        return ChatText(self, pins)

    def layout(self) -> CorpusLayout:
        return super().layout()._replace(has_prompts=True, is_packed=self.pack)

    @property
    def template(self) -> ChatTemplate:
        return self.text.template

    @property
    def tokenizer(self) -> Tokenizer:
        return self.template.tokenizer  # which then carries the template

    def conversations(self, split: str) -> Tokenised:
        """The tokens of the `train`, `validation` or `test` conversations."""
        return self.text.conversations(split)

    def check(self, stage: str) -> None:
        self._shorten_window()
        super().check(stage)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._shorten_window()
        reasons = self.text.reasons(self.conversations("test" if stage == "test" else "validation"))
        if reasons and stage != "fit" and self._rank().index == 0:
            log.warning(printable(f"Left out of the score: {reasons}."))

    def _shorten_window(self) -> None:
        """Fit the window to the longest conversation. The same tokens then give more steps, which trains better."""
        if self.min_seq_len:
            longest = max(int(self.text.lengths(split).max(initial=0)) for split in self.text.prepared.splits.values())
            self.seq_len = min(self.seq_len, max(self.min_seq_len, longest))
            self._seq_len_given = True


class ChatText(CorpusText):
    """The conversations of one source. All of them are tokenised at once, and kept in memory."""

    corpus: Chat
    unit = "conversation"  # what a row is called in messages
    window_class = ChatWindows

    def __init__(self, corpus: Chat, pins: Pins) -> None:
        super().__init__(corpus, pins, [corpus.source.label])
        self._packed: dict[tuple[str, int, int], list[list[int]]] = {}

    @cached_property
    def collections(self) -> list[Collection]:
        return [open_source(self.corpus.source, self.pins.commits.get("chat"), self.corpus)]

    @property
    def files(self) -> Collection:
        return self.collections[0]

    def commits(self) -> dict[str, str]:
        return {"chat": self.files.version} if self.files.streamed else {}

    # From files to tokens

    @cached_property
    def template(self) -> ChatTemplate:
        """The template. It is also stored on the tokenizer, and so in every checkpoint."""
        tokenizer, name = self.tokenizer, self.corpus.template_name
        if name:
            tokenizer.chat_template = ChatTemplate(tokenizer).default if name == "default" else _read_template(name)
        template = ChatTemplate(tokenizer, date.fromisoformat(str(self.pins.today)))
        check_template(template)
        tokenizer.chat_template = template.source
        return template

    @cached_property
    def prepared(self) -> conversations.Prepared:
        corpus = self.corpus
        limits = conversations.Limits(corpus.seq_len, corpus.max_documents, corpus.val_bytes, self.pins.held_out_below)
        return conversations.prepare(self.files, self.reading(), self.template, limits)

    def reading(self) -> conversations.Reading:
        return conversations.Reading(read_conversations, self.corpus.columns)

    def conversations(self, split: str) -> Tokenised:
        """A split's conversations. Refuses a split that has none."""
        found, where = self.prepared.splits[split], self.files.where
        if len(found):
            return found
        if reasons := self.reasons(found):
            raise UserError(f"No {split} {self.unit} of {where} is left. {reasons}.{self._length_advice(found)}")
        remedy = "use validate" if split == "test" else "it needs at least two different prompts"
        raise UserError(f"{where} has no {split} {self.unit}s: {remedy}")

    def check(self, stage: str) -> None:
        if stage == "fit":
            self.conversations("train")
        self.conversations("test" if stage == "test" else "validation")

    def prepare(self, tokens: float | None) -> dict[str, int]:
        return {self.names[0]: len(self.conversations("train").ids)}

    # From tokens to windows

    def lengths(self, split: Tokenised) -> NDArray[np.int64]:
        """The tokens in each thing that a window must hold whole."""
        return split.lengths

    def _windows(self, split: str, seed: int) -> ChatWindows:
        found, seq_len = self.conversations(split), self.corpus.seq_len
        lengths = self.lengths(found)
        if not self.corpus.pack:
            members = [[index] for index in range(len(lengths))]
        elif (split, seed, seq_len) in self._packed:
            members = self._packed[split, seed, seq_len]
        else:
            members = pack(lengths, seq_len, np.random.default_rng([seed, 0]))
            self._packed[split, seed, seq_len] = members
        return self.window_class(found, members, seq_len, self.tokenizer.byte_lengths, self.corpus.pack)

    @property
    def _training(self) -> ChatWindows:
        return self._windows("train", self.corpus.seed)

    def training_windows(self) -> NumberedWindows:
        windows, seed = self._training, self.corpus.seed

        def window(number: int) -> Arrays:
            passes, index = divmod(number, len(windows))
            return windows[_order(seed, passes, len(windows))[index]]

        return NumberedWindows(window, len(windows))

    def scoring_windows(self, split: Split) -> ChatWindows:
        return self._windows(split, 0)

    # Held-out text

    def held_out_text(self, split: Split, *, whole: bool = True) -> Iterator[str]:
        """The text that is scored in each sequence."""
        found = self.conversations(split)
        for index in range(len(found)):
            ids, is_scored = found[index]
            yield self.tokenizer.decode(ids[is_scored])

    def held_out_prompts(self) -> list[tuple[Conversation, Message]]:
        found = [Conversation(each["messages"], each["tools"]) for each in self.conversations("validation").examples]
        turns = [each.scored_turns()[-1] for each in found]
        return [(each.before(turn), each.messages[turn]) for each, turn in zip(found, turns, strict=True)]

    def is_cut_short(self, split: Split) -> bool:
        return self.conversations(split).is_partial

    def exchanges(self, split: str) -> list[Exchange]:
        """For each scored answer of a split, the plain text of the message before it, and its own."""
        return [(before, answer) for before, answer in self.prepared.splits[split].exchanges]

    @cached_property
    def record(self) -> TrainedText:
        return TrainedText.of_exchanges(self.exchanges("train"), self.exchanges("validation"))

    def _compare(self, split: Split, trained: TrainedText) -> Iterator[Overlap]:
        if exchanges := self.exchanges(split):
            share = trained.share_of_exchanges(exchanges, self.prepared.splits[split].keys)
            yield Overlap(self.names[0], share, len(exchanges))

    # Reports

    @cached_property
    def _validation_digest(self) -> str:
        """A digest of the validation conversations that fit the window. It hashes their text, and not their tokens."""
        return digest(self.exchanges("validation"))

    def identity(self) -> dict[str, Any]:
        # The tokens themselves stand for the columns, the template and the limits.
        tokens = self.prepared.digest
        source = {"revision": self.files.version, "selection": tokens, "reading": tokens, "carved": None}
        source["held_out"] = self._validation_digest
        return {"pack": self.corpus.pack, "sources": [source]}

    def facts(self, *, in_full: bool) -> dict[str, Any]:
        template, prepared, columns = self.template, self.prepared, self.prepared.columns
        origins = {template.default: "the default", template.own: "the model's own"}
        facts: dict[str, Any] = {
            "template": origins.get(template.source, self.corpus.template_name or "the checkpoint's"),
            "unit": self.unit,
            "packed": self.corpus.pack,
            "windows": len(self._training),
            "pass_tokens": len(self._training) * self.corpus.seq_len,
            "columns": {"read": sorted(columns.read), "not_read": sorted(columns.ignored - columns.read)},
            "several_files": prepared.has_several_files,
            "notes": prepared.notes,
        }
        for name, split in prepared.splits.items():
            facts[name] = {
                "conversations": split.conversations,
                "sequences": len(split),
                "tokens": len(split.ids),
                "scored_tokens": int(split.is_scored.sum()),
                "left_out": split.left_out,
                "left_out_records": split.left_out_records,
            }
        if in_full:
            facts["sample"] = self.marked_sample()
        return {"sources": [], "conversations": facts}

    def marked_sample(self, index: int = 0) -> str:
        """A training sequence as the model reads it, with its scored tokens between [[ and ]]."""
        ids, is_scored = self.conversations("train")[index]
        sample = ""
        for scored, run in groupby(zip(ids.tolist(), is_scored, strict=True), key=lambda pair: pair[1]):
            text = self.template.text([token for token, _ in run])
            sample += f"[[{text}]]" if scored else text
        return sample

    def warnings(self) -> Iterator[str]:
        if self.template.answer_stop not in self.template.written_ids:
            yield (
                "The chat template ends an answer with no token of this tokenizer, so the end of text takes its place. "
                "--model.new_tokens adds a template's own tokens."
            )
        for note, files in self.prepared.notes.items():
            count = counted(sum(map(len, files.values())), self.unit)
            yield f"{note}: {count} ({record_places(files, self.prepared.has_several_files)})."
        for name, split in self.prepared.splits.items():
            left_out = sum(split.left_out.values())
            if left_out > LOPSIDED * (left_out + split.conversations):
                share = f"{left_out / (left_out + split.conversations):.0%} of the {name} {self.unit}s"
                yield f"{share} are left out. {self.reasons(split)}.{self._length_advice(split)}"
        if passed := self.files.passed_over:
            yield f"{len(passed):,} files are passed over, such as {passed[0][0]} ({passed[0][1]})."
        yield from super().warnings()

    def reasons(self, split: Tokenised) -> str:
        """Why records of a split are left out, and which."""
        return reasons_left_out(split.left_out_records, self.prepared.has_several_files)

    def _length_advice(self, split: Tokenised) -> str:
        return f" --data.seq_len {split.longest} would fit the longest." if split.longest > self.corpus.seq_len else ""

    def report(self, split: Split, share: float) -> dict[str, Any]:
        found = self.conversations(split)
        return super().report(split, share) | {
            "protocol": "assistant",
            "spelled_bytes": sum(map(self.tokenizer.spelled_bytes, self.held_out_text(split))),
            "conversations": found.conversations,
            "left_out": sum(found.left_out.values()),
        }

    def closing_notes(self, positions: Positions) -> Iterator[str]:
        share = positions[0].windows / len(self._training)
        if share < 1:
            yield f"The run read {share:.0%} of the training {self.unit}s. --trainer.max_epochs 1 reads them all."


@lru_cache(2)
def _order(seed: int, passes: int, windows: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 1, passes]).permutation(windows)


def _read_template(name: str) -> str:
    path = Path(name).expanduser()
    if path.is_file():
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"--data.chat_template {name} is not UTF-8: save it as UTF-8") from None
    require(
        path.is_dir() or not name.endswith((".jinja", ".j2", ".txt")), f"--data.chat_template {name} does not exist"
    )
    if own := ChatTemplate(load_tokenizer(name)).own:
        return own
    raise UserError(f"{name} has no chat template to borrow: give --data.chat_template a Jinja file, or `default`")
