"""What `--output` may replace: an earlier output of the same kind, if the command does not read it."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from lm_lightning import storage
from lm_lightning.data import Corpus
from lm_lightning.errors import require

KEYS = {
    "scores": {"corpus", "split", "protocol", "window"},
    "report": {"tokenizer", "budget_tokens", "sources", "warnings"},
    "texts": {"index", "sample", "text", "stopped"},
}
"""The keys by which the first JSON object of each kind of output is recognised."""
HEAD_BYTES = 2**26


def local_files(corpus: Corpus) -> Iterator[str]:
    """Every file that a corpus reads on this machine."""
    yield from corpus.text.local_files()
    for each in corpus.validation_sets.values():
        yield from each.files.files["validation"]


def check_output(output: str | None, kind: str, inputs: Iterable[str] = (), inputs_name: str = "the data") -> None:
    if not output or not Path(output).exists():
        return
    path = Path(output)
    storage.require_replaceable(path)
    is_input = any(path.samefile(Path(each).expanduser()) for each in inputs)
    require(not is_input, f"--output {output} would overwrite {inputs_name}: name another file")
    require(
        path.is_file() and (path.stat().st_size == 0 or KEYS[kind] <= _first_keys(path)),
        f"--output {output} exists, and is not an earlier output of this command: remove it, or name another file",
    )


def _first_keys(path: Path) -> set[str]:
    try:
        with path.open("rb") as file:
            first, _ = json.JSONDecoder().raw_decode(file.read(HEAD_BYTES).decode(errors="replace"))
    except (OSError, ValueError, RecursionError):
        return set()
    return set(first) if isinstance(first, dict) else set()
