"""From windows of tokens to the batches of one rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from threading import Event
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from lm_lightning.batch import IGNORE, Batch
from lm_lightning.data.background import start
from lm_lightning.data.sampling.order import Position, Reader, schedule
from lm_lightning.tokenization import Tokenizer

if TYPE_CHECKING:
    from lm_lightning.data.base import Corpus


@dataclass(frozen=True)
class Rank:
    """This process among those that share each step."""

    index: int = 0
    count: int = 1
    on_gpu: bool = False
    gpu_index: int = -1

    def batch(self, **arrays: NDArray) -> Batch:
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if self.on_gpu:
            with torch.cuda.device(self.gpu_index):  # a new thread would open a context on GPU 0
                tensors = {name: tensor.pin_memory() for name, tensor in tensors.items()}
        return Batch(**tensors)  # type: ignore[typeddict-item]


class TrainLoader:
    """Endless batches from the corpus's position, which moves only as a batch is handed out.

    It is no DataLoader and has no `state_dict`, so Lightning neither shards it again nor saves one rank's view of it.
    """

    def __init__(self, corpus: "Corpus", rank: Rank) -> None:
        self.corpus, self.rank = corpus, rank

    def __len__(self) -> int:
        return 2**62  # Lightning reads a loader of unknown length one batch ahead

    def __iter__(self) -> Iterator[Batch]:
        corpus = self.corpus
        while True:
            stop, size = Event(), corpus.batch_size
            batches = self._batches(corpus.position, size, stop)
            try:
                for batch, position in _one_ahead(batches, stop) if self.rank.on_gpu else batches:
                    corpus.move_to(position)
                    yield batch
                    if corpus.position is not position or corpus.batch_size != size:
                        break  # rewound or resized since: start again from there
            finally:
                stop.set()

    def _batches(
        self, position: Sequence[Position], size: int, stop: Event
    ) -> Iterator[tuple[Batch, tuple[Position, ...]]]:
        corpus, first = self.corpus, self.rank.index * size
        readers = [Reader(order, place, stop) for order, place in zip(corpus.orders, position, strict=True)]
        weights = np.array(corpus.shares)
        separator = IGNORE if corpus.insert_separator == "none" else corpus.separator
        byte_lengths = np.where(np.arange(corpus.tokenizer.vocab_size) == separator, 0, corpus.tokenizer.byte_lengths)
        while True:
            sources = schedule(weights, [reader.position.windows for reader in readers], size * self.rank.count)
            mine, rows = sources[first : first + size], []
            for dealt, read in ((sources[:first], False), (mine, True), (sources[first + size :], False)):
                for reader, count in zip(readers, np.bincount(dealt).tolist(), strict=False):
                    rows += reader.advance(count, read=read)
            windows = np.concatenate(rows).reshape(size, -1)  # (batch, seq_len + 1), source by source
            if len(readers) > 1:
                windows[mine.argsort(kind="stable")] = windows.copy()
            inputs, targets = windows[:, :-1].astype(np.int64), windows[:, 1:].astype(np.int64)
            sizes, is_text = byte_lengths.take(targets, mode="clip"), targets != separator  # unchecked is faster
            batch = self.rank.batch(inputs=inputs, targets=targets, bytes=sizes, is_text=is_text, source=mine)
            yield batch, tuple(reader.position for reader in readers)


def _one_ahead(items: Iterator, stop: Event) -> Iterator:
    """Make the next item of an endless iterator while this one is used."""
    following = start(next, items, stop=stop)
    while True:
        item = following.result()
        following = start(next, items, stop=stop)
        yield item


@dataclass(frozen=True)
class ScoredText:
    """One source's held-out documents, end to end."""

    tokens: NDArray[np.uint32]
    bytes: NDArray[np.int32]
    is_text: NDArray[np.bool_]

    @classmethod
    def of(cls, texts: Sequence[str], tokenizer: Tokenizer, opening: list[int], between: list[int]) -> "ScoredText":
        runs: list[tuple[NDArray, NDArray, NDArray]] = []
        for text, ids in zip(texts, tokenizer.encode_batch(texts), strict=True):
            separators = np.array(between if runs else opening, np.uint32)
            runs.append((separators, np.zeros(len(separators)), np.zeros(len(separators), bool)))
            runs.append((ids, _share_bytes(tokenizer.byte_lengths[ids], len(text.encode())), np.ones(len(ids), bool)))
        tokens, sizes, is_text = map(np.concatenate, zip(*runs, strict=True))
        return cls(tokens, sizes.astype(np.int32), is_text)


def _share_bytes(lengths: NDArray[np.int64], total: int) -> NDArray[np.int64]:
    """Scale the tokens' lengths to add up to the text's, which a tokenizer that normalises may have changed."""
    if lengths.sum() == total or not len(lengths):
        return lengths
    ends = np.cumsum(np.maximum(lengths, 1))
    return np.diff(np.rint(ends * (total / ends[-1])).astype(np.int64), prepend=0)


class ScoringLoader:
    """Scores every token once. All ranks get as many batches, filled up with rows that score nothing."""

    def __init__(self, texts: Sequence[ScoredText], width: int, stride: int, batch_size: int, rank: Rank) -> None:
        self.texts, self.width, self.batch_size, self.rank = texts, width, batch_size, rank
        self.windows = []  # the source, the first input, the first target to score, the end of the targets
        for source, text in enumerate(texts):
            begin, scored = 0, 1
            while scored < len(text.tokens):
                end = min(begin + width + 1, len(text.tokens))
                if (first := max(scored, begin + 1)) < end:
                    self.windows.append((source, begin, first, end))
                begin, scored = begin + stride, end

    def __len__(self) -> int:
        return max(1, -(-len(self.windows) // (self.batch_size * self.rank.count)))

    def __iter__(self) -> Iterator[Batch]:
        # With fewer windows than rows, the rest would be all padding in every batch.
        rows = max(1, min(self.batch_size, -(-len(self.windows) // self.rank.count)))
        for index in range(len(self)):
            top = (index * self.rank.count + self.rank.index) * rows
            inputs, sizes = np.zeros((2, rows, self.width), np.int64)
            targets, is_text = np.full_like(inputs, IGNORE), np.zeros_like(inputs, bool)
            sources = np.zeros(rows, np.int64)
            for row, (source, begin, first, end) in enumerate(self.windows[top : top + rows]):
                text, scored = self.texts[source], np.s_[row, first - begin - 1 : end - begin - 1]
                inputs[row, : end - begin - 1] = text.tokens[begin : end - 1]
                targets[scored] = text.tokens[first:end]
                sizes[scored] = text.bytes[first:end]
                is_text[scored] = text.is_text[first:end]
                sources[row] = source
            yield self.rank.batch(inputs=inputs, targets=targets, bytes=sizes, is_text=is_text, source=sources)
