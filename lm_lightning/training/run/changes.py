"""Which options may change when a run resumes."""

import inspect
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from lm_lightning.errors import require
from lm_lightning.optim import OptimSettings
from lm_lightning.training.run.folder import ANOTHER
from lm_lightning.training.run.resume import Start

FIXED = ("seed_everything", "model", "data", "objective", "optimizer", "lr_scheduler")
FIXED_IN_TRAINER = ("precision", "gradient_clip_val", "gradient_clip_algorithm")
FREE_IN_MODEL = ("compile", "activation_checkpointing")
FREE_IN_A_BRANCH = {f"model.optim.{name}" for name in asdict(OptimSettings()) if name != "name"}
FREE_IN_A_BRANCH |= {"trainer.gradient_clip_val", "trainer.gradient_clip_algorithm"}


def require_same_run(start: Start, config: dict[str, Any], model_class: type, corpus_class: Any) -> None:
    """Refuse, by name, every changed option that would turn the rest of the run into a different run."""
    defaults = _defaults(model_class, "model") | _defaults(corpus_class, "data")
    defaults |= _defaults(OptimSettings, "model.optim")
    # An option that the stored config lacks is newer than the run, which therefore ran with its default.
    if "objective" not in start.run["config"]:
        defaults["objective.class_path"] = "lm_lightning.objectives.NextToken"
    before, now = defaults | _fixed_options(start.run["config"]), _fixed_options(config)
    if now["trainer.precision"] and not before["trainer.precision"]:  # a flag may name what the default chose
        before["trainer.precision"] = start.run.get("precision", "32-true")
    free = {f"model.{name}" for name in FREE_IN_MODEL} | {f"data.{name}" for name in corpus_class.FREE_ON_RESUME}
    names = [*now, *(name for name in before if name.endswith("class_path") and name not in now)]
    changed = [name for name in names if name not in free and before.get(name) != now.get(name)]
    if start.is_branch:
        changed = [name for name in changed if name not in FREE_IN_A_BRANCH]
    changed = [name for name in changed if name.endswith("class_path")] or changed  # another class has other options

    listed = "; ".join(f"{name} was {before.get(name)} and is now {now.get(name)}" for name in changed)
    remedy = ANOTHER
    if FREE_IN_A_BRANCH.issuperset(changed):
        remedy = f"to branch from here, add --ckpt_path {start.path} and a new --run_dir"
    require(not changed, f"cannot resume from {start.path}: {listed}\nChange it back or, {remedy}")


def _fixed_options(config: dict[str, Any]) -> dict[str, Any]:
    options = {f"trainer.{name}": config["trainer"][name] for name in FIXED_IN_TRAINER}
    for name in FIXED:
        if config.get(name) is not None:
            options |= dict(_flatten(config[name], name))
    return options


def _flatten(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each option of a class, by its dotted name. An option that is itself a dict stays whole, so a new key shows."""
    if name == "model.optim" and value is None:
        value = asdict(OptimSettings()) | {"betas": list(OptimSettings.betas)}
    if isinstance(value, dict) and ("class_path" in value or name == "model.optim"):
        options = {key: inner for key, inner in value.items() if key not in ("init_args", "dict_kwargs")}
        for key, inner in (options | value.get("init_args", {}) | value.get("dict_kwargs", {})).items():
            yield from _flatten(inner, f"{name}.{key}")
    else:
        yield name, value


def _defaults(cls: type, prefix: str) -> dict[str, Any]:
    """The constructor's defaults, with those of the base classes that its `**kwargs` reach."""
    defaults = {}
    for base in reversed(cls.__mro__):
        for name, parameter in inspect.signature(base.__init__).parameters.items():  # type: ignore[misc]
            default = parameter.default
            defaults[f"{prefix}.{name}"] = list(default) if isinstance(default, tuple) else default
    return defaults
