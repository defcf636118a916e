"""`Source` describes where a corpus gets its text, and how to read it."""

import glob
import math
import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, get_type_hints

from lm_lightning.data.readers import ReadOptions
from lm_lightning.data.readers.listing import literal_root
from lm_lightning.errors import UserError, require

_GENERIC_NAMES = {"input", "data", "dataset", "text", "texts", "corpus", "train", "raw", "all"}


@dataclass
class Source:
    """Local text or a dataset on the Hugging Face Hub.

    Args:
        path: A file, a folder or a glob; if there is none of that name, a Hub id such as `HuggingFaceTB/dclm-edu`.
        weight: The source's share of the tokens, relative to the other weights. `{0: 9, 500000: 1}` gives the
            weight from each count of the run's tokens on.
        config: A dataset's config, or a subfolder of a local one. By default the dataset's own.
        split: The split to train on, by default `train`. A validation or test split can only be scored.
        revision: A branch, tag or commit on the Hub.
        column: The column with the text, or a dotted path such as `rollout_results.0.text`. By default found by name.
        score_column: The column that `min_score` applies to.
        min_score: Rows that score less are left out.
        encoding: The encoding of files that are not UTF-8.
        validation_path: Local text to validate on, in place of a part of a local `path`.
        name: What metrics and reports call the source. By default taken from `path`.
        template: Joins columns into a document, as in `{question}\\n{answer}`. `{a|b}` is the first that has text.
        delimiter: A line that separates documents in text files. By default an end-of-text token on its own line.
        exclude: A glob, or a list of globs, for files and folders to leave out.
    """

    path: str
    weight: float | dict = 1.0
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    column: str | None = None
    score_column: str | None = None
    min_score: float | None = None
    encoding: str | None = None
    validation_path: str | None = None
    name: str | None = None
    template: str | None = None
    delimiter: str | None = None
    exclude: list | str | None = None

    def __post_init__(self) -> None:
        is_path = isinstance(self.path, str | os.PathLike)
        require(is_path, f"a Source is a path or a Hub id, not a {type(self.path).__name__}: write the text to a file")
        self.path = os.fspath(self.path)
        _ = self.weights, self.options  # checks them

    @property
    def weights(self) -> dict[int, float]:
        """The weight from each count of tokens on."""
        if not isinstance(self.weight, dict):
            require(0 < self.weight < math.inf, f"the weight of {self.path} must be above 0, not {self.weight}")
            return {0: self.weight}
        problem = (
            f"the weight of {self.path} is {self.weight}: "
            "give counts of tokens from 0 on, each with a weight of 0 or more, as in {0: 9, 500000: 1}"
        )
        try:  # a count is text if it has been through JSON
            weights = {int(float(tokens)): float(weight) for tokens, weight in self.weight.items()}
        except (TypeError, ValueError, OverflowError):
            raise UserError(problem) from None
        require(min(weights, default=None) == 0 and all(0 <= each < math.inf for each in weights.values()), problem)
        return weights

    @property
    def options(self) -> ReadOptions:
        return ReadOptions(self.encoding, self.column, self.score_column, self.min_score, self.template, self.delimiter)

    @property
    def exclude_globs(self) -> list[str]:
        return [self.exclude] if isinstance(self.exclude, str) else list(self.exclude or [])

    def excludes(self, name: str) -> bool:
        """True if `exclude` matches the file or one of its folders. `name` is a POSIX path within the source."""
        return any(matches(name, pattern) for pattern in self.exclude_globs)

    @property
    def label(self) -> str:
        """A short name that is safe in folders and metric keys: `books` for `books/train.txt` or `books/*.md`."""
        path = Path(os.path.abspath(self.path))  # noqa: PTH100 (resolves `..` but not links)
        literal = len(literal_root(path).parts)
        parts = [part for index, part in enumerate(path.parts) if index < literal or not glob.has_magic(part)]
        names = [part.lstrip(".").split(".")[0] for part in reversed(parts[1:])]
        specific = next((name for name in names[:3] if name.lower() not in _GENERIC_NAMES), "text")
        return re.sub(r"[^\w-]+", "-", self.name or specific).strip("-")[:60] or "text"


def as_source(entry: Source | dict[str, Any], option: str) -> Source:
    """Check an entry that the user gave in `option`."""
    if isinstance(entry, Source):
        return entry
    types = get_type_hints(Source)
    require(
        isinstance(entry, dict) and "path" in entry and entry.keys() <= types.keys(),
        f"{entry} in {option} is not a source: give a path, and any of {', '.join(list(types)[1:])}",
    )
    for name, value in entry.items():
        is_number = isinstance(0.0, types[name])
        require(
            isinstance(value, types[name] | (int if is_number else os.PathLike)),
            f"{name} in {option} must be {'a number' if is_number else 'text, in quotes'}, not {value!r}",
        )
    return Source(**entry)


def matches(name: str, pattern: str) -> bool:
    """True if a glob, or the same text taken literally, matches consecutive components of a path at any depth."""
    pattern = pattern.removeprefix("./").removeprefix("**/").replace("/**/", "/*").strip("/")
    return f"/{pattern}/" in f"/{name}/" or fnmatchcase(f"/{name}/", f"*/{pattern}/*")
