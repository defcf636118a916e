"""A corpus of preference pairs. It is a corpus of conversations in which each row gives two sequences."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_lightning.batch import IGNORE, CorpusLayout
from lm_lightning.data.chat.conversations import Reading, Tokenised
from lm_lightning.data.chat.corpus import Chat, ChatText
from lm_lightning.data.chat.packing import ChatWindows
from lm_lightning.data.corpus_text import Pins
from lm_lightning.data.readers.pairs import read_pairs
from lm_lightning.data.windows import Arrays, Split
from lm_lightning.errors import require


class Pairs(Chat):
    """Prompts, each with a chosen and a rejected answer, for `DPO`. Loss, PPL and BPB are the chosen answers'.

    Args:
        path: A file, a folder, a glob or a Hub id. Its rows are in TRL's, LLaMA-Factory's or Alpaca's layout.
        chosen_column: The column with the better answer, or a template. By default found by name.
        rejected_column: The column with the worse answer, or a template. By default found by name.
    """

    FREE_ON_RESUME = Chat.FREE_ON_RESUME | {"chosen_column", "rejected_column"}

    def __init__(
        self,
        path: str | None = None,
        chosen_column: str | None = None,
        rejected_column: str | None = None,
        **kwargs: Any,
    ) -> None:
        require(path, "There are no preference pairs to read: pass --data.path FILE")
        super().__init__(path=path, response_column=chosen_column, **kwargs)
        self.rejected_column = rejected_column

    def make_text(self, pins: Pins) -> "PairText":
        return PairText(self, pins)

    def layout(self) -> CorpusLayout:
        return super().layout()._replace(is_packed=True, has_pairs=True)  # even one pair is two documents


class PairWindows(ChatWindows):
    """Windows of whole pairs. `targets` scores the chosen answers, and `rejected` the others."""

    def __getitem__(self, index: int) -> Arrays:
        window = self.window([2 * pair + side for pair in self.members[index] for side in (0, 1)])
        is_chosen = window["documents"] % 2 == 0
        return window | {
            "targets": np.where(is_chosen, window["targets"], IGNORE),
            "rejected": np.where(is_chosen, IGNORE, window["targets"]),
            "bytes": window["bytes"] * is_chosen,
            "is_text": window["is_text"] & is_chosen,
        }


class PairText(ChatText):
    """Sequence 2n is the prompt of pair n with its chosen answer, and sequence 2n + 1 has the rejected one."""

    corpus: Pairs
    unit = "pair"
    window_class = PairWindows

    def reading(self) -> Reading:
        return Reading(read_pairs, (*self.corpus.columns, self.corpus.rejected_column))

    def lengths(self, split: Tokenised) -> NDArray[np.int64]:
        return split.lengths.reshape(-1, 2).sum(1)

    def held_out_text(self, split: Split, *, whole: bool = True) -> Iterator[str]:
        return islice(super().held_out_text(split), 0, None, 2)

    def marked_sample(self, index: int = 0) -> str:
        return f"Chosen:\n{super().marked_sample(2 * index)}\n\nRejected:\n{super().marked_sample(2 * index + 1)}"
