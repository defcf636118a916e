"""Named texts that a corpus of any kind scores beside its own validation text."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lm_lightning.data.cache import CacheFolder
from lm_lightning.data.corpus_text import Pins
from lm_lightning.data.sources.local import LocalFiles
from lm_lightning.data.sources.source import Source, as_source
from lm_lightning.data.text.held_out import HeldOut, hold_out
from lm_lightning.errors import require

OPTION = "--data.validation_sets"


@dataclass
class ValidationSet:
    """Local running text. No option of the corpus filters or shortens it, so every corpus scores the same text."""

    source: Source
    cache: CacheFolder

    @cached_property
    def files(self) -> LocalFiles:
        """The validation files under the path. If there are none, all of its files count as such."""
        return LocalFiles(replace(self.source, validation_path=self.source.path), self.cache, min_chars=0)

    @cached_property
    def text(self) -> HeldOut:
        text = hold_out(self.files, "validation", None, Pins())
        require(text.bytes, f"{self.source.path} in {OPTION} has no text: check the file, and the filters on it")
        return text


def read_option(entries: dict[str, Any], cache: CacheFolder) -> dict[str, ValidationSet]:
    """Each entry is a path, or the fields of a `Source`. Nothing is read yet."""
    sets = {}
    for name, entry in entries.items():
        require(
            isinstance(name, str) and re.fullmatch(r"[\w-]+", name) and name != "position",
            f"{name!r} cannot name a set in {OPTION}: use a word other than `position`, as in '{{wiki: PATH}}'",
        )
        require(entry, f"The set {name} in {OPTION} has no path: write '{{{name}: PATH}}', with the space")
        fields = entry if isinstance(entry, dict | Source) else {"path": entry}
        sets[name] = ValidationSet(as_source(fields, OPTION), cache)
    return sets
