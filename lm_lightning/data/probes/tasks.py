"""Three probes: looking up, copying by content, and tracking a state."""

import math
from functools import cached_property
from itertools import accumulate, permutations
from typing import Any

import numpy as np

from lm_lightning.batch import IGNORE
from lm_lightning.data.probes.base import Ids, Probe
from lm_lightning.errors import require, require_positive

BLANK = 0
MOST_ELEMENTS = 6  # 720 permutations; the table of their products grows with the square of that


class Recall(Probe):
    """Multi-query associative recall (Arora et al., 2023, arXiv:2312.04927).

    A sequence opens with pairs of a key and a value. Each key then comes again at a random place among blanks, and the
    answer is its value.

    Args:
        pairs: Pairs in a sequence. This is the difficulty.
        keys: The number of different keys, and of different values.
    """

    def __init__(self, pairs: int = 16, keys: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(**{"--data.pairs": pairs})
        require(keys >= max(2, pairs), f"{pairs} pairs need --data.keys {max(2, pairs)} or more, not {keys}")
        require(self.seq_len >= 3 * pairs, f"{pairs} pairs need --data.seq_len {3 * pairs} or more, not {self.seq_len}")
        self.pairs, self.keys = pairs, keys
        self.symbols, self.chance = 1 + 2 * keys, 1 / keys

    def sequence(self, rng: np.random.Generator, length: int) -> tuple[Ids, Ids]:
        keys = 1 + rng.choice(self.keys, self.pairs, replace=False)
        values = 1 + self.keys + rng.choice(self.keys, self.pairs, replace=False)
        opening = 2 * self.pairs
        queries = opening + rng.choice(length - opening, self.pairs, replace=False)
        inputs, targets = np.full(length, BLANK), np.full(length, IGNORE)
        inputs[0:opening:2], inputs[1:opening:2] = keys, values
        inputs[queries], targets[queries] = keys, values
        return inputs, targets

    def describe(self) -> str:
        return f"recall of {self.pairs} pairs from {self.keys} keys"


class SelectiveCopy(Probe):
    """Selective copying (Gu and Dao, 2023, arXiv:2312.00752).

    Items lie at random places among blanks. The sequence ends with one marker for each item, and the answer to the
    n-th marker is the n-th item.

    Args:
        items: Items to copy. This is the difficulty.
        alphabet: The number of different items.
    """

    def __init__(self, items: int = 8, alphabet: int = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(**{"--data.items": items})
        require(alphabet >= 2, f"--data.alphabet must be 2 or more, not {alphabet}")
        require(self.seq_len >= 2 * items, f"{items} items need --data.seq_len {2 * items} or more, not {self.seq_len}")
        self.items, self.alphabet = items, alphabet
        self.symbols, self.chance = alphabet + 2, 1 / alphabet

    def sequence(self, rng: np.random.Generator, length: int) -> tuple[Ids, Ids]:
        items = 1 + rng.integers(self.alphabet, size=self.items)
        places = np.sort(rng.choice(length - self.items, self.items, replace=False))
        inputs, targets = np.full(length, BLANK), np.full(length, IGNORE)
        inputs[places] = items
        inputs[-self.items :], targets[-self.items :] = self.alphabet + 1, items
        return inputs, targets

    def describe(self) -> str:
        return f"selective copying of {self.items} items from an alphabet of {self.alphabet}"


class StateTracking(Probe):
    """Composed permutations (Merrill et al., 2024, arXiv:2404.08819).

    Each token is a permutation, numbered in lexicographic order. The answer at each position is the arrangement after
    all permutations so far.

    Args:
        elements: How many things are permuted. This is the difficulty: 2 is parity, and 5 is far harder.
    """

    def __init__(self, elements: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require(2 <= elements <= MOST_ELEMENTS, f"--data.elements must be from 2 to {MOST_ELEMENTS}, not {elements}")
        self.elements = elements
        self.symbols = math.factorial(elements)
        self.chance = 1 / self.symbols

    @cached_property
    def products(self) -> list[list[int]]:
        """`products[state][move]` is the number of the arrangement that `move` makes of `state`."""
        numbers = {order: number for number, order in enumerate(permutations(range(self.elements)))}
        return [[numbers[tuple(state[place] for place in move)] for move in numbers] for state in numbers]

    def sequence(self, rng: np.random.Generator, length: int) -> tuple[Ids, Ids]:
        moves, products = rng.integers(self.symbols, size=length), self.products
        return moves, np.array(list(accumulate(moves.tolist(), lambda state, move: products[state][move])))

    def describe(self) -> str:
        return "parity" if self.elements == 2 else f"composed permutations of {self.elements} elements"
