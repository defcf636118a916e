"""Several sources, mixed by shares of tokens."""

from os import PathLike
from typing import Any, Literal, get_type_hints

from lm_lightning.data.base import Corpus
from lm_lightning.data.sources.hub import DATASET_DEFAULTS
from lm_lightning.data.sources.source import Source
from lm_lightning.errors import require

# FinePhrase's `text` column is the original web page. Its synthetic rewrite is nested, and a row may have none.
DATASET_DEFAULTS["huggingfacefw/finephrase"] = {"config": "all", "column": "rollout_results.0.text"}


class MixedStream(Corpus):
    """Hub datasets and local text in fixed proportions. A source that runs out starts again.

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
        self._sources = [_as_source(entry) for entry in sources]

    def sources(self) -> list[Source]:
        return self._sources


def _as_source(entry: Source | dict[str, Any]) -> Source:
    if isinstance(entry, Source):
        return entry
    types = get_type_hints(Source)
    require(
        isinstance(entry, dict) and "path" in entry and entry.keys() <= types.keys(),
        f"{entry} in --data.sources is not a source: give a path, and any of {', '.join(list(types)[1:])}",
    )
    for name, value in entry.items():
        is_number = isinstance(0.0, types[name])
        require(
            isinstance(value, types[name] | (int if is_number else PathLike)),
            f"{name} in --data.sources must be {'a number' if is_number else 'text, in quotes'}, not {value!r}",
        )
    return Source(**entry)
