"""A corpus of local files."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm_lightning.data.base import Corpus
from lm_lightning.data.readers import builtin, builtin_text
from lm_lightning.data.sources.collection import Collection
from lm_lightning.data.sources.local import LocalFiles
from lm_lightning.data.sources.source import Source
from lm_lightning.data.store.cache import digest


class LocalText(Corpus):
    """Prose, source code or records from a file, a folder or a glob.

    Args:
        path: The text. By default Python's own reference manual and docstrings.
        validation_path: Text to validate on. By default the folder's validation files, else a part of `path`.
        column: The column with the text, or a dotted path to a nested one. By default found by name.
        encoding: The encoding of files that are not UTF-8, such as cp1251.
        reduce_vocab: Keep only the tokens that the training text uses, and spell other text with them.
        template: Joins columns into a document, as in `{question}\\n{answer}`. `{a|b}` is the first that has text.
        delimiter: A line that separates documents in text files. By default an end-of-text token on its own line.
        exclude: A glob, or a list of globs, for files and folders to leave out.
    """

    def __init__(
        self,
        path: str | None = None,
        validation_path: str | None = None,
        column: str | None = None,
        encoding: str | None = None,
        reduce_vocab: bool = False,
        # Not `str | None`: jsonargparse would read `---` or `### Question` as YAML, and get null.
        template: str = "",
        delimiter: str = "",
        exclude: list[str] | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.reduce_vocab = path, reduce_vocab
        self._source = Source(
            "" if path is None else path,
            validation_path=validation_path,
            column=column,
            encoding=encoding,
            template=template or None,
            delimiter=delimiter or None,
            exclude=exclude,
            name="pydoc" if path is None else None,
        )

    def sources(self) -> list[Source]:
        return [self._source]

    def open(self, source: Source, commit: str | None) -> Collection:
        if self.path is not None:
            return LocalFiles(source, self.cache, self.min_chars)
        files = LocalFiles(replace(source, path=self._builtin_file()), self.cache, self.min_chars)
        files.where = "the built-in text (this Python's documentation)"
        return files

    def _builtin_file(self) -> str:
        """Write the built-in text to the cache, once for each interpreter."""
        key = digest(sys.version, self.cache.file_digest(Path(builtin.__file__))) + ".txt"
        path = self.cache.path("builtin", key)
        if not path.exists():
            with self.cache.locked("builtin", key):
                if not path.exists():
                    with self.cache.writing("builtin", key) as write:
                        write(builtin_text().encode())
        return str(path)
