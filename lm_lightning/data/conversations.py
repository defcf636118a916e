"""The conversations of a `Chat` corpus: read, split, tokenised, and kept in the cache as one file."""

import hashlib
import io
import json
import shutil
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import islice, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from lm_lightning.data.readers.conversations import Columns, read_conversations
from lm_lightning.data.sources.collection import Collection
from lm_lightning.data.store.cache import digest
from lm_lightning.errors import UserError
from lm_lightning.tokenization.chat import ChatTemplate, Conversation, Unfit, message_text

VERSION = 2
"""Part of the cache key. Increase it when the same files and settings would give another result."""
SPLITS = ("train", "validation", "test")
HELD_OUT_SHARE, HELD_OUT_BYTES = 0.05, 2_000_000
EXAMPLES = 3


@dataclass(frozen=True)
class Limits:
    seq_len: int
    max_documents: int | None
    val_bytes: int | None


@dataclass
class Tokenised:
    """One split's conversations, end to end."""

    ids: NDArray[np.uint32]
    is_scored: NDArray[np.bool_]
    lengths: NDArray[np.int64]
    keys: NDArray[np.int64]  # see `prompt_key`
    left_out: dict[str, int]  # by reason
    longest: int  # the tokens in the longest conversation, even if it is left out
    is_partial: bool  # `val_bytes` cut the split short
    examples: list[dict[str, Any]]  # the fields of the first few conversations
    exchanges: list[list[str]]  # for each scored answer, the text of the message before it and its own

    def __post_init__(self) -> None:
        self.starts = self.lengths.cumsum() - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
        span = slice(self.starts[index], self.starts[index] + self.lengths[index])
        return self.ids[span], self.is_scored[span]


@dataclass
class Prepared:
    splits: dict[str, Tokenised]
    rewritten: dict[str, int]  # the conversations in which each kind of part was written as text


def prepare(files: Collection, columns: Columns, template: ChatTemplate, limits: Limits) -> Prepared:
    """Read the result from the cache. If it is missing or damaged, one of the processes that want it builds it."""
    today = template.today if "strftime_now" in template.source else None
    tokens = [template.tokenizer.fingerprint, template.source, template.specials, today]
    key = digest(VERSION, files.key, columns, tokens, asdict(limits))
    with files.cache.locked("chats", key):
        with suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            return _load(files.cache.path("chats", key))
        prepared = _build(files, columns, template, limits)
        with files.cache.writing("chats", key) as write:
            write(_dump(prepared))
    return prepared


def prompt_key(conversation: Conversation) -> int:
    """Equal for conversations that differ only in their answers, letter case or spacing."""
    texts = [each["content"].casefold().split() for each in conversation.messages if each["role"] != "assistant"]
    return int.from_bytes(hashlib.sha256(json.dumps(texts).encode()).digest()[:7], "big")


def _build(files: Collection, columns: Columns, template: ChatTemplate, limits: Limits) -> Prepared:
    read: dict[str, list[Conversation]] = {}
    left_out: dict[str, Counter[str]] = {}
    for split in SPLITS:
        rows = (row for file in files.files[split] for row in _read(files, file, columns))
        taken = list(islice(rows, limits.max_documents if split == "train" else None))
        read[split] = [row for row in taken if isinstance(row, Conversation)]
        left_out[split] = Counter(str(row) for row in taken if isinstance(row, Unfit))

    keys = {id(each): prompt_key(each) for split in SPLITS for each in read[split]}
    if is_carved := not files.files["validation"]:
        read["validation"] = _carve(read["train"], keys, limits.val_bytes or HELD_OUT_BYTES)
    held_out = {keys[id(each)] for each in read["validation"] + read["test"]}
    training = [each for each in read["train"] if keys[id(each)] not in held_out]
    copies = len(read["train"]) - len(training) - is_carved * len(read["validation"])
    left_out["train"] += Counter({"the same prompt is held out": copies})
    read["train"] = training

    template.rewritten.clear()
    splits = {}
    for split, conversations in read.items():
        is_capped = split == "test" or (split == "validation" and not is_carved)
        kept = _within(conversations, limits.val_bytes) if is_capped and limits.val_bytes else conversations
        splits[split] = _tokenise(kept, keys, template, limits.seq_len, left_out[split])
        splits[split].is_partial = len(kept) < len(conversations)
    return Prepared(splits, dict(template.rewritten))


