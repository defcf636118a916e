"""How held-out text becomes scoring windows. Every token is a target once, and memory does not grow with the text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lm_lightning.batch import IGNORE
from lm_lightning.data.text.held_out import HeldOut
from lm_lightning.data.text.shards import Markers, in_batches
from lm_lightning.data.windows import Arrays
from lm_lightning.errors import require
from lm_lightning.tokenization import Tokenizer

KEPT_BYTES = 2**22
"""The tokens of a text up to this size stay in memory. A larger text is tokenised again each time it is scored."""

Tokens = NDArray[np.int32]
"""(2, length): token ids, and the bytes of text that each stands for, or one of the two codes below."""
SEPARATOR, UNSCORED = -1, -2


@dataclass(frozen=True)
class ScoringProtocol:
    name: str
    window: int  # the length that reports show
    inputs: int  # the input tokens in one window
    stride: int
    opening: int | None  # the token before the text, as context for its first token
    markers: Markers | None  # what goes between documents and at the start of each window

    def __post_init__(self) -> None:
        require(
            self.stride <= self.window,
            f"--data.stride {self.stride} would skip text: use at most seq_len, {self.window}",
        )

    @classmethod
    def full(cls, seq_len: int, stride: int | None, markers: Markers) -> Self:
        """Score every token of the text."""
        opening = markers.separator if markers.bos is None else markers.bos
        return cls("full", seq_len, seq_len, stride or seq_len, opening, markers)

    def count(self, tokens: int) -> int:
        """The number of windows for a text of this many tokens. Every window has at least one target."""
        targets = max(tokens - 1, 0)
        to_reach_the_end = 1 + -(-max(targets - self.inputs, 0) // self.stride)
        return min(to_reach_the_end, -(-targets // self.stride))


class TextWindows:
    """The scoring windows of each source's held-out text, in order."""

    def __init__(self, texts: Sequence[HeldOut], tokenizer: Tokenizer, protocol: ScoringProtocol) -> None:
        self.texts, self.tokenizer, self.protocol = texts, tokenizer, protocol
        self._kept = [list(self._tokenise(text)) if text.bytes <= KEPT_BYTES else None for text in texts]
        self._counts = [protocol.count(sum(array.shape[1] for array in self._tokens(n))) for n in range(len(texts))]

    def __len__(self) -> int:
        return sum(self._counts)

    def __iter__(self) -> Iterator[Arrays]:
        inputs, stride = self.protocol.inputs, self.protocol.stride
        for source, count in enumerate(self._counts):
            arrays, pending = iter(self._tokens(source)), np.zeros((2, 0), np.int32)
            for number in range(count):
                while pending.shape[1] <= inputs:
                    array = next(arrays, None)
                    if array is None:
                        break
                    pending = np.concatenate([pending, array], axis=1)
                already_scored = max(inputs - stride, 0) if number else 0
                yield self._window(pending[:, : inputs + 1], already_scored) | {"source": np.array(source, np.int64)}
                pending = pending[:, stride:]

    def _tokens(self, source: int) -> Iterable[Tokens]:
        return self._kept[source] or self._tokenise(self.texts[source])

    def _tokenise(self, text: HeldOut) -> Iterator[Tokens]:
        markers = self.protocol.markers
        between = _columns((markers.inserted_separator, SEPARATOR), (markers.document_bos, UNSCORED)) if markers else []
        before_document = _columns((self.protocol.opening, UNSCORED))
        for batch in in_batches(text.passages()):
            arrays = []
            for passage, ids in zip(batch, self.tokenizer.encode_batch([each.text for each in batch]), strict=True):
                if passage.first:
                    arrays += before_document
                    before_document = between
                sizes = _share_bytes(self.tokenizer.byte_lengths[ids], len(passage.text.encode()))
                arrays.append(np.array([ids, sizes], np.int32))
            yield np.concatenate(arrays, axis=1)

    def _window(self, tokens: Tokens, already_scored: int) -> Arrays:
        bos = self.protocol.markers.bos if self.protocol.markers else None
        if bos is not None and tokens[1, 1] == UNSCORED:  # a document starts here, with a BOS of its own
            tokens, already_scored = tokens[:, 1:], max(already_scored - 1, 0)
        ids, sizes = np.zeros((2, self.protocol.inputs + 1), np.int64)
        sizes[:] = UNSCORED
        ids[: tokens.shape[1]], sizes[: tokens.shape[1]] = tokens
        sizes[: already_scored + 1] = UNSCORED
        if bos is not None:
            ids[0] = bos  # the first token is only context, so no target is lost
        targets = np.where(sizes == UNSCORED, IGNORE, ids)
        return {"inputs": ids[:-1], "targets": targets[1:], "bytes": sizes[1:].clip(0), "is_text": sizes[1:] >= 0}


def _columns(*markers: tuple[int | None, int]) -> list[Tokens]:
    return [np.array([[token], [code]], np.int32) for token, code in markers if token is not None]


def _share_bytes(lengths: NDArray[np.int64], total: int) -> NDArray[np.int64]:
    """Scale the tokens' byte lengths to add up to the text's. They differ when a tokenizer normalises the text."""
    if lengths.sum() == total or not len(lengths):
        return lengths
    ends = np.cumsum(np.maximum(lengths, 1))
    return np.diff(np.rint(ends * (total / ends[-1])).astype(np.int64), prepend=0)
