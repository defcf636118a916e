"""The corpora of running text. Each only turns its options into sources."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from lm_lightning.data.base import Corpus
from lm_lightning.data.cache import digest
from lm_lightning.data.corpus_text import Pins
from lm_lightning.data.readers import builtin, builtin_text
from lm_lightning.data.sources.collection import Collection
from lm_lightning.data.sources.hub import DATASET_DEFAULTS
from lm_lightning.data.sources.local import LocalFiles
from lm_lightning.data.sources.source import Source, as_source
from lm_lightning.data.text.running import RunningText
from lm_lightning.errors import require

DATASET_DEFAULTS["huggingfacefw/fineweb-edu"] = {"config": "sample-10BT"}
# FinePhrase's `text` column is the original web page. Its synthetic rewrite is nested, and a row may have none.
DATASET_DEFAULTS["huggingfacefw/finephrase"] = {"config": "all", "column": "rollout_results.0.text"}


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

    def make_text(self, pins: Pins) -> RunningText:
        kind = _BuiltInText if self.path is None else _LocalText
        return kind(self, pins, self.sources())


class FineWeb(Corpus):
    """FineWeb-Edu, or any other dataset on the Hugging Face Hub. It is downloaded while training runs.

    Args:
        path: The dataset's id.
        config: By default the dataset's own; for FineWeb-Edu, sample-10BT.
        split: The split to train on, by default `train`. A validation or test split can only be scored.
        revision: A branch, tag or commit. A run stays on the commit that it started on.
        column: The column with the text, or a dotted path to a nested one. By default found by name.
        score_column: The column that `min_score` applies to.
        min_score: Rows with a lower score are left out.
        val_bytes: The most text to score. If null, a validation or test split is scored whole.
        template: Joins columns into a document, as in `{question}\\n{answer}`.
        delimiter: A line that separates the documents in text files.
        exclude: A glob, or a list of globs, for files and folders of the dataset to leave out.
    """

    def __init__(
        self,
        path: str = "HuggingFaceFW/fineweb-edu",
        config: str | None = None,
        split: str | None = None,
        revision: str | None = None,
        column: str | None = None,
        score_column: str | None = None,
        min_score: float | None = None,
        val_bytes: int | None = 1_000_000,
        template: str | None = None,
        delimiter: str | None = None,
        exclude: list | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(val_bytes=val_bytes, **kwargs)
        reading: dict[str, Any] = {"template": template, "delimiter": delimiter, "exclude": exclude}
        self._source = Source(path, 1.0, config, split, revision, column, score_column, min_score, **reading)

    def sources(self) -> list[Source]:
        return [self._source]


class MixedStream(Corpus):
    """Hub datasets and local text, mixed by their weights. A source that runs out starts again.

    Args:
        sources: Entries with a `path`, a `weight` and any other field of `Source`. By default 75% DCLM-edu and 25%
            FinePhrase's rewritten text.
        insert_separator: Where each training document gets a separator token.
        min_chars: Shorter documents are left out.
        val_bytes: The most text to score from each source. If null, a validation or test split is scored whole.
    """

    usual_tokenizer = "cl100k"

    def __init__(
        self,
        # dict comes first: jsonargparse would fill a Source's missing fields from an earlier config's entry.
        sources: list[dict | Source] | None = None,  # with dict[str, Any], it would parse each string as YAML
        insert_separator: Literal["before", "after", "none"] = "before",
        min_chars: int = 50,
        val_bytes: int | None = 1_000_000,
        **kwargs: Any,
    ) -> None:
        super().__init__(insert_separator=insert_separator, min_chars=min_chars, val_bytes=val_bytes, **kwargs)
        if sources is None:
            sources = [Source("HuggingFaceTB/dclm-edu", 0.75), Source("HuggingFaceFW/finephrase", 0.25)]
        require(sources, "--data.sources is empty: give entries such as {path: notes/, weight: 1}")
        self._sources = [as_source(entry, "--data.sources") for entry in sources]

    def sources(self) -> list[Source]:
        return self._sources


class _LocalText(RunningText):
    def open(self, source: Source, commit: str | None) -> Collection:
        """Report a path that does not exist, and do not look it up on the Hub."""
        return LocalFiles(source, self.corpus.cache, self.corpus.min_chars)


class _BuiltInText(_LocalText):
    def open(self, source: Source, commit: str | None) -> Collection:
        """Write the built-in text to the cache, once for each interpreter."""
        cache = self.corpus.cache
        key = digest(sys.version, cache.file_digest(Path(builtin.__file__))) + ".txt"
        path = cache.path("builtin", key)
        if not path.exists():
            with cache.locked("builtin", key):
                if not path.exists():
                    with cache.writing("builtin", key) as write:
                        write(builtin_text().encode())
        files = super().open(replace(source, path=str(path)), commit)
        files.where = "the built-in text (this Python's documentation)"
        return files
