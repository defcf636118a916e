"""A corpus of conversations, in which only the assistant is scored."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_lightning.batch import IGNORE, PADDING
from lm_lightning.data import conversations, summary
from lm_lightning.data.base import Corpus
from lm_lightning.data.conversations import Tokenised
from lm_lightning.data.rank import Arrays
from lm_lightning.data.sampling.loader import TrainLoader
from lm_lightning.data.sampling.packing import pack
from lm_lightning.data.sampling.windows import NumberedWindows
from lm_lightning.data.scoring.held_out import Split
from lm_lightning.data.sources.collection import Collection
from lm_lightning.data.sources.source import Source
from lm_lightning.errors import UserError, printable, require, require_positive
from lm_lightning.tokenization import Tokenizer, load_tokenizer
from lm_lightning.tokenization.chat import ChatTemplate, Conversation, Message
from lm_lightning.tokenization.chat.examples import check_template

log = logging.getLogger(__name__)

SHOWN_REASONS, SHOWN_FILES, SHOWN_RECORDS = 8, 3, 5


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
    """

    FREE_ON_RESUME = Corpus.FREE_ON_RESUME | {"prompt_column", "response_column"}  # the tokens are compared instead
    has_prompts = True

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
    ) -> None:
        sizes: dict[str, Any] = {"max_documents": max_documents, "val_bytes": val_bytes}
        super().__init__(seq_len, batch_size, tokenizer=tokenizer, cache_dir=cache_dir, **sizes)
        if not path:
            raise UserError("There are no conversations to read: pass --data.path FILE")
        self.source = Source(path, 1, config, split, revision, encoding=encoding, validation_path=validation_path)
        self.columns = prompt_column, response_column
        require_positive(**{"--data.min_seq_len": min_seq_len})
        self.template_name, self.pack, self.min_seq_len = chat_template, pack, min_seq_len
        self._commit: str | None = None
        self._today = date.today()
        self._held_out_below: int | None = None

    def sources(self) -> list[Source]:
        return []  # the base class would read them as running text

    @property
    def source_names(self) -> list[str]:
        return [self.source.label]

    # From files to tokens

    @cached_property
    def files(self) -> Collection:
        return self.open(self.source, self._commit)

    @cached_property
    def template(self) -> ChatTemplate:
        """The template. It is also stored on the tokenizer, and so in every checkpoint."""
        tokenizer, name = super().tokenizer, self.template_name
        if name:
            tokenizer.chat_template = ChatTemplate(tokenizer).default if name == "default" else _read_template(name)
        template = ChatTemplate(tokenizer, self._today)
        check_template(template)
        tokenizer.chat_template = template.source
        return template

    @property
    def tokenizer(self) -> Tokenizer:
        return self.template.tokenizer

    @cached_property
    def prepared(self) -> conversations.Prepared:
        limits = conversations.Limits(self.seq_len, self.max_documents, self.val_bytes, self._held_out_below)
        return conversations.prepare(self.files, self.columns, self.template, limits)

    def adopt(self, tokenizer: Tokenizer, context: int | None) -> None:
        super().adopt(tokenizer, context)
        self._forget()

    def _forget(self) -> None:
        for name in ("files", "template", "prepared", "_training"):
            vars(self).pop(name, None)

    def conversations(self, split: str) -> Tokenised:
        """A split's conversations. Refuses a split that has none."""
        found, where = self.prepared.splits[split], self.files.where
        if len(found):
            return found
        if reasons := self._reasons(found):
            raise UserError(f"No {split} conversation of {where} is left. {reasons}.{self._length_advice(found)}")
        remedy = "use validate" if split == "test" else "it needs at least two different prompts"
        raise UserError(f"{where} has no {split} conversations: {remedy}")

    # From tokens to windows

    @cached_property
    def _training(self) -> "_Windows":
        return self._windows("train", self.seed)

    def _windows(self, split: str, seed: int) -> "_Windows":
        found, rng = self.conversations(split), np.random.default_rng([seed, 0])
        members = pack(found.lengths, self.seq_len, rng) if self.pack else [[index] for index in range(len(found))]
        return _Windows(found, members, self.seq_len, self.tokenizer.byte_lengths, self.pack)

    def training_windows(self) -> NumberedWindows:
        windows, seed = self._training, self.seed

        def window(number: int) -> Arrays:
            passes, index = divmod(number, len(windows))
            return windows[_order(seed, passes, len(windows))[index]]

        return NumberedWindows(window, len(windows), compared=0)  # `load_state_dict` compares all of them

    def scoring_windows(self, split: Split) -> "_Windows":
        return self._windows(split, 0)

    def held_out_prompts(self) -> list[tuple[Conversation, Message]]:
        """A few validation conversations up to their last scored answer, each with that answer."""
        found = [Conversation(**fields) for fields in self.conversations("validation").examples]
        turns = [each.scored_turns()[-1] for each in found]
        return [(each.before(turn), each.messages[turn]) for each, turn in zip(found, turns, strict=True)]

    def held_out_text(self, split: Split = "validation", *, whole: bool = True) -> Iterator[str]:
        """The text that is scored in each sequence."""
        found = self.conversations(split)
        return (self.tokenizer.decode(ids[is_scored]) for ids, is_scored in map(found.__getitem__, range(len(found))))

    def exchanges(self, split: str) -> Iterator[tuple[str, str]]:
        """For each scored answer of a split, the plain text of the message before it, and its own."""
        return ((before, answer) for before, answer in self.prepared.splits[split].exchanges)

    # Checks and reports

    def check(self, stage: str) -> None:
        if stage == "fit":
            self.conversations("train")
        self._shorten_window()
        self.conversations("test" if stage == "test" else "validation")

    def _shorten_window(self) -> None:
        """Fit the window to the longest conversation. The same tokens then give more steps, which trains better."""
        if self.min_seq_len:
            longest = max(int(split.lengths.max(initial=0)) for split in self.prepared.splits.values())
            self.seq_len = min(self.seq_len, max(self.min_seq_len, longest))
            self._seq_len_given = True

    def summary(self) -> str:
        train, windows = self.conversations("train"), len(self._training)
        padding = 1 - len(train.ids) / (windows * self.seq_len)
        origins = {self.template.default: "the default", self.template.own: "the model's own"}
        origin = origins.get(self.template.source, self.template_name or "the checkpoint's")
        layout = summary.counted(windows, "window")
        if self.pack:
            layout += ", packed"
        lines = [
            f"{self.name}, {_size(train)}",
            f"{layout}, {padding:.1%} padding; chat template: {origin}",
            self.prepared.columns.describe(),
        ]
        for name, split in self.prepared.splits.items():
            if name != "train" and len(split):
                lines.append(f"held out for {name}: {_size(split)}")
            if split.left_out:
                lines.append(f"left out of {name}: {self._reasons(split)}")
        return printable("\n".join(lines))

    def warnings(self) -> Iterator[str]:
        if self.template.answer_stop not in self.template.written_ids:
            yield (
                "The chat template ends an answer with no token of this tokenizer, so the end of text takes its place. "
                "--model.new_tokens adds a template's own tokens."
            )
        for note, files in self.prepared.notes.items():
            count = summary.counted(sum(map(len, files.values())), "conversation")
            yield f"{note}: {count} ({self._places(files)})."
        for name, split in self.prepared.splits.items():
            left_out = sum(split.left_out.values())
            if left_out > summary.LOPSIDED * (left_out + split.conversations):
                share = f"{left_out / (left_out + split.conversations):.0%} of the {name} conversations"
                yield f"{share} are left out. {self._reasons(split)}.{self._length_advice(split)}"
        if passed := self.files.passed_over:
            yield f"{len(passed):,} files are passed over, such as {passed[0][0]} ({passed[0][1]})."

    def _reasons(self, split: Tokenised) -> str:
        counts = sorted(split.left_out.items(), key=lambda each: -each[1])
        shown = [
            f"{count:,}: {reason} ({self._places(split.left_out_records[reason])})"
            for reason, count in counts[:SHOWN_REASONS]
        ]
        if others := sum(count for _, count in counts[SHOWN_REASONS:]):
            shown.append(f"{others:,} for other reasons")
        return "; ".join(shown)

    def _places(self, files: dict[str, list[int]]) -> str:
        """The first numbers of some records, with their files' names if there are several."""
        places = []
        for file, numbers in files.items():
            noun = "record" if len(numbers) == 1 else "records"
            place = f"{noun} {_first(list(map(str, sorted(numbers))), SHOWN_RECORDS)}"
            places.append(f"{file}, {place}" if self.prepared.has_several_files else place)
        return _first(places, SHOWN_FILES)

    def _length_advice(self, split: Tokenised) -> str:
        return f" --data.seq_len {split.longest} would fit the longest." if split.longest > self.seq_len else ""

    def is_partial(self, split: Split) -> bool:
        share = summary.scored_share(self.trainer, split, lambda: len(self._scoring_loader(split)))
        return share < 1 or self.conversations(split).is_partial

    def report(self, split: Split) -> dict[str, Any]:
        found = self.conversations(split)
        return {
            "corpus": self.name,
            "split": split,
            "protocol": "assistant",
            "window": self.seq_len,
            "stride": self.seq_len,
            "spelled_bytes": sum(map(self.tokenizer.spelled_bytes, self.held_out_text(split))),
            "partial": self.is_partial(split),
            "xz_bpb": None,
            "conversations": found.conversations,
            "left_out": sum(found.left_out.values()),
        }

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        super().setup(stage)
        reasons = self._reasons(self.conversations("test" if stage == "test" else "validation"))
        if reasons and stage != "fit" and self._rank().index == 0:
            log.warning(printable(f"Left out of the score: {reasons}."))

    def train_dataloader(self) -> TrainLoader:
        if self.trainer and self.trainer.is_global_zero:
            for warning in self.warnings():
                log.warning(printable(warning))
        return TrainLoader(self, self._rank())

    def teardown(self, stage: str) -> None:
        if stage == "fit" and self._rank().index == 0 and (share := self.position[0].windows / len(self._training)) < 1:
            log.info(f"The run read {share:.0%} of the training conversations. --trainer.max_epochs 1 reads them all.")

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        own = {
            "digest": self.prepared.digest,
            "pack": self.pack,
            "commit": self.files.version if self.files.streamed else None,
            "today": self._today.isoformat(),
            "held_out_below": self._held_out_below,
        }
        return super().state_dict() | {"chat": own}

    def pin(self, state_dict: dict[str, Any]) -> None:
        super().pin(state_dict)
        own = state_dict["chat"]
        # A state that lists its lowest training keys held out the rows below them. Any other row was trained on.
        below = min(own["trained"]) if "trained" in own else own.get("held_out_below")
        pins = own["commit"], date.fromisoformat(own["today"]), below
        if pins != (self._commit, self._today, self._held_out_below):
            self._commit, self._today, self._held_out_below = pins
            self._forget()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer and self.trainer.state.fn in ("validate", "test", "predict"):
            return
        super().load_state_dict(state_dict)
        require(
            (state_dict["chat"]["digest"], state_dict["chat"]["pack"]) == (self.prepared.digest, self.pack),
            f"The conversations of {self.files.where}, their template or their packing have changed: restore them "
            "to resume, or start from these weights with --model.init_from CKPT and another --run_dir",
        )


