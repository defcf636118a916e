"""What a corpus hands to a model: the only thing that the two share."""

from typing import TypedDict

from torch import Tensor

IGNORE = -100
"""A target that is not scored: padding, or context that another window scores."""


class Batch(TypedDict):
    """Windows of tokens. Targets are already shifted: `targets[b, t]` follows `inputs[b, t]`."""

    inputs: Tensor  # (batch, time) int64
    targets: Tensor  # (batch, time) int64, IGNORE where not scored
    bytes: Tensor  # (batch, time) int64: UTF-8 bytes of text that each target stands for, 0 where not scored
    is_text: Tensor  # (batch, time) bool: scored, and not a separator
    source: Tensor  # (batch,) int64: the row's index in the corpus's `source_names`
