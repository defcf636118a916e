"""The data's part of a checkpoint: which text a run reads, under which settings, and how far it has come.

The state holds `version`, `settings`, `sources` and `trained`. Each source has its `name`, its `revision` (a commit, or
a digest of its content), a digest of the options that select its text, and its position. `trained` is the `TrainedText`
of this run and of the runs that its weights descend from.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from lm_lightning import storage
from lm_lightning.data.sampling.order import Cursor, Position
from lm_lightning.data.sampling.windows import NumberedWindows, Positions
from lm_lightning.data.scoring import fingerprints
from lm_lightning.data.scoring.trained import UNKNOWN, TrainedText, decode
from lm_lightning.data.sources.collection import Collection
from lm_lightning.data.store.cache import digest
from lm_lightning.data.text import CorpusText
from lm_lightning.errors import require

RULES = 2
"""The version of the data rules that new runs follow. A saved state has the version that its run started with."""
RULES_VARIABLE = "LM_LIGHTNING_DATA_RULES"
"""Overrides RULES. `compare` sets it, so that runs added to a stored comparison get the same data as its others."""
ADVICE = "restore it to resume, or start a new run with another --run_dir"


def settings_of(corpus: Any) -> dict[str, Any]:
    """The settings of a `Corpus` that its windows depend on."""
    markers = corpus.markers
    settings = {"tokenizer": corpus.tokenizer.fingerprint, "separator": markers.separator, "bos": markers.bos}
    names = ["seed", "seq_len", "insert_separator", "min_chars", "max_documents", "max_tokens"]
    names += ["shuffle_documents", "val_bytes", "shares"]
    settings |= {name: getattr(corpus, name) for name in names}
    windows = None if corpus.text.names else corpus.training_windows()  # with no text to compare, windows stand in
    if isinstance(windows, NumberedWindows) and windows.compared:
        first = map(windows.window, range(windows.compared))
        settings["content"] = digest([[each["inputs"].tolist(), each["targets"].tolist()] for each in first])
    return settings


def selection(collection: Collection) -> str:
    """A digest of the options that choose text from a source's files."""
    return digest(collection.options.identity, collection.files["train"] if collection.streamed else None)


def identity(collection: Collection) -> str:
    return digest(collection.version, selection(collection))


def recipe(source_identity: str, min_chars: int, val_bytes: int | None) -> str:
    """A digest of all that chooses a source's validation text."""
    return digest(source_identity, min_chars, val_bytes)


def dump(text: CorpusText, settings: dict[str, Any], positions: Positions, trained: TrainedText) -> dict[str, Any]:
    sources = [asdict(position) for position in positions]
    for source, name, collection in zip(sources, text.names, text.collections, strict=False):
        source |= {"name": name, "streamed": collection.streamed, "revision": collection.version}
        source |= {"asked_revision": collection.source.revision, "selection": selection(collection)}
    return {"version": text.rules, "settings": settings, "sources": sources, "trained": trained.dump()}


def find(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """Lightning files a data module's state under its class name, which may be any corpus's."""
    entries = (entry for entry in checkpoint.values() if isinstance(entry, dict))
    return next((entry for entry in entries if entry.keys() >= {"version", "settings", "sources"}), None)


def record_of(text: CorpusText) -> TrainedText:
    """The record of a corpus's running text. A source that was not read whole is listed, with its validation text."""
    trained = TrainedText()
    sources = zip(text.names, text.collections, text.samples, text.held_out("validation"), strict=True)
    for name, collection, sample, held_out in sources:
        record = TrainedText.load(sample.record) if sample else UNKNOWN
        unread = {"name": name, "identity": identity(collection), "held_out": held_out.digest}
        trained += record if record.complete else replace(record, unread=[unread])
    return trained


def trained_text(checkpoint: dict[str, Any]) -> TrainedText:
    """What a checkpoint records of the text that its weights were trained on."""
    state = find(checkpoint)
    if state is None:
        return UNKNOWN
    if "trained" in state:
        return TrainedText.load(state["trained"])

    # An older state has at most the 8,192 smallest fingerprints of each local source, and none of earlier weights.
    arguments = checkpoint.get(storage.RUN, {}).get("config", {}).get("model", {}).get("init_args")
    is_fresh = arguments is not None and not (arguments.get("init_from") or arguments.get("name"))
    trained = TrainedText(complete=is_fresh and bool(text_sources(state)))
    if keys := state.get("chat", {}).get("trained"):  # the 4,096 smallest keys of its conversations
        sketch = np.array(keys, np.uint64)
        trained += TrainedText(questions=[sketch if len(keys) == 4096 else np.append(sketch, fingerprints.END)])
    for source in text_sources(state):
        if "trained" in source:
            sketch = decode(source["trained"]["fingerprints"])
            trained += TrainedText([sketch if len(sketch) == 8192 else np.append(sketch, fingerprints.END)])
        if not source.get("trained", {}).get("complete"):
            source_identity = digest(source["revision"], source["selection"])
            held_out = recipe(source_identity, state["settings"]["min_chars"], state["settings"]["val_bytes"])
            unread = {"name": source["name"], "identity": source_identity, "held_out": held_out}
            trained += TrainedText(complete=False, unread=[unread])
    return trained


def text_sources(state: dict[str, Any]) -> list[dict[str, Any]]:
    """The saved sources that are text. A corpus that generates its windows saves only a position."""
    return [source for source in state["sources"] if "revision" in source]


def pins(state: dict[str, Any]) -> tuple[int, dict[str, str]]:
    """The rules of a saved run, and the commit of each of its Hub datasets."""
    version = state.get("version")
    require(version in (1, RULES), f"The checkpoint's data position has version {version}: upgrade lm_lightning")
    return state["version"], {each["name"]: each["revision"] for each in text_sources(state) if each["streamed"]}


def load(state: dict[str, Any], text: CorpusText, settings: Callable[[], dict[str, Any]]) -> Positions:
    """The saved positions, if the text and the settings are the same.

    The text is compared first, because getting the settings may fit a tokenizer to it.
    """
    saved = text_sources(state)
    names = [source["name"] for source in saved]
    require(len(saved) == len(text.names), f"The run was started on the sources {', '.join(names)}: {ADVICE}")
    for source, collection in zip(saved, text.collections, strict=True):
        where, asked = collection.where, collection.source.revision
        same = source["revision"] == collection.version
        require(same, f"The text of {where} is not what the run was started on: {ADVICE}")
        same = source["selection"] == selection(collection) and source.get("asked_revision", asked) == asked
        require(same, f"The config, split, revision, column or filter of {where} has changed: {ADVICE}")
    for name, value in settings().items():
        was = state["settings"].get(name)
        change = "" if name in ("tokenizer", "content") else f" ({was} then, {value} now)"
        require(was == value, f"The data's {name} is not what the run was started with{change}: {ADVICE}")
    text.names = names  # the metrics keep their keys when a folder is renamed
    return tuple(Position(Cursor(**each["cursor"]), each["used"], each["windows"]) for each in state["sources"])
