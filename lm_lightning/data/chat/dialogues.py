"""Which conversations are held out. Rows that share a dialogue or a question stay on one side of the split."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from lm_lightning.data.fingerprints import KEY_BYTES, prompt_keys
from lm_lightning.tokenization.chat import Conversation, Message, message_text

HELD_OUT_SHARE = 0.05
SMALL_GROUP, LARGE_GROUP = 20, 200
"""Shared text groups at most as many dialogues as are held out. That limit is clipped to this range."""


@dataclass(eq=False)
class Row:
    """A conversation of a file."""

    conversation: Conversation
    file: str
    number: int

    @cached_property
    def keys(self) -> list[int]:
        return prompt_keys(self.conversation.messages)

    @property
    def key(self) -> int:
        """Equal for rows that differ only in their answers."""
        return self.keys[-1]

    def asked(self) -> set[int]:
        """The keys of the prompts whose answers are scored."""
        return {self.keys[turn] for turn in self.conversation.scored_turns()}


def carve(rows: list[Row], most_bytes: int) -> list[Row]:
    """Hold out the groups with the lowest keys. The choice depends on neither the rows' order nor the model."""
    dialogues, count = _dialogues(rows), max(1, round(HELD_OUT_SHARE * len(rows)))
    groups = _groups(dialogues)
    # A group far larger than the share to hold out comes last.
    order = sorted(groups, key=lambda key: (len(groups[key]) > max(count, SMALL_GROUP), key))
    first = set(within([row for key in order for row in groups[key]][:count], most_bytes))
    return [row for key in order if groups[key][0] in first for row in groups[key]]


def overlapping(training: list[Row], held_out: list[Row]) -> set[Row]:
    """The training rows that share a dialogue with a held-out row, or a prompt that is not a common opening."""
    dialogues, held = _dialogues(training + held_out), set(held_out)
    shared = {row for rows in dialogues.values() if not held.isdisjoint(rows) for row in rows}
    held_prompts = {key for row in held_out for key in row.asked()}
    askers = defaultdict(list)
    for rows in dialogues.values():
        for key in {key for row in rows for key in row.asked()} & held_prompts:
            askers[key].append(rows)
    for found in askers.values():
        if len(found) <= _largest_group(len(dialogues)):
            shared.update(row for rows in found for row in rows)
    return shared - held


def without_answers_to(row: Row, prompts: set[int]) -> Conversation:
    """The conversation, in which the answers to these prompts are only context."""
    pairs = zip(row.conversation.messages, row.keys, strict=True)
    messages = [each | {"weight": 0} if each["role"] == "assistant" and key in prompts else each for each, key in pairs]
    return Conversation(messages, row.conversation.tools)


def within(rows: list[Row], most_bytes: int) -> list[Row]:
    """The first rows whose text fits, and at least one."""
    sizes = [sum(len(each["content"].encode(errors="replace")) for each in row.conversation.messages) for row in rows]
    return rows[: max(1, int(np.searchsorted(np.cumsum(sizes), most_bytes, "right")))]


def _dialogues(rows: list[Row]) -> dict[int, list[Row]]:
    """Put each row with the longest row that continues it, under that row's key."""
    longest: dict[int, tuple[int, int]] = {}
    for row in rows:
        own = len(set(row.keys)), row.key
        for key in row.keys:
            longest[key] = max(longest.get(key, own), own)
    dialogues = defaultdict(list)
    for row in rows:
        dialogues[longest[row.key][1]].append(row)
    return dialogues


def _groups(dialogues: dict[int, list[Row]]) -> dict[int, list[Row]]:
    """Join the dialogues that share a question or an exchange, the rarest first, while their group stays small.

    So a greeting that opens every dialogue joins none. A group's key is the sum of its dialogues' keys.
    """
    sharing = defaultdict(list)
    for key, rows in dialogues.items():
        for text in {text for row in rows for text in _questions_and_exchanges(row.conversation.messages)}:
            sharing[text].append(key)
    group_of, largest = {key: frozenset([key]) for key in dialogues}, _largest_group(len(dialogues))
    for _, _, keys in sorted((len(keys), text, keys) for text, keys in sharing.items() if 1 < len(keys) <= largest):
        joined = frozenset().union(*{group_of[key] for key in keys})
        if len(joined) <= largest:
            group_of.update(dict.fromkeys(joined, joined))
    return {
        sum(group) % 256**KEY_BYTES: [row for key in sorted(group) for row in dialogues[key]]
        for group in set(group_of.values())
    }


def _questions_and_exchanges(messages: list[Message]) -> Iterable[bytes]:
    texts = [" ".join(message_text(each).casefold().split()).encode(errors="replace") for each in messages]
    for (before, question), (after, answer) in pairwise(zip(messages, texts, strict=True)):
        if before["role"] == "user":
            yield hashlib.sha256(question).digest()
        if after["role"] == "assistant":
            yield hashlib.sha256(question + b"\n" + answer).digest()


def _largest_group(dialogues: int) -> int:
    wanted = int(np.clip(HELD_OUT_SHARE * dialogues, SMALL_GROUP, LARGE_GROUP))
    return min(wanted, max(2, dialogues // 3))
