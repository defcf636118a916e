"""The model card of an exported folder: its base, data, settings and scores, with no local path."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCardData, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from lm_lightning import storage
from lm_lightning.data import state
from lm_lightning.inference.tokens import tokenizer_of
from lm_lightning.models import LanguageModel

PLACEHOLDER = "OWNER/NAME"
"""Stands for the folder in the card's code, because its name on the Hub is not known yet."""
TRAINING = ("objective", "optimizer", "lr_scheduler", "seed_everything", "global_batch_size")
IN_OWN_FILES = ("config", "generation_config")
TEMPLATE_OPTION = re.compile(r"(data\.)?((\w+_)?column|template|delimiter)")
"""These options hold text, which may have a slash and is never a path."""


def hub_base(model: LanguageModel) -> str | None:
    """The Hub id of the model's base, if it came from there."""
    name = model.published_name()
    return name if name and _is_hub_model(name) else None


def _is_hub_model(name: str) -> bool:
    """A relative path looks like a Hub id, so only a model in the Hub's cache counts."""
    try:
        return isinstance(try_to_load_from_cache(name, "config.json"), str) and not Path(name).exists()
    except HFValidationError:
        return False


def without_paths(value: Any, datasets: Sequence[str] = ()) -> Any:
    """Cut each string that could be a path down to its last part, at any depth. Hub models and `datasets` stay."""
    if isinstance(value, dict):
        return {
            without_paths(key): item if TEMPLATE_OPTION.fullmatch(str(key)) else without_paths(item, datasets)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [without_paths(item, datasets) for item in value]
    if not isinstance(value, str) or value in datasets:
        return value
    *folders, last = re.split(r"[/\\]", value.rstrip("/\\"))
    return f"…/{last}" if folders and not _is_hub_model(value) else value


def write_card(
    model: LanguageModel, checkpoint: dict[str, Any], folder: Path, usage: list[str], *, is_adapter: bool = False
) -> None:
    """Write README.md. Only the checkpoint of a run knows the data and the scores."""
    config = checkpoint.get(storage.RUN, {}).get("config", {})
    datasets = _hub_datasets(checkpoint, config)
    metadata = ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        base_model=hub_base(model),
        datasets=datasets or None,
        tags=["lm_lightning"],
    )

    def options(values: dict[str, Any]) -> str:
        flat = storage.flatten(without_paths(values, datasets))
        return _block({key: value for key, value in flat.items() if value not in (None, "")})

    given = config.get("model", {}).get("init_args", {})
    start = given.get("init_from") or model.published_name()
    settings = {key: value for key, value in model.settings().items() if key not in IN_OWN_FILES}
    settings["lora"] = settings.get("lora") or given.get("lora")  # a merged model has forgotten them
    training = {key: config.get(key) for key in TRAINING}
    data = storage.flatten({"data": config.get("data")})
    data.pop("data.cache_dir", None)
    sections = {
        "Use": "```python\n" + "\n".join(usage) + "\n```",
        "Base": options({"started_from": start}) if start else "It has no pretrained base on record.",
        "Data": options(data) if config else "The export had no record of a training run.",
        "Scores": _scores(checkpoint),
        "Settings": options(
            {"model": {"class_path": model.class_path} | settings, "tokenizer": tokenizer_of(model).name} | training
        ),
    }
    title = "A LoRA adapter" if is_adapter else "A language model"
    parts = [f"---\n{metadata.to_yaml()}\n---", f"# {title} from lm_lightning"]
    parts += [f"## {heading}\n\n{text}" for heading, text in sections.items()]
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _hub_datasets(checkpoint: dict[str, Any], config: dict[str, Any]) -> list[str]:
    """The paths that the run read from the Hub. It pinned a commit for each of those sources, and for no other."""
    corpus, options = state.find(checkpoint), (config.get("data") or {}).get("init_args", {})
    if corpus is None:
        return []
    sources = zip(options.get("sources") or [options], corpus["sources"], strict=False)
    paths = [given.get("path") for given, read in sources if read["name"] in corpus["pins"]["commits"]]
    return list(dict.fromkeys(filter(None, paths)))


def _scores(checkpoint: dict[str, Any]) -> str:
    results = checkpoint.get(storage.KEY, {}).get("results", {})
    scores = {
        name: int(value) if float(value).is_integer() else float(f"{value:.5g}")
        for name, value in results.items()
        if name.startswith(("val/", "before/val/")) and "/position/" not in name
    }
    if not scores:
        return "The model has no scores on record."
    validated = checkpoint.get(storage.RUN, {}).get("validated_step")
    return (
        f"The weights are those of step {checkpoint['global_step']}. `val/` is the run's held-out data at step "
        f"{validated}, and `before/` is the same before training. Losses are in nats, and `bpb` is bits per byte.\n\n"
        + _block(scores)
    )


def _block(values: dict[str, Any]) -> str:
    """YAML in a fence that no value can close, so that a user's text is never read as Markdown or HTML."""
    text = yaml.safe_dump(values, allow_unicode=True, sort_keys=False, width=120)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"