@dataclass
class _Windows:
    """Windows that hold the given conversations, whole, and then padding."""

    conversations: Tokenised
    members: list[list[int]]
    seq_len: int
    byte_lengths: NDArray[np.int64]
    is_packed: bool

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Arrays]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Arrays:
        members, start = self.members[index], 0
        inputs, targets, documents = (np.full(self.seq_len, value, np.int64) for value in (0, IGNORE, PADDING))
        for number, member in enumerate(members):
            ids, is_scored = self.conversations[member]
            end = start + len(ids)
            inputs[start:end], documents[start:end] = ids, number
            targets[start : end - 1] = np.where(is_scored[1:], inputs[start + 1 : end], IGNORE)
            start = end
        sizes = self.byte_lengths.take(targets, mode="clip") * (targets != IGNORE)
        window = {"inputs": inputs, "targets": targets, "bytes": sizes, "is_text": sizes > 0}
        return window | {"documents": documents} if self.is_packed else window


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


def _size(split: Tokenised) -> str:
    count = summary.counted(split.conversations, "conversation")
    if len(split) > split.conversations:
        count += f" in {len(split):,} sequences"
    return f"{count}, {len(split.ids):,} tokens, {split.is_scored.sum():,} of them scored"


def _first(items: list[str], count: int) -> str:
    return ", ".join(items if len(items) <= count else [*items[:count], "..."])