def _read(files: Collection, file: str, columns: Columns) -> Iterator[Conversation | Unfit]:
    if not files.streamed:
        yield from read_conversations(Path(file), file, columns, files.options.encoding)
        return
    with TemporaryDirectory() as folder:
        copy, name = Path(folder, Path(file).name), f"{files.where}/{file}"
        with files.open(file) as remote, copy.open("wb") as local:
            shutil.copyfileobj(remote, local)
        try:
            yield from read_conversations(copy, name, columns, files.options.encoding)
        except UserError as error:
            raise UserError(str(error).replace(str(copy), name)) from error


def _carve(conversations: list[Conversation], keys: dict[int, int], most_bytes: int) -> list[Conversation]:
    """Hold out the conversations with the lowest keys. The choice depends on neither their order nor the model."""
    ordered = sorted(conversations, key=lambda each: keys[id(each)])
    first = _within(ordered[: max(1, round(HELD_OUT_SHARE * len(ordered)))], most_bytes)
    chosen = {keys[id(each)] for each in first}
    return [each for each in ordered if keys[id(each)] in chosen]


def _within(conversations: list[Conversation], most_bytes: int) -> list[Conversation]:
    """The first conversations whose text fits, and at least one."""
    sizes = [sum(len(turn["content"].encode(errors="replace")) for turn in each.messages) for each in conversations]
    return conversations[: max(1, int(np.searchsorted(np.cumsum(sizes), most_bytes, "right")))]


def _tokenise(
    conversations: list[Conversation],
    keys: dict[int, int],
    template: ChatTemplate,
    seq_len: int,
    left_out: Counter[str],
) -> Tokenised:
    kept, runs, masks, longest = [], [np.zeros(0, np.uint32)], [np.zeros(0, bool)], 0
    for conversation in tqdm(conversations, "Tokenising", leave=False, unit="conversation", delay=3, disable=None):
        try:
            ids, spans = template.encode(_without_blank_answers(conversation))
        except Unfit as reason:
            left_out[str(reason)] += 1
            continue
        longest = max(longest, len(ids))
        if not spans or len(ids) > seq_len:
            left_out[f"longer than {seq_len:,} tokens" if spans else "no answer to score"] += 1
            continue
        kept.append(conversation)
        runs.append(np.array(ids, np.uint32))
        masks.append(np.zeros(len(ids), bool))
        for span in spans:
            masks[-1][span.start : span.stop] = True
    return Tokenised(
        np.concatenate(runs),
        np.concatenate(masks),
        np.array([len(run) for run in runs[1:]], np.int64),
        np.array([keys[id(each)] for each in kept], np.int64),
        dict(left_out),
        longest,
        False,
        [asdict(each) for each in kept[:EXAMPLES]],
        [
            [message_text(before), message_text(answer)]
            for each in kept
            for before, answer in pairwise(_without_blank_answers(each).messages)
            if answer["role"] == "assistant" and answer.get("weight") != 0
        ],
    )


def _without_blank_answers(conversation: Conversation) -> Conversation:
    """An empty answer is a missing one. Scoring it would teach the model to say nothing."""
    messages = [
        each if each["content"].strip() or each.get("tool_calls") else each | {"weight": 0}
        for each in conversation.messages
    ]
    return Conversation(messages, conversation.tools)


def _dump(prepared: Prepared) -> bytes:
    arrays: dict[str, Any] = {}
    facts: dict[str, Any] = {"rewritten": prepared.rewritten}
    for name, split in prepared.splits.items():
        arrays |= {f"{name}.{field}": getattr(split, field) for field in ("ids", "is_scored", "lengths", "keys")}
        facts[name] = {
            field: getattr(split, field) for field in ("left_out", "longest", "is_partial", "examples", "exchanges")
        }
    buffer = io.BytesIO()
    np.savez(buffer, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), **arrays)
    return buffer.getvalue()


def _load(path: Path) -> Prepared:
    with np.load(path) as file:
        facts = json.loads(file["facts"].tobytes())
        splits = {}
        for name in SPLITS:
            arrays = {key.removeprefix(f"{name}."): file[key] for key in file if key.startswith(f"{name}.")}
            splits[name] = Tokenised(**arrays, **facts[name])
    return Prepared(splits, facts["rewritten"])
