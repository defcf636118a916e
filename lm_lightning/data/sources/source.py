"""How a corpus names its text."""

import glob
import math
import os
import re
from dataclasses import dataclass
from pathlib import PurePath

from lm_lightning.data.readers import ReadOptions
from lm_lightning.errors import require

_UNTELLING = {"input", "data", "dataset", "text", "texts", "corpus", "train", "raw", "all"}


@dataclass
class Source:
    """Local text or a dataset on the Hugging Face Hub.

    Args:
        path: A file, a folder or a glob; if there is none of that name, a Hub id such as `HuggingFaceTB/dclm-edu`.
        weight: The source's share of the tokens, relative to the other weights.
        config: A Hub dataset's config, or a subfolder of a local one. By default the dataset's own.
        split: The split to train on, by default `train`. A validation or test split can only be scored.
        revision: A branch, tag or commit on the Hub.
        column: The column with the text, or a dotted path such as `rollout_results.0.text`. By default found by name.
        score_column: The column that `min_score` applies to.
        min_score: Rows that score less are left out.
        encoding: The encoding of files that are not UTF-8.
        validation_path: Local text to validate on, in place of a part of a local `path`.
        name: What metrics and reports call the source. By default taken from `path`.
    """

    path: str
    weight: float = 1.0
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    column: str | None = None
    score_column: str | None = None
    min_score: float | None = None
    encoding: str | None = None
    validation_path: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        self.path = os.fspath(self.path)
        require(0 < self.weight < math.inf, f"the weight of {self.path} must be above 0, not {self.weight}")
        self.options  # noqa: B018 (refuses an unknown encoding, or a score with no column)

    @property
    def options(self) -> ReadOptions:
        return ReadOptions(self.encoding, self.column, self.score_column, self.min_score)

    @property
    def label(self) -> str:
        """A short name that is safe in folders and metric keys: `books` for `books/train.txt` or `books/*.md`."""
        path = PurePath(os.path.abspath(self.path))  # noqa: PTH100 (resolves `..` without touching the disk)
        names = [part.lstrip(".").split(".")[0] for part in reversed(path.parts[1:]) if not glob.has_magic(part)]
        telling = next((name for name in names[:3] if name.lower() not in _UNTELLING), "text")
        return re.sub(r"[^\w-]+", "-", self.name or telling).strip("-")[:60] or "text"
