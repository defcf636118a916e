"""The data's part of a checkpoint: which text a run reads, under which settings, and how far it has come.

`settings` and `sources` are the corpus's `identity()`, and each source also has its name and position. `pins` are its
`Pins`. `trained` is the `TrainedText` of this run, and of the runs that its weights descend from.

A resume compares only the keys that the checkpoint has. These are the keys of a source:

- `revision`: a commit, or a digest of the files' content.
- `asked_revision` and `selection`: the options that choose text from the files.
- `reading`: what the readers made of the files. It differs if an upgrade changed how the same files are read.
- `held_out` and `held_out_bytes`: a digest and the size of the validation text.
- `carved`: how the validation text was taken from the training files, if it was.
"""

from dataclasses import asdict
from typing import Any

from lm_lightning.data.corpus_text import Pins
from lm_lightning.data.fingerprints import UNKNOWN, TrainedText
from lm_lightning.data.windows import Cursor, Position, Positions
from lm_lightning.errors import UserError, require
from lm_lightning.migrate import DATA_FORMAT, data_state, is_data_state

State = dict[str, Any]

NEW_RUN = "start from these weights with --model.init_from CKPT and another --run_dir"
ADVICE = f"restore it to resume, or {NEW_RUN}"
DIGESTS = ("tokenizer", "content")


def dump(identity: dict[str, Any], names: list[str], positions: Positions, pins: Pins, trained: TrainedText) -> State:
    settings = dict(identity)
    sources = [{"name": name} | asdict(position) for name, position in zip(names, positions, strict=True)]
    for source, text in zip(sources, settings.pop("sources"), strict=False):  # a generated corpus has no text
        source |= text
    return {
        "version": DATA_FORMAT,
        "settings": settings,
        "sources": sources,
        "pins": asdict(pins),
        "trained": trained.dump(),
    }


def find(checkpoint: dict[str, Any]) -> State | None:
    """Lightning files a data module's state under its class name, which may be any corpus's."""
    return next(map(data_state, filter(is_data_state, checkpoint.values())), None)


def trained_text(checkpoint: dict[str, Any]) -> TrainedText:
    """What a checkpoint records of the text that its weights were trained on."""
    state = find(checkpoint)
    return TrainedText.load(state["trained"]) if state else UNKNOWN


def positions(state: State) -> list[Position]:
    return [Position(Cursor(**each["cursor"]), each["used"], each["windows"]) for each in state["sources"]]


def compare(state: State, identity: dict[str, Any], locations: list[str]) -> list[int]:
    """Refuse other text or other settings. Return the indices of the sources whose files now read differently."""
    saved = state["sources"]
    names = ", ".join(source["name"] for source in saved)
    require(len(saved) == max(1, len(locations)), f"The run was started on the sources {names}: {ADVICE}")
    sources = list(zip(locations, saved, identity["sources"], strict=False))

    for where, was, now in sources:
        if "revision" in _changed(was, now):
            raise UserError(f"The text of {where} is not what the run was started on: {ADVICE}")
    if changed := _changed(state["settings"], identity):
        name = changed[0]
        change = "" if name in DIGESTS else f" ({state['settings'][name]} then, {identity[name]} now)"
        raise UserError(f"The data's {name} is not what the run was started with{change}: {ADVICE}")
    return [index for index, source in enumerate(sources) if _reads_differently(*source)]


def _reads_differently(where: str, was: dict[str, Any], now: dict[str, Any]) -> bool:
    changed = set(_changed(was, now))
    require(
        changed.isdisjoint({"asked_revision", "selection"}),
        f"The config, split, revision, encoding, column, template or filter of {where} has changed: {ADVICE}",
    )
    if changed and now["carved"]:
        # The end of a long text has the same size wherever it is cut, so there the size alone proves nothing.
        is_recorded = "held_out" in was or ("held_out_bytes" in was and now["carved"] == "documents")
        require(
            is_recorded and changed == {"reading"},
            f"This version of lm_lightning reads {where} differently, so text could move between training and "
            f"validation, and the run cannot resume: {NEW_RUN}",
        )
    return bool(changed)


def _changed(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [name for name, value in now.items() if name in was and was[name] != value]
