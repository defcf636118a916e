"""comparison.json: the settings of a folder's runs, so that a later command cannot mix in different ones."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lm_lightning import storage
from lm_lightning.comparison.terms import Terms
from lm_lightning.data.state import RULES, RULES_VARIABLE
from lm_lightning.errors import UserError, require
from lm_lightning.training.hardware import training_precision

FORMAT = 2
NAME = "comparison.json"
ANOTHER = "pass another --output"


def check_output(output: Path) -> None:
    """The output must be a new or empty folder, or hold a comparison."""
    require(not output.is_file(), f"--output {output} is a file: name a folder")
    taken = any(not path.name.startswith(".") for path in output.glob("*"))
    require(not taken or (output / NAME).exists(), f"{output} holds other files and no comparison: {ANOTHER}")


@contextmanager
def stored_data_rules(output: Path) -> Iterator[None]:
    """Make corpora follow the data rules that the comparison began with, in this process and in its runs."""
    os.environ[RULES_VARIABLE] = str(_read(output / NAME)["rules"])
    try:
        yield
    finally:
        del os.environ[RULES_VARIABLE]


def cpu_precision(output: Path) -> str:
    """A CPU's default precision when the comparison began. Runs that are added later, or elsewhere, use it too."""
    return str(_read(output / NAME)["cpu_precision"])


def check_and_update(output: Path, rounds: list[tuple[Terms, set[str]]]) -> None:
    """Record each round's settings, given the configs that it has started. Configs and rounds may be added.

    The record's top level holds the round that has no label, and `rounds` holds the others.
    """
    record = _read(output / NAME)
    for terms, started in rounds:
        stored = record["rounds"].setdefault(terms.label, {"shared": {}, "configs": {}}) if terms.label else record
        configs = {name: settings for name, settings in stored["configs"].items() if name in started}
        changes = _changes(stored["shared"], terms.shared) if configs else []
        for entrant in terms.entrants:
            changes = changes or [
                f"in {entrant.name}, {change}" for change in _changes(configs.get(entrant.name, {}), entrant.settings)
            ]
            configs[entrant.name] = entrant.settings
        remedy = f"Change it back, remove the affected runs from {output / 'runs' / terms.label}, or {ANOTHER}"
        require(not changes, f"{output} was run with other settings: {'; '.join(changes[:4])}\n{remedy}")
        stored.update(shared=terms.shared, configs=configs)
    storage.write_text(output / NAME, json.dumps({"format": FORMAT} | record, indent=2) + "\n")


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"rules": RULES, "cpu_precision": training_precision("cpu"), "shared": {}, "configs": {}, "rounds": {}}
    try:
        record = json.loads(path.read_bytes())
        require(record["format"] <= FORMAT, f"{path} was written by a newer lm_lightning: upgrade to resume it")
        rounds = {label: _settings(each) for label, each in dict(record.get("rounds", {})).items()}
        defaults = {"rules": record.get("rules", 1), "cpu_precision": record.get("cpu_precision", "32-true")}
        return defaults | _settings(record) | {"rounds": rounds}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: restore it, or {ANOTHER}") from error


def _settings(record: dict[str, Any]) -> dict[str, Any]:
    return {"shared": dict(record["shared"]), "configs": dict(record["configs"])}


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [f"{name} was {before[name]} and is now {new}" for name, new in now.items() if before.get(name, new) != new]
