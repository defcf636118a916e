"""The conversations of a `Chat` corpus: read, split, tokenised, and kept in the cache as one file."""

import hashlib
import io
import json
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from lm_lightning.data.cache import digest
from lm_lightning.data.chat import dialogues
from lm_lightning.data.chat.dialogues import Row
from lm_lightning.data.readers.conversations import ColumnUse
from lm_lightning.data.sources.collection import Collection
from lm_lightning.errors import UserError
from lm_lightning.tokenization.chat import ChatTemplate, Conversation, Unfit, message_text
from lm_lightning.tokenization.chat.examples import TooLong, encode

VERSION = 6
"""Part of the cache key. Increase it when the same files and settings would give another result."""
SPLITS = ("train", "validation", "test")
ARRAYS = ("ids", "is_scored", "lengths")
HELD_OUT_BYTES = 2_000_000
EXAMPLES = 3

Records = dict[str, dict[str, list[int]]]
"""For each reason or note, the numbers of its records in each file. A file's first record is 1."""


@dataclass(frozen=True)
class Reading:
    """How a file's rows are read."""

    function: Callable[..., Iterator[Conversation | Unfit]]  # `read_conversations` or `read_pairs`
    columns: tuple[str | None, ...]


@dataclass(frozen=True)
class Limits:
    seq_len: int
    max_documents: int | None
    val_bytes: int | None
    held_out_below: int | None  # a key: if given, exactly the rows below it are held out


@dataclass
class Tokenised:
    """One split's sequences, end to end.

    A conversation is one sequence, unless its template rewrites earlier turns. A preference pair is always two.
    """

    ids: NDArray[np.uint32]
    is_scored: NDArray[np.bool_]
    lengths: NDArray[np.int64]
    conversations: int
    left_out_records: Records
    longest: int  # the tokens in the longest sequence, even if it is left out
    is_partial: bool  # `val_bytes` cut the split short
    examples: list[dict[str, Any]]  # the fields of the first few conversations
    exchanges: list[list[str]]  # for each scored answer, the text of the message before it and its own
    keys: list[int]  # the `Row.key` of each conversation

    def __post_init__(self) -> None:
        self.starts = self.lengths.cumsum() - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
        span = slice(self.starts[index], self.starts[index] + self.lengths[index])
        return self.ids[span], self.is_scored[span]

    @property
    def left_out(self) -> dict[str, int]:
        """The number of records that are left out, by reason."""
        return {reason: sum(map(len, files.values())) for reason, files in self.left_out_records.items()}


@dataclass
class Prepared:
    splits: dict[str, Tokenised]
    notes: Records  # the conversations that are used, but not quite as the file has them
    columns: ColumnUse
    has_several_files: bool
    digest: str  # of the training and validation sequences


def prepare(files: Collection, reading: Reading, template: ChatTemplate, limits: Limits) -> Prepared:
    """Read the result from the cache. If it is missing or damaged, one of the processes that want it builds it."""
    tokens = [template.tokenizer.fingerprint, template.dated_source, template.specials, template.reserved]
    key = digest(VERSION, files.key, reading.columns, tokens, asdict(limits))
    with files.cache.locked("chats", key):
        with suppress(OSError, ValueError, EOFError, KeyError, TypeError, zipfile.BadZipFile):
            return _load(files.cache.path("chats", key))
        prepared = _build(files, reading, template, limits)
        with files.cache.writing("chats", key) as write:
            write(_dump(prepared))
    return prepared


def _build(files: Collection, reading: Reading, template: ChatTemplate, limits: Limits) -> Prepared:
    rows: dict[str, list[Row]] = {split: [] for split in SPLITS}
    left_out, notes, use = {split: _records() for split in SPLITS}, _records(), ColumnUse()
    for split in SPLITS:
        records = (each for file in files.files[split] for each in _read(files, file, reading, use))
        for file, number, record in islice(records, limits.max_documents if split == "train" else None):
            if isinstance(record, Unfit):
                left_out[split][str(record)][file].append(number)
            else:
                rows[split].append(Row(record, file, number))

    is_carved = not files.files["validation"]
    if is_carved and limits.held_out_below is not None:
        held_out = [row for row in rows["train"] if row.key < limits.held_out_below]
        rows["validation"] = sorted(held_out, key=lambda row: row.key)
    elif is_carved:
        rows["validation"] = _carve(rows["train"], template, limits)
    given = rows["test"] if is_carved else rows["validation"] + rows["test"]
    _keep_apart(rows, given, left_out["train"], notes)

    splits = {}
    for split, whole in rows.items():
        is_capped = split == "test" or (split == "validation" and not is_carved)
        kept = dialogues.within(whole, limits.val_bytes) if is_capped and limits.val_bytes else whole
        splits[split] = _tokenise(kept, template, limits.seq_len, left_out[split], notes)
        splits[split].is_partial = len(kept) < len(whole)
    has_several_files = sum(map(len, files.files.values())) > 1
    return Prepared(splits, notes, use, has_several_files, _digest(splits["train"], splits["validation"]))


