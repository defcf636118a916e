"""The record of the text that a model's weights were trained on, and the share of other text that is in it.

A *fingerprint* is a hash that is equal for two copies of a text, wherever each starts and whatever its spacing is. It
is of a whole text, of a short line, or of a passage of 64 bytes. A passage starts wherever the hash of the next 8 bytes
is small, which is at about one offset in 16. Whitespace is removed first.

A *sketch* is a bottom-k sample: the k smallest fingerprints, sorted. It holds every fingerprint up to its last entry.
"""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lm_lightning.tokenization.chat import Message

Hashes = NDArray[np.uint64]

WIDTH, SPACING = 64, 16
SHORT = 2 * WIDTH  # a shorter text has too few passages to be found by them
SHORTEST_LINE = 32  # unrelated texts share shorter lines
SKETCH_SIZE = 2**15
END = np.array([2**64 - 1], np.uint64)  # the last entry of a sketch that leaves nothing out
MIX = np.uint64(0x9E3779B97F4A7C15)
KEY_BYTES = 7

NOTABLE_SHARE = 0.05
"""Unrelated texts share a little, such as quotations. A score of text that shares more is marked."""
MOST_SKETCHES, MOST_UNREAD = 6, 256
STOCK_COUNT = 3
FEWEST_COMPARED = 20  # to conclude from a sample that a text was not trained on

Exchange = tuple[str, str]
"""The message before an answer, and the answer."""


def squeeze(text: str) -> bytes:
    return text.encode(errors="replace").translate(None, b" \t\r\n")


def of_wholes(texts: Iterable[bytes]) -> Hashes:
    return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts), "<u8")


