"""Read preference pairs from the rows of a file. Each answer is read with its prompt, as a conversation would be."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lm_lightning.data.readers.base import ReadOptions, template_columns
from lm_lightning.data.readers.conversations import DIALOGUES, PROMPTS, SAMPLE_ROWS, ColumnUse, ReadRow, require_clear
from lm_lightning.data.readers.files import open_file
from lm_lightning.data.readers.messages import CONTENTS, ROLES, Fields, expect, parsed
from lm_lightning.errors import first_few, printable, require
from lm_lightning.tokenization.chat.messages import Conversation, Message, Pair, Unfit

SPELLINGS = ("{}", "{}_response", "response_{}", "{}_answer", "answer_{}", "{}_completion", "completion_{}")
CHOSEN, REJECTED = ([spelling.format(word) for spelling in SPELLINGS] for word in ("chosen", "rejected"))

_HAS_CONTENT = rf"""(?=.*["']({"|".join(CONTENTS)}|tool_calls)["']:)"""
_MESSAGES = re.compile(rf"""\[?\s*\{{{_HAS_CONTENT}.*["'](role|from)["']: ?["']({"|".join(ROLES)})["']""", re.DOTALL)
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")

PairColumns = tuple[str | None, str | None, str | None]
"""The columns of the prompt, the chosen answer and the rejected answer. With None, one is found by its name."""


def read_pairs(
    path: Path, name: str, columns: PairColumns, encoding: str | None, *, use: ColumnUse
) -> Iterator[Pair | Unfit]:
    """Yield one item for each record: its pair, or the reason why it has none. `name` is the file's name in errors."""
    named = [each for column in columns if column for each in template_columns(column) or [column]]
    with open_file(str(path), ReadOptions(encoding)) as file:
        rows = (_read_both(record, columns) for record in file.rows(named or [*DIALOGUES, *PROMPTS, *CHOSEN]))
        sample = list(islice(rows, SAMPLE_ROWS))
        _require_pairs(sample, name)
        for chosen, rejected in chain(sample, rows):
            use.read |= chosen.fields.read | rejected.fields.read
            use.ignored |= chosen.unread.keys() & rejected.unread.keys()
            try:
                yield _pair(chosen.result, rejected.result)
            except Unfit as reason:
                yield reason.with_traceback(None)


def _read_both(record: Mapping[str, Any], columns: PairColumns) -> tuple[ReadRow, ReadRow]:
    prompt, chosen, rejected = columns
    fields = Fields(record)
    chosen = chosen or fields.find(*CHOSEN) or "chosen"
    rejected = rejected or fields.find(*REJECTED) or "rejected"
    return _Side(record, (prompt, chosen), needs_response=True), _Side(record, (prompt, rejected), needs_response=True)


class _Side(ReadRow):
    """A prompt with one of its answers. A text may stand for messages: as JSON, or as a transcript of HH-RLHF."""

    def _text_or_turns(self, value: Any, column: str, role: str) -> list[Message]:
        if isinstance(value, str) and _MESSAGES.match(value):
            value = parsed(value, column)
        elif isinstance(value, str) and value.startswith("\n\nHuman:"):
            if role == "user":  # a prompt ends by announcing the answer
                value = value.rstrip().removesuffix("\n\nAssistant:")
            parts = _SPEAKER.split(value)[1:]
            value = [{"role": speaker, "content": text} for speaker, text in zip(parts[::2], parts[1::2], strict=True)]
        return super()._text_or_turns(value, column, role)


def _require_pairs(sample: list[tuple[ReadRow, ReadRow]], name: str) -> None:
    require(sample, f"{name} has no rows: fill it, or leave it out")
    names = first_few(dict.fromkeys(column for chosen, _ in sample for column in chosen.fields.values), 20)
    problem = (
        f"{name} has no preference pairs: a row needs a prompt, a chosen answer and a rejected one. "
        f"Its columns are {names}.\nChoose with --data.prompt_column, --data.chosen_column and --data.rejected_column. "
        "For rows with one answer, use configs/finetune.yaml"
    )
    require(any(chosen.has_columns and rejected.has_columns for chosen, rejected in sample), printable(problem))
    require_clear([chosen for chosen, _ in sample], name, "--data.prompt_column", "--data.chosen_column")


def _pair(chosen: Conversation | Unfit, rejected: Conversation | Unfit) -> Pair:
    """The prompt is the messages that the two conversations share. Only the answers after it are scored."""
    if isinstance(chosen, Unfit):
        raise chosen
    if isinstance(rejected, Unfit):
        raise rejected
    expect(chosen.messages != rejected.messages, "the two answers are the same")
    shared = 0
    while chosen.messages[shared : shared + 1] == rejected.messages[shared : shared + 1]:
        shared += 1
    prompt = list(map(_as_context, chosen.messages[:shared]))
    better, worse = (each.with_messages(prompt + each.messages[shared:]) for each in (chosen, rejected))
    for side in better, worse:
        expect(side.scored_turns(), "an answer is missing or empty")
        expect(shared and side.messages[shared]["role"] == "assistant", "the two answers have different prompts")
    expect(prompt[-1]["role"] != "assistant", "the prompt already ends in an answer")
    return Pair(better.messages, better.tools, rejected=worse)


def _as_context(message: Message) -> Message:
    return message | {"weight": 0} if message["role"] == "assistant" else message