def _carve(rows: list[Row], template: ChatTemplate, limits: Limits) -> list[Row]:
    """Choose the validation rows. If none of them can be used, choose again among the rows that can."""

    def is_usable(row: Row) -> bool:
        with suppress(UserError):
            return bool(encode(template, row.conversation, limits.seq_len))
        return False

    most_bytes = limits.val_bytes or HELD_OUT_BYTES
    chosen = dialogues.carve(rows, most_bytes)
    if any(map(is_usable, chosen)):
        return chosen
    return dialogues.carve(list(filter(is_usable, rows)), most_bytes) or chosen


def _digest(*parts: Tokenised) -> str:
    arrays = (getattr(part, name) for part in parts for name in ARRAYS)
    return hashlib.sha256(b"".join(hashlib.sha256(array.data).digest() for array in arrays)).hexdigest()[:32]


def _records() -> Records:
    return defaultdict(lambda: defaultdict(list))


def _read(
    files: Collection, file: str, reading: Reading, use: ColumnUse
) -> Iterator[tuple[str, int, Conversation | Unfit]]:
    """Each record of a file, with the file's name and the record's number."""
    with TemporaryDirectory() as folder:
        path, name = Path(file), file
        if files.streamed:
            path, name = Path(folder, path.name), f"{files.where}/{file}"
            with files.open(file) as remote, path.open("wb") as local:
                shutil.copyfileobj(remote, local)
        try:
            records = reading.function(path, name, reading.columns, files.options.encoding, use=use)
            for number, record in enumerate(records, 1):
                yield name, number, record
        except UserError as error:
            raise UserError(str(error).replace(str(path), name)) from error


def _keep_apart(rows: dict[str, list[Row]], given: list[Row], left_out: Records, notes: Records) -> None:
    """Change the splits so that no held-out answer is also trained on after the same turns.

    `given` are the rows that the user's own files hold out. Training rows give way to them.
    """
    carved = set(rows["validation"])
    training = [row for row in rows["train"] if row not in carved]
    copies = dialogues.overlapping(training, given) if given else set()
    rows["train"] = [row for row in training if row not in copies]
    for row in filter(copies.__contains__, training):
        left_out["the same prompt is held out"][row.file].append(row.number)

    # What is still shared is too common to keep on one side, such as the answer to a greeting.
    trained = {key for row in rows["train"] for key in row.asked()}
    for row in rows["validation"] + rows["test"]:
        if row.asked() & trained:
            row.conversation = dialogues.without_answers_to(row, trained)
            notes["A held-out answer is not scored, because its prompt is trained on"][row.file].append(row.number)


def _tokenise(rows: list[Row], template: ChatTemplate, seq_len: int, left_out: Records, notes: Records) -> Tokenised:
    kept, runs, masks, longest = [], [np.zeros(0, np.uint32)], [np.zeros(0, bool)], 0
    for row in tqdm(rows, "Tokenising", leave=False, unit="conversation", delay=3, disable=None):
        try:
            examples, found = encode(template, row.conversation, seq_len)
        except UserError as reason:
            left_out[str(reason)][row.file].append(row.number)
            if isinstance(reason, TooLong):
                longest = max(longest, reason.tokens)
            continue
        kept.append(row)
        for note in sorted(found):
            notes[note][row.file].append(row.number)
        for example in examples:
            runs.append(np.array(example.ids, np.uint32))
            masks.append(np.zeros(len(example.ids), bool))
            for span in example.spans:
                masks[-1][span.start : span.stop] = True
    lengths = [len(run) for run in runs[1:]]
    return Tokenised(
        ids=np.concatenate(runs),
        is_scored=np.concatenate(masks),
        lengths=np.array(lengths, np.int64),
        conversations=len(kept),
        left_out_records=left_out,
        longest=max([longest, *lengths]),
        is_partial=False,
        examples=[asdict(row.conversation) for row in kept[:EXAMPLES]],
        exchanges=[
            [message_text(each.messages[turn - 1]), message_text(each.messages[turn])]
            for each in (row.conversation for row in kept)
            for turn in each.scored_turns()
        ],
        keys=[row.key for row in kept],
    )


def _dump(prepared: Prepared) -> bytes:
    arrays: dict[str, Any] = {}
    facts: dict[str, Any] = {
        "notes": prepared.notes,
        "columns": [sorted(prepared.columns.read), sorted(prepared.columns.ignored)],
        "has_several_files": prepared.has_several_files,
        "digest": prepared.digest,
    }
    for name, split in prepared.splits.items():
        arrays |= {f"{name}.{array}": getattr(split, array) for array in ARRAYS}
        facts[name] = {field.name: getattr(split, field.name) for field in fields(split) if field.name not in ARRAYS}
    buffer = io.BytesIO()
    np.savez(buffer, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), **arrays)
    return buffer.getvalue()


def _load(path: Path) -> Prepared:
    with np.load(path) as file:
        facts = json.loads(file["facts"].tobytes())
        splits = {
            name: Tokenised(**{each: file[f"{name}.{each}"] for each in ARRAYS}, **facts[name]) for name in SPLITS
        }
    columns = ColumnUse(*map(set, facts["columns"]))
    return Prepared(splits, facts["notes"], columns, facts["has_several_files"], facts["digest"])
