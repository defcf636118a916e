"""Decide from a file's name whether it is for training, validation or testing.

Both mistakes are costly: training on a test set flatters a model, and holding out `blood_test_notes.csv` loses text.
So names are judged strictly in a user's own folders. On the Hub every file belongs to a dataset, and a loose mention of
a split is enough.
"""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Literal

from lm_lightning.data.readers.base import RECORDS, format_of, stem_and_extension

Split = Literal["train", "validation", "test"]
SPLITS = ("train", "validation", "test")

_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_WORDS)})(?:set|data)?(?![a-z])")
_EVERYDAY_WORDS = {"dev", "eval", "testing"}  # these are also topics of notes
_FILLER = re.compile(r"[\W\d_]|set|data|split|part|shard|of")


def splits_of(relative_names: Sequence[str], *, strict: bool) -> list[Split]:
    """The split of each file. A doubtful name is a split only if a matching training file is beside it."""
    paths = [PurePosixPath(name.lower()) for name in relative_names]
    tree = _Tree(paths, strict)
    return [tree.split(path) if _WORD.search(str(path)) else "train" for path in paths]


def mentioned(name: str) -> Split | None:
    """The last split that a name mentions, so that `training_data_val` is for validation."""
    words = _WORD.findall(name.lower())
    return _WORDS[words[-1]] if words else None


def only_mentioned(name: str) -> Split | None:
    """The split of a name that says nothing else, such as `val`, `test_set` or `dev-003`."""
    return None if _FILLER.sub("", _WORD.sub("", name)) else mentioned(name)


class _Tree:
    """The files of one dataset, as the context in which each name is judged."""

    def __init__(self, paths: list[PurePosixPath], strict: bool) -> None:
        self.strict = strict
        everything = {*paths, *(folder for parent in {path.parent for path in paths} for folder in _folders(parent))}
        training = [path for path in everything if mentioned(path.name) == "train"]
        self.paired = set(map(_pattern, training))  # `poems_train.txt` makes a split of `poems_val.txt`
        plainly = (path for path in training if re.fullmatch(r"train[\W\d_]*", stem_and_extension(path)[0]))
        self.with_training = {path.parent for path in plainly if format_of(path) not in ("source", "markup")}
        code = [path for path in paths if format_of(path) == "source"]
        if all(len(path.parts) > 1 and _pattern(PurePosixPath(path.parts[0])) in self.paired for path in code):
            code = []  # a corpus of code that is laid out by split
        self.code_folders = {folder for path in code for folder in _folders(path.parent)}
        self.is_source_tree = not strict and 2 * len(code) > len(paths)

    def split(self, path: PurePosixPath) -> Split:
        kind, (stem, _) = format_of(path), stem_and_extension(path)
        is_table = kind in RECORDS and kind != "json"
        if "tests" in path.parts[:-1] or ("requirements" in str(path) and not is_table):
            return "train"
        for folder in _folders(path.parent):
            if split := self._judge(folder, only_mentioned(folder.name)):
                is_data = is_table or (self.strict and split == "validation" and kind == "text")
                if folder in self.code_folders and not is_data:
                    return "train"
                # A table named for a split, such as `train/valid.csv`, overrides its folder's split.
                own = only_mentioned(stem) if split == "train" else mentioned(stem)
                return own if kind in RECORDS and own and own != "train" else split
        if kind == "source":
            return "train"
        if kind == "markup":
            claim = None
        elif re.search(r"\d-of-\d", stem) or (is_table and (not self.strict or path.parent in self.with_training)):
            return self._judge(path, mentioned(stem), certain=True) or "train"
        else:  # wiki.valid.raw, but not tsconfig.test.json
            claim = next(filter(None, map(only_mentioned, [stem] if kind == "json" else path.name.split("."))), None)
        return self._judge(path, claim, certain=kind in RECORDS) or "train"

    def _judge(self, path: PurePosixPath, claim: Split | None, certain: bool = False) -> Split | None:
        """Return the split that a name claims, or None to reject it.

        When `strict`, `dev`, `eval` and `testing` count only if the claim is `certain`, or beside a `train` file.
        """
        if _pattern(path) in self.paired:
            return mentioned(path.name)
        doubtful = self.strict and not certain and _EVERYDAY_WORDS.issuperset(_WORD.findall(path.name))
        return None if self.is_source_tree or (doubtful and path.parent not in self.with_training) else claim


def _folders(folder: PurePosixPath) -> list[PurePosixPath]:
    """A folder and its ancestors, outermost first."""
    return [*reversed(folder.parents), folder][1:]


def _pattern(path: PurePosixPath) -> PurePosixPath:
    """The path with its split and its numbers masked. It is equal for the splits of one dataset."""
    return path.parent / re.sub(r"\d+", "0", _WORD.sub("*", path.name))
