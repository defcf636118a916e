"""One dataset streamed from the Hub."""

from typing import Any

from lm_lightning.data.base import Corpus
from lm_lightning.data.sources.hub import DATASET_DEFAULTS
from lm_lightning.data.sources.source import Source

DATASET_DEFAULTS["huggingfacefw/fineweb-edu"] = {"config": "sample-10BT"}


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
