"""Brings a run's record, its marker and a comparison's record up to today's formats."""

from typing import Any

from lm_lightning.errors import require

Stored = dict[str, Any]

COMPARISON_FORMAT = 3


def run_record(run: Stored) -> None:
    """Part of the step from checkpoint format 2 to 3. `run` is the RUN entry, which has a config if `fit` wrote it."""
    if "config" in run:
        run["config"].setdefault("objective", {"class_path": "lm_lightning.objectives.NextToken"})
        run["config"].setdefault("optimizer", None)
        run["config"].setdefault("lr_scheduler", None)
        run.setdefault("merged", 1)
        run.setdefault("hardware", [])


def run_precision(run: Stored, device: str, default: str) -> Stored:
    """A run's record with its precision. Releases 1 and 2 recorded none, and chose float32 on every CPU.

    This is no step of `checkpoint`, because those files do not say on which kind of device they were trained.
    """
    chosen = run["config"]["trainer"]["precision"]
    return {"precision": chosen or ("32-true" if device == "cpu" else default)} | run


def run_marker(stored: Stored, config: Stored) -> Stored:
    """run.json. In release 1, only the run's config said where the run was."""
    return {"path": config["run_dir"]} | stored


def comparison(stored: Stored, origin: object) -> Stored:
    """comparison.json."""
    number = stored["format"]
    require(number <= COMPARISON_FORMAT, f"{origin} was written by a newer lm_lightning: upgrade to resume it")
    if number == COMPARISON_FORMAT:
        return stored

    def of_round(settings: Stored) -> Stored:
        shared = dict(settings["shared"])
        if shared.get("the text's version") == "":  # these formats left it empty for conversations
            del shared["the text's version"]
        return {"shared": shared, "configs": settings["configs"]}

    rounds = {"": stored} | stored.get("rounds", {})  # the round that has no label was the top level
    return {
        "format": COMPARISON_FORMAT,
        "cpu_precision": stored.get("cpu_precision", "32-true"),
        "rounds": {label: of_round(settings) for label, settings in rounds.items()},
    }
