"""comparison.json: the settings of a folder's runs, so that a later command cannot mix in different ones."""

import json
from pathlib import Path
from typing import Any

from lm_lightning import migrate, storage
from lm_lightning.comparison.terms import Terms
from lm_lightning.errors import UserError, require
from lm_lightning.training.hardware import training_precision

NAME = "comparison.json"
ANOTHER = "pass another --output"


def check_output(output: Path) -> None:
    """The output must be a new or empty folder, or hold a comparison."""
    require(not output.is_file(), f"--output {output} is a file: name a folder")
    taken = any(not path.name.startswith(".") for path in output.glob("*"))
    require(not taken or (output / NAME).exists(), f"{output} holds other files and no comparison: {ANOTHER}")


def cpu_precision(output: Path) -> str:
    """A CPU's default precision when the comparison began. Runs that are added later, or elsewhere, use it too."""
    return _read(output / NAME)["cpu_precision"]


def check_and_update(output: Path, rounds: list[tuple[Terms, set[str]]]) -> None:
    """Record each round's settings, given the configs that it has started. Configs and rounds may be added."""
    record = _read(output / NAME)
    for terms, started in rounds:
        stored = record["rounds"].setdefault(terms.label, {"shared": {}, "configs": {}})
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
    storage.write_text(output / NAME, json.dumps(record, indent=2) + "\n")


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"format": migrate.COMPARISON_FORMAT, "cpu_precision": training_precision("cpu"), "rounds": {}}
    try:
        record = migrate.comparison(json.loads(path.read_bytes()), path)
        rounds = {label: _settings(each) for label, each in dict(record["rounds"]).items()}
        return record | {"cpu_precision": str(record["cpu_precision"]), "rounds": rounds}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged: restore it, or {ANOTHER}") from error


def _settings(record: dict[str, Any]) -> dict[str, Any]:
    return {"shared": dict(record["shared"]), "configs": dict(record["configs"])}


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [f"{name} was {before[name]} and is now {new}" for name, new in now.items() if before.get(name, new) != new]
