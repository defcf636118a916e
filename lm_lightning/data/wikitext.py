"""WikiText. Its rows are the lines of one running text, and not separate documents."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from lm_lightning.data.base import Corpus
from lm_lightning.data.corpus_text import Pins
from lm_lightning.data.readers import Passage, format_of
from lm_lightning.data.sources.collection import Collection, Span
from lm_lightning.data.sources.hub import HubFiles
from lm_lightning.data.sources.local import LocalFiles
from lm_lightning.data.sources.source import Source
from lm_lightning.data.text.running import RunningText
from lm_lightning.data.text.scoring import ScoringProtocol
from lm_lightning.errors import require


class _Lines(Collection):
    """Joins rows into running text. A scored split is read as one passage, so that it is tokenised in one piece."""

    joiner = ""
    """What goes between the rows of the scored splits."""

    @property
    def settings(self) -> list:
        return [*super().settings, self.joiner]

    def spans(self, file: str) -> list[Span]:
        spans = [replace(span, prose=True) for span in super().spans(file)]  # type: ignore[safe-super]
        return spans if file in self.files["train"] else [replace(spans[0], stop=spans[-1].stop)]

    def read(self, span: Span, dropped: Counter[str]) -> Iterator[Passage]:
        if format_of(span.file) == "parquet":
            import pyarrow.parquet as pq

            with self.open(span.file) as file:
                parquet = pq.ParquetFile(file, pre_buffer=False)
                table = parquet.read_row_groups(range(span.start, span.stop), ["text"], use_threads=False)
            rows, last = table["text"].to_pylist(), span.stop == parquet.num_row_groups
        elif passages := list(super().read(span, dropped)):  # type: ignore[safe-super]
            rows, last = re.findall(r".*\n|.+", "".join(passage.text for passage in passages)), passages[-1].last
        else:
            return
        joiner = "" if span.file in self.files["train"] else self.joiner
        yield Passage(joiner.join(row if row and not row.isspace() else "" for row in rows), span.start == 0, last)


class _LocalLines(_Lines, LocalFiles): ...


class _HubLines(_Lines, HubFiles):
    cuts_large_files = False  # `read` takes whole row groups


class WikiText(Corpus):
    """WikiText from the Hub or a folder, scored so that results compare with published ones.

    Args:
        path: A folder with wiki.valid.raw, wiki.test.raw and, to train, wiki.train.raw. By default the Hub's copy.
        config: Which WikiText to take from the Hub, such as wikitext-103-raw-v1.
        revision: A branch, tag or commit on the Hub.
        protocol: `full` scores every token of the text as it is. `huggingface` follows the perplexity guide of
            `transformers`: rows are joined by blank lines, and a token with no context in its window is not scored.
    """

    def __init__(
        self,
        path: str | None = None,
        config: str = "wikitext-2-raw-v1",
        revision: str | None = None,
        protocol: Literal["full", "huggingface"] = "full",
        **kwargs: Any,
    ) -> None:
        super().__init__(min_chars=0, max_documents=None, **kwargs)
        require(protocol in ("full", "huggingface"), f"--data.protocol must be full or huggingface, not {protocol}")
        self.path, self.config, self.revision, self.protocol = path, config, revision, protocol

    def sources(self) -> list[Source]:
        if self.path is not None:
            return [Source(self.path, revision=self.revision, name="wikitext")]
        name = self.config.removesuffix("-v1").removesuffix("-raw")
        return [Source("Salesforce/wikitext", config=self.config, revision=self.revision, name=name)]

    def make_text(self, pins: Pins) -> RunningText:
        text = _WikiText(self, pins, self.sources())
        text.is_finite = True  # small enough to count, even from the Hub
        return text


class _WikiText(RunningText):
    corpus: WikiText

    def scoring_protocol(self) -> ScoringProtocol:
        corpus = self.corpus
        if corpus.protocol == "full":
            return super().scoring_protocol()
        # The guide's window counts its last target too, and only the tokenizer's own BOS comes before the text.
        window = corpus.seq_len
        require(window > 1, "--data.protocol huggingface scores nothing in a window of one token: raise --data.seq_len")
        stride = corpus.stride or window
        return ScoringProtocol(corpus.protocol, window, window - 1, stride, self.markers.bos, None)

    def open(self, source: Source, commit: str | None) -> Collection:
        corpus = self.corpus
        lines: _Lines
        if corpus.path is None:
            lines = _HubLines(source, corpus.cache, 0, corpus.retry_seconds, commit)
        else:
            is_clone = Path(source.path, corpus.config).is_dir()
            lines = _LocalLines(replace(source, config=corpus.config) if is_clone else source, corpus.cache, 0)
        counts = len(lines.files["validation"]), len(lines.files["test"])
        require(
            max(counts) == 1 and (counts[0] or not lines.files["train"]),
            f"{lines.where} is not a WikiText folder, with one wiki.valid.raw and one wiki.test.raw: "
            "correct --data.path, or set it to null for the Hub's copy",
        )
        lines.joiner = "\n\n" if corpus.protocol == "huggingface" else ""
        return lines