def of_passages(texts: Sequence[bytes], *, skip_shared: bool = False) -> Hashes:
    """`skip_shared` leaves out the passages that several of the texts have, such as a licence or an instruction."""
    data, ends = b"".join(texts) + bytes(8), np.cumsum([len(text) for text in texts], dtype=np.int64)
    words = np.ndarray(len(data) - 8, "<u8", data, strides=1)  # the 8 bytes from each offset
    starts = np.flatnonzero(words * MIX < np.uint64(2**64 // SPACING))
    owners = np.searchsorted(ends, starts, side="right")
    is_within_text = starts + WIDTH <= ends[owners]
    starts, owners = starts[is_within_text], owners[is_within_text]
    hashes = np.zeros(len(starts), np.uint64)
    for offset in range(0, WIDTH, 8):
        hashes = (hashes ^ (hashes >> np.uint64(32)) ^ words[starts + offset]) * MIX
    if not skip_shared:
        return hashes
    _, once_for_each_text = np.unique(hashes ^ owners.astype(np.uint64), return_index=True)
    hashes, counts = np.unique(hashes[once_for_each_text], return_counts=True)
    return hashes[counts == 1]


def short_lines(texts: Iterable[str]) -> Counter[bytes]:
    """The lines that could be rows in another layout of the same data, and how many of the texts have each."""
    lines = (line for text in texts for line in set(map(squeeze, text.split("\n"))))
    return Counter(line for line in lines if SHORTEST_LINE <= len(line) < SHORT)


def of_documents(texts: Sequence[str]) -> Hashes:
    """The fingerprints of all three kinds."""
    squeezed = [squeeze(text) for text in texts]
    return np.concatenate([of_passages(squeezed), of_wholes([*squeezed, *short_lines(texts)])])


def prompt_keys(messages: Sequence[Message]) -> list[int]:
    """For each message, a hash of those up to it that are not the assistant's. It ignores letter case and spacing."""
    running, separator, keys = hashlib.sha256(b"["), b"", []
    for message in messages:
        if message["role"] != "assistant":  # hash a growing JSON list; each key adds "]" to a copy of the hash
            running.update(separator + json.dumps(message["content"].casefold().split()).encode())
            separator = b", "
        closed = running.copy()
        closed.update(b"]")
        keys.append(int.from_bytes(closed.digest()[:KEY_BYTES], "big"))
    return keys


def sketch(hashes: Hashes, earlier: Hashes = END) -> Hashes:
    """The sketch of some fingerprints, together with those of an earlier sketch."""
    return np.union1d(hashes[hashes <= earlier[-1]], earlier)[:SKETCH_SIZE]


def share_in(hashes: Hashes, sketches: Sequence[Hashes]) -> float:
    """Estimate the share of some fingerprints that the sketches' texts have. Each sketch's range is a fair sample."""
    is_found, shares = np.isin(hashes, np.concatenate([END, *sketches])), [0.0]
    for limit in {each[-1] for each in sketches}:
        sample = is_found[hashes <= limit]
        fewest = 1 if limit == END[0] else 5  # one match in a tiny sample says little about the rest
        shares.append(float(sample.sum() / max(len(sample), fewest)))
    return max(shares)


@dataclass(frozen=True, eq=False)
class TrainedText:
    """What is known of the text that some weights were trained on, in a few megabytes at most.

    Each source has its own sketch, so that a small file is still found after training on a large one.
    """

    texts: Sequence[Hashes] = ()  # sketches of running text
    chats: Sequence[Hashes] = ()  # sketches of conversations
    complete: bool = True  # whether the sketches stand for all of the text
    unread: Sequence[dict[str, Any]] = ()  # the sources that they do not stand for, each with what its run held out
    questions: Sequence[Hashes] = ()  # sketches of `prompt_keys`, for conversations that have no fingerprints

    @classmethod
    def of_exchanges(cls, trained: Iterable[Exchange], held_out: Iterable[Exchange]) -> Self:
        """A stock exchange, such as thanks and a farewell, is on both sides of any split. It is not recorded."""
        counts = Counter(trained)
        held_out = set(held_out)
        stock = {each for each in held_out if counts[each] >= STOCK_COUNT}
        if 2 * len(stock) > len(held_out):  # if most look like stock, the file repeats its content: record them all
            stock = set()
        exchanges = [each for each in counts if each not in stock]
        passages = END
        for start in range(0, len(exchanges), 256):
            batch = exchanges[start : start + 256]
            texts = [text for before, answer in batch for text in (before, f"{before}\n{answer}")]
            passages = sketch(of_documents(texts), passages)
        # Whole exchanges get a sketch of their own, since the passages of long ones would crowd them out.
        return cls(chats=[passages, sketch(_whole_exchanges(exchanges))])

    def __add__(self, later: "TrainedText") -> "TrainedText":
        unread = [each for each in self.unread if each not in later.unread] + list(later.unread)
        texts, chats = _bounded([*self.texts, *later.texts]), _bounded([*self.chats, *later.chats])
        questions = _bounded([*self.questions, *later.questions])
        return TrainedText(texts, chats, self.complete and later.complete, unread[-MOST_UNREAD:], questions)

    def share_of_documents(self, documents: Iterable[str]) -> float | None:
        """The share of running text that was trained on. A passage or line that several documents have is left out."""
        by_text = {squeeze(text): text for text in documents}
        short = of_wholes(text for text in by_text if len(text) < SHORT)
        passages = of_passages([text for text in by_text if len(text) >= SHORT], skip_shared=True)
        lines = [line for line, count in short_lines(by_text.values()).items() if count == 1]
        size = SPACING * len(passages) + WIDTH * len(short)
        share_of_lines = min(1.0, sum(map(len, lines)) / max(size, 1))
        found_lines = share_in(of_wholes(lines), [*self.texts, *self.chats])
        return self._share(np.concatenate([passages, short]), at_least=share_of_lines * found_lines)

    def share_of_exchanges(self, exchanges: Iterable[Exchange], keys: Sequence[int]) -> float | None:
        """The share of exchanges that were trained on. Each counts by the length of its answer.

        Conversations may share an answer, or a passage that their questions are about, so only a whole exchange counts.
        Running text has no exchanges. There, a question counts, and so do the passages of an answer.
        `keys` identifies each conversation by its whole prompt, for a record that has `questions` and no fingerprints.
        """
        distinct = list(set(exchanges))
        questions = Counter(squeeze(before) for before, _ in distinct)
        asked_once = of_wholes(question for question, count in questions.items() if count == 1)
        answers = [squeeze(before)[1 - WIDTH :] + squeeze(answer) for before, answer in distinct]
        in_text = max(share_in(asked_once, self.texts), share_in(of_passages(answers, skip_shared=True), self.texts))
        weights = [1 + len(answer) // WIDTH for _, answer in distinct]
        as_questions = share_in(np.array(keys, np.uint64), self.questions)
        return self._share(np.repeat(_whole_exchanges(distinct), weights), at_least=max(in_text, as_questions))

    def _share(self, hashes: Hashes, at_least: float) -> float | None:
        """None if little was found, and the record cannot show that there is no more."""
        sketches = [*self.texts, *self.chats]
        share = max(share_in(hashes, sketches), at_least)
        compared = min(((hashes <= each[-1]).sum() for each in sketches), default=0)
        is_known = self.complete and compared >= min(max(len(hashes), 1), FEWEST_COMPARED)
        return share if is_known or share > NOTABLE_SHARE else None

    def dump(self) -> dict[str, Any]:
        sketches = {"texts": self.texts, "chats": self.chats, "questions": self.questions}
        encoded = {name: [_encode(each) for each in kind] for name, kind in sketches.items()}
        return encoded | {"complete": self.complete, "unread": list(self.unread)}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        texts, chats, questions = ([_decode(each) for each in saved[name]] for name in ("texts", "chats", "questions"))
        return cls(texts, chats, saved["complete"], saved["unread"], questions)


UNKNOWN = TrainedText(complete=False)


def _encode(hashes: Hashes) -> str:
    return base64.b64encode(hashes.astype("<u8").tobytes()).decode()


def _decode(text: str) -> Hashes:
    return np.frombuffer(base64.b64decode(text), "<u8")


def _whole_exchanges(exchanges: Iterable[Exchange]) -> Hashes:
    return of_wholes(squeeze(before + answer) for before, answer in exchanges)


def _bounded(sketches: list[Hashes]) -> list[Hashes]:
    """Drop the repeats. While there are too many, merge the two of the most similar range, which loses least."""
    distinct = {each.tobytes(): each for each in sketches}.values()
    sketches = sorted(distinct, key=lambda each: (-int(each[-1]), len(each)))
    while len(sketches) > MOST_SKETCHES:
        ranges = np.array([each[-1] for each in sketches], float)
        at = int(np.argmin(ranges[:-1] / ranges[1:]))
        wider, narrower = sketches[at : at + 2]
        merged = sketch(wider, narrower) if narrower[-1] <= wider[-1] else sketch(narrower, wider)
        sketches[at : at + 2] = [merged]
    return sketches
