"""The record of the text that a model's weights were trained on, and the share of other text that is in it."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lm_lightning.data.scoring import fingerprints
from lm_lightning.data.scoring.fingerprints import Hashes, of_passages, of_wholes, share_in, squeeze

NOTABLE_SHARE = 0.05
"""Unrelated texts share a little, such as quotations. A score of text that shares more is marked."""
MOST_SKETCHES, MOST_UNREAD = 6, 256
STOCK_COUNT = 3
FEWEST_COMPARED = 20  # to conclude from a sample that a text was not trained on

Exchange = tuple[str, str]
"""The message before an answer, and the answer."""


@dataclass(frozen=True, eq=False)
class TrainedText:
    """What is known of the text that some weights were trained on, in a few megabytes at most.

    Each source has its own sketch, so that a small file is still found after training on a large one.
    """

    texts: Sequence[Hashes] = ()  # sketches of running text
    chats: Sequence[Hashes] = ()  # sketches of conversations
    complete: bool = True  # whether the sketches stand for all of the text
    unread: Sequence[dict[str, str]] = ()  # the sources that they do not stand for: see `state.trained_text`
    questions: Sequence[Hashes] = ()  # sketches of `_question_keys`, from checkpoints that recorded nothing else

    @classmethod
    def of_exchanges(cls, trained: Iterable[Exchange], held_out: Iterable[Exchange]) -> Self:
        """A stock exchange, such as thanks and a farewell, is on both sides of any split. It is not recorded."""
        counts = Counter(trained)
        held_out = set(held_out)
        stock = {each for each in held_out if counts[each] >= STOCK_COUNT}
        if 2 * len(stock) > len(held_out):  # if most look like stock, the file repeats its content: record them all
            stock = set()
        exchanges = [each for each in counts if each not in stock]
        sketch = fingerprints.END
        for start in range(0, len(exchanges), 256):
            texts = [
                text for before, answer in exchanges[start : start + 256] for text in (before, f"{before}\n{answer}")
            ]
            sketch = fingerprints.sketch(fingerprints.of_documents(texts), sketch)
        # Whole exchanges get a sketch of their own, since the passages of long ones would crowd them out.
        return cls(chats=[sketch, fingerprints.sketch(_whole_exchanges(exchanges))])

    def __add__(self, later: "TrainedText") -> "TrainedText":
        unread = [each for each in self.unread if each not in later.unread] + list(later.unread)
        texts, chats = _bounded([*self.texts, *later.texts]), _bounded([*self.chats, *later.chats])
        questions = _bounded([*self.questions, *later.questions])
        return TrainedText(texts, chats, self.complete and later.complete, unread[-MOST_UNREAD:], questions)

    def share_of_documents(self, documents: Iterable[str]) -> float | None:
        """The share of running text that was trained on. A passage or line that several documents have is left out."""
        by_text = {squeeze(text): text for text in documents}
        short = of_wholes(text for text in by_text if len(text) < fingerprints.SHORT)
        passages = of_passages([text for text in by_text if len(text) >= fingerprints.SHORT], skip_shared=True)
        lines = [line for line, count in fingerprints.short_lines(by_text.values()).items() if count == 1]
        size = fingerprints.SPACING * len(passages) + fingerprints.WIDTH * len(short)
        share_of_lines = min(1.0, sum(map(len, lines)) / max(size, 1))
        found_lines = share_in(of_wholes(lines), [*self.texts, *self.chats])
        return self._share(np.concatenate([passages, short]), at_least=share_of_lines * found_lines)

    def share_of_exchanges(self, exchanges: Iterable[Exchange]) -> float | None:
        """The share of exchanges that were trained on. Each counts by the length of its answer.

        Conversations may share an answer, or a passage that their questions are about, so only a whole exchange counts.
        Running text has no exchanges. There, a question counts, and so do the passages of an answer.
        """
        distinct = list(set(exchanges))
        questions = Counter(squeeze(before) for before, _ in distinct)
        asked_once = of_wholes(question for question, count in questions.items() if count == 1)
        answers = [squeeze(before)[1 - fingerprints.WIDTH :] + squeeze(answer) for before, answer in distinct]
        in_text = max(share_in(asked_once, self.texts), share_in(of_passages(answers, skip_shared=True), self.texts))
        weights = [1 + len(answer) // fingerprints.WIDTH for _, answer in distinct]
        as_questions = share_in(_question_keys(distinct), self.questions) if self.questions else 0
        return self._share(np.repeat(_whole_exchanges(distinct), weights), at_least=max(in_text, as_questions))

    def _share(self, hashes: Hashes, at_least: float) -> float | None:
        """None if little was found, and the record cannot show that there is no more."""
        sketches = [*self.texts, *self.chats]
        share = max(share_in(hashes, sketches), at_least)
        compared = min(((hashes <= sketch[-1]).sum() for sketch in sketches), default=0)
        is_known = self.complete and compared >= min(max(len(hashes), 1), FEWEST_COMPARED)
        return share if is_known or share > NOTABLE_SHARE else None

    def dump(self) -> dict[str, Any]:
        sketches = {"texts": self.texts, "chats": self.chats, "questions": self.questions}
        encoded = {name: [encode(each) for each in kind] for name, kind in sketches.items()}
        return encoded | {"complete": self.complete, "unread": list(self.unread)}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        texts, chats, questions = ([decode(each) for each in saved[name]] for name in ("texts", "chats", "questions"))
        return cls(texts, chats, saved["complete"], saved["unread"], questions)


UNKNOWN = TrainedText(complete=False)


def encode(sketch: Hashes) -> str:
    return base64.b64encode(sketch.astype("<u8").tobytes()).decode()


def decode(text: str) -> Hashes:
    return np.frombuffer(base64.b64decode(text), "<u8")


def _whole_exchanges(exchanges: Iterable[Exchange]) -> Hashes:
    return of_wholes(squeeze(before + answer) for before, answer in exchanges)


def _question_keys(exchanges: Iterable[Exchange]) -> Hashes:
    """The `Row.key` of a conversation that has only this one question."""
    texts = (json.dumps([before.casefold().split()]).encode() for before, _ in exchanges)
    return np.array([int.from_bytes(hashlib.sha256(text).digest()[:7], "big") for text in texts], np.uint64)


def _bounded(sketches: list[Hashes]) -> list[Hashes]:
    """Drop the repeats. While there are too many, merge the two of the most similar range, which loses least."""
    distinct = {sketch.tobytes(): sketch for sketch in sketches}.values()
    sketches = sorted(distinct, key=lambda sketch: (-int(sketch[-1]), len(sketch)))
    while len(sketches) > MOST_SKETCHES:
        ranges = np.array([sketch[-1] for sketch in sketches], float)
        at = int(np.argmin(ranges[:-1] / ranges[1:]))
        sketches[at : at + 2] = [fingerprints.merge(sketches[at], sketches[at + 1])]
    return sketches
