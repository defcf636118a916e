"""The base of tiktoken and Hugging Face tokenizers: a table of tokens, and encoding on all cores.

Both libraries encode one text on one core. A huge text overflows tiktoken's regex stack, and makes `tokenizers` use
a hundred times its size in memory. So long texts are cut where that changes no id, and short ones are batched.
"""

import os
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice

import numpy as np

from lm_lightning.tokenization.base import Ids, Tokenizer

TASK_CHARS = 1 << 15
MAX_CHUNK_CHARS = 1 << 18
"""A stretch this long with no word end is cut anyway. The ids spell the same text, with about one token more."""
WORD_END = re.compile(r"\w(?=[ \n,.，。])")


class SubwordTokenizer(Tokenizer):
    """A tokenizer whose library releases the GIL while it encodes."""

    tokens: list[bytes]

    @abstractmethod
    def _encode_chunks(self, chunks: list[str], continued: bool) -> list[Ids]:
        """Encode each chunk separately. `continued` means that the chunks come from the middle of a text."""

    def token_bytes(self, token: int) -> bytes:
        return self.tokens[token] if 0 <= token < self.vocab_size else b""

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        starts = list(texts)  # each short text, and the first chunk of each long one
        rest: list[tuple[int, str]] = []  # the other chunks, each with the index of its text
        for index, text in enumerate(texts):
            if len(text) > 2 * TASK_CHARS:
                starts[index], *later = self._cut(text)
                rest += [(index, chunk) for chunk in later]

        tasks = [(batch, False) for batch in _gather(starts)] + [([chunk], True) for _, chunk in rest]
        run = _threads(os.getpid()).map if len(tasks) > 1 else map
        encoded = [ids for result in run(lambda task: self._encode_chunks(*task), tasks) for ids in result]

        cut_texts: dict[int, list[Ids]] = {}
        for (index, _), ids in zip(rest, encoded[len(starts) :], strict=True):
            cut_texts.setdefault(index, [encoded[index]]).append(ids)
        for index, arrays in cut_texts.items():
            encoded[index] = np.concatenate(arrays)
        return encoded[: len(starts)]

    def _cut(self, text: str) -> Iterator[str]:
        start = 0
        while len(text) - start > 2 * TASK_CHARS:
            limit = start + MAX_CHUNK_CHARS
            word_ends = (match.end() for match in islice(WORD_END.finditer(text, start + TASK_CHARS, limit), 100))
            end = next((at for at in word_ends if self._can_cut(text[at - 64 : at], text[at : at + 64])), limit)
            if end >= len(text):
                break
            yield text[start:end]
            start = end
        yield text[start:]

    def _can_cut(self, before: str, after: str) -> bool:
        """Whether a cut here leaves the ids unchanged. Some vocabularies have tokens that span words."""
        left, right, whole = self._encode_chunks([before, after, before + after], continued=True)
        return np.array_equal(np.concatenate([left, right]), whole)


def _gather(chunks: list[str]) -> Iterator[list[str]]:
    """Batch short texts, so that each task for a thread has about `TASK_CHARS` characters."""
    start = size = 0
    for end, chunk in enumerate(chunks, 1):
        size += len(chunk) + 1
        if size >= TASK_CHARS or end == len(chunks):
            yield chunks[start:end]
            start, size = end, 0


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    """One pool for each process, because a forked child inherits a pool but not its threads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return ThreadPoolExecutor(cores, thread_name_prefix="tokenizer")
