"""comparison.json: the settings, text and code of each arm, so that a later command cannot mix in different ones.

Other settings or text are refused. Runs of other code move to `earlier/`, and come back if the edit is undone.
"""

import json
import os
from pathlib import Path
from typing import Any

from lm_lightning import migrate, storage
from lm_lightning.comparison import scores
from lm_lightning.comparison.arms import Arm
from lm_lightning.comparison.rounds import Round, code_of
from lm_lightning.comparison.terms import COSMETIC
from lm_lightning.data.cache import digest
from lm_lightning.errors import UserError, first_few, require
from lm_lightning.training.hardware import training_precision
from lm_lightning.training.run.folder import RunFolder

NAME = "comparison.json"
ANOTHER = "pass another --output"


def read(output: Path) -> dict[str, Any]:
    """The output must be a new or empty folder, or hold a comparison."""
    path = output / NAME
    require(not output.is_file(), f"--output {output} is a file: name a folder")
    if not path.exists():
        require(not any(output.glob("[!.]*")), f"{output} holds other files and no comparison: {ANOTHER}")
        precision = training_precision("cpu")  # runs that are added later, or elsewhere, use it too
        return {"format": migrate.COMPARISON_FORMAT, "cpu_precision": precision, "from_first": [], "rounds": {}}
    try:
        record = migrate.comparison(json.loads(path.read_bytes()), path)
        for arm in (arm for arms in record["rounds"].values() for arm in arms.values()):
            arm.update(settings=dict(arm["settings"]), code=dict(arm["code"]))
        return record | {"cpu_precision": str(record["cpu_precision"]), "from_first": list(record["from_first"])}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged: restore it, or {ANOTHER}") from error


def update(output: Path, rounds: list[Round], *, dry_run: bool) -> list[str]:
    """Hold the arms to the record, and add the new ones. Return the names of those whose code has changed."""
    record, edited, leaving, returning = read(output), {}, [], []
    for each in rounds:
        arms, label = record["rounds"].setdefault(each.terms.label, {}), each.terms.label
        for arm in each.arms:
            now = {"settings": _settings(arm), "code": arm.code}
            runs = _runs_in(output / "runs" / label, arm)
            before = arms.get(arm.name, now) if runs else now
            assumed = arm.code | before["code"]
            is_edited = assumed != arm.code
            changes = _changes(before["settings"], now["settings"], is_edited=is_edited)
            # If an edit changed a default mid-comparison, the later runs have the new code but the old option.
            has_new_options = is_edited and before["settings"] != now["settings"]
            remedy = f"Change it back, remove that arm's runs from {output / 'runs' / label}, or {ANOTHER}"
            require(not changes, f"{output} was run with other settings: in {arm.name}, {first_few(changes)}\n{remedy}")
            for run in runs:
                code = code_of(scores.read_results(run), assumed)
                if code != arm.code or has_new_options:
                    edited[arm.name] = True
                    shelf = output / "earlier" / digest(before | {"code": code})[:8]
                    leaving.append((run.path, shelf / run.path.relative_to(output / "runs")))
            shelf = output / "earlier" / digest(now)[:8]
            for run in _runs_in(shelf / label, arm):
                returning.append((run.path, output / "runs" / run.path.relative_to(shelf)))
            arms[arm.name] = now
    if not dry_run:  # in this order, the record is true of the unfinished runs after a kill at any moment
        for source, target in leaving:
            while target.exists():
                target = target.with_name(f"_{target.name}")
            os.renames(source, target)
        storage.write_text(output / NAME, json.dumps(record, indent=2) + "\n")
        for source, target in returning:
            if not target.exists():
                os.renames(source, target)
    return list(edited)


def earlier_results(each: Round) -> list[str]:
    """What the ranked runs scored before their code was edited, oldest first. Other rates and seeds are left out."""
    notes = []
    for shelf in sorted(each.output.glob("earlier/*"), key=lambda path: path.stat().st_mtime):
        for arm in each.arms:
            places = [run.path.relative_to(each.output / "runs") for run in each.ranked_runs(arm)]
            for standing in scores.rank([(arm, [RunFolder(shelf / place) for place in places])], each.terms.metrics):
                result = f"{standing.bpb:.4f} (seeds: {len(standing.runs)})"
                notes.append(f"Before the edit, {arm.name} scored {result}. Those runs are in {shelf}.")
    return notes


def _settings(arm: Arm) -> dict[str, Any]:
    """All that can affect a result. The text itself stands for the options that name it."""
    free = {f"data.{name}" for name in (*arm.corpus.FREE_ON_RESUME, "revision")}
    kept = {name: value for name, value in arm.settings.items() if name not in free and not name.startswith(COSMETIC)}
    text = dict(arm.identity)
    kept["the global batch"] = arm.plan.global_batch
    kept["the text's version"] = " ".join(source["revision"][:12] for source in text["sources"])
    kept["the sources' weights"] = json.dumps(text.pop("shares", None))
    kept["the validation sets"] = text.pop("validation_sets", {})
    # The commit that a source was read at counts, and not the name by which it was asked for.
    sources = [{key: value for key, value in each.items() if key != "asked_revision"} for each in text["sources"]]
    text["sources"] = dict(enumerate(sources))
    return kept | storage.flatten(text, "the corpus's ")


def _changes(before: dict[str, Any], now: dict[str, Any], *, is_edited: bool) -> list[str]:
    """An option that is newer than the record is no change. An edit may change a class's options too."""
    changes = {name: (before[name], new) for name, new in now.items() if before.get(name, new) != new}
    for name in before.keys() ^ now.keys():  # a group of options, such as model.lora, is one key while it is null
        if any(other.startswith(f"{name}.") for other in {*before, *now}):
            changes[name] = (before.get(name, "set"), now.get(name, "set"))
    free = ("model.", "objective.") if is_edited else ()
    return [f"{name} was {old} and is now {new}" for name, (old, new) in changes.items() if not name.startswith(free)]


def _runs_in(folder: Path, arm: Arm) -> list[RunFolder]:
    """An arm's runs that have a checkpoint or an outcome, at any rate."""
    paths = [*folder.glob("*-seed[0-9]*"), *folder.glob("rate-x*/*-seed[0-9]*")]
    runs = [RunFolder(path) for path in sorted(paths) if path.name.rpartition("-seed")[0] == arm.stem]
    return [run for run in runs if run.result.exists() or run.last.exists() or run.diverged.exists()]
