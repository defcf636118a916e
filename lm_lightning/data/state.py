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

from dataclasses import asdict, replace
from itertools import count
from typing import Any

from lm_lightning.data.corpus_text import Pins
from lm_lightning.data.fingerprints import UNKNOWN, TrainedText
from lm_lightning.data.windows import Cursor, Position, Positions
from lm_lightning.errors import UserError, require
from lm_lightning.migrate import DATA_FORMAT, data_state, is_data_state

State = dict[str, Any]

NEW_RUN = "start from these weights with --model.init_from CKPT and another --run_dir"
ADVICE = f"restore it to resume, or {NEW_RUN}"
BRANCH = "restore it to resume, or branch with --ckpt_path CKPT and a new --run_dir"
DIGESTS = ("tokenizer", "content", "validation_sets")
FREE_IN_A_BRANCH = ("shares", "validation_sets")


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
    require(len(saved) == max(1, len(locations)), f"The run was started on the sources {names}: {BRANCH}")
    sources = list(zip(locations, saved, identity["sources"], strict=False))

    for where, was, now in sources:
        if "revision" in _changed(was, now):
            raise UserError(f"The text of {where} is not what the run was started on: {ADVICE}")
    _require_same(_settings(state), {"validation_sets": {}} | identity)
    return [index for index, source in enumerate(sources) if _reads_differently(*source)]


def _settings(state: State) -> dict[str, Any]:
    return {"validation_sets": {}} | state["settings"]


def _require_same(was: dict[str, Any], now: dict[str, Any]) -> None:
    if changed := _changed(was, now):
        name = changed[0]
        change = "" if name in DIGESTS else f" ({was[name]} then, {now[name]} now)"
        advice = BRANCH if name in FREE_IN_A_BRANCH else ADVICE
        raise UserError(f"The data's {name} is not what the run was started with{change}: {advice}")


def _parents(state: State, identity: dict[str, Any]) -> list[int | None]:
    """For each source of a branch, the index of the saved source that has the same text. None for a new source."""
    unclaimed = {index: was for index, was in enumerate(state["sources"]) if "revision" in was}
    found = []
    for now in identity["sources"]:
        same = (index for index, was in unclaimed.items() if {"revision", "selection"}.isdisjoint(_changed(was, now)))
        index = next(same, None)
        if index is not None:
            del unclaimed[index]
        found.append(index)
    return found


def branched(state: State, identity: dict[str, Any], names: list[str], commits: dict[str, str]) -> State | None:
    """The state from which a branch starts, or None if it keeps the run's sources, weights and validation sets.

    A source that the branch keeps goes on from its position, in its own order. A new one starts at its beginning.
    """
    saved, indices = state["sources"], _parents(state, identity)
    free = {name: identity.get(name, {}) for name in FREE_IN_A_BRANCH}
    if indices == list(range(len(saved))) and not _changed(_settings(state), free):
        return None

    pins = Pins(**state["pins"])
    old_seeds = pins.source_seeds or range(len(saved))
    new_seeds = count(max(old_seeds) + 1)
    sources, seeds = [], []
    for name, index, now in zip(names, indices, identity["sources"], strict=True):
        source = asdict(Position()) | now if index is None else saved[index]
        sources.append(source | {"name": name, "windows": 0})
        seeds.append(next(new_seeds) if index is None else old_seeds[index])
    start = pins.mixture_start + sum(source["windows"] for source in saved)
    pins = replace(pins, commits=commits, mixture_start=start, source_seeds=seeds)
    return state | {"settings": state["settings"] | free, "sources": sources, "pins": asdict(pins)}


def with_new_sets(state: State, identity: dict[str, Any]) -> State | None:
    """Like `branched`, for a corpus that is no mixture of sources. Only its validation sets may change."""
    sets = {"validation_sets": identity.get("validation_sets", {})}
    return state | {"settings": state["settings"] | sets} if _changed(_settings(state), sets) else None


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
