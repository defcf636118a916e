"""The model card of an exported folder: its base, data, settings and scores, with no local path."""

import re
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCardData, try_to_load_from_cache

from lm_lightning import storage
from lm_lightning.data import state
from lm_lightning.inference.tokens import tokenizer_of
from lm_lightning.models import LanguageModel

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w([\w.-]*\w)?", re.ASCII)
PLACEHOLDER = "OWNER/NAME"
"""Stands for the folder in the card's code, because its name on the Hub is not known yet."""
TRAINING = ("objective", "optimizer", "lr_scheduler", "seed_everything", "global_batch_size")
LEFT_OUT = ("cache_dir", "config", "generation_config")
"""Of the model's settings, the last two have files of their own."""


def hub_base(model: LanguageModel) -> str | None:
    """The Hub id of the model's base. A relative path looks like an id, so only one in the Hub's cache counts."""
    name = model.published_name()
    if not name or not HUB_ID.fullmatch(name) or "--" in name or ".." in name or Path(name).exists():
        return None
    return name if isinstance(try_to_load_from_cache(name, "config.json"), str) else None


def without_paths(value: Any, hub_ids: list[str]) -> Any:
    """Cut each string that could be a path down to its last part, at any depth."""
    if isinstance(value, dict):
        return {without_paths(key, hub_ids): without_paths(item, hub_ids) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(item, hub_ids) for item in value]
    if not isinstance(value, str) or value in hub_ids:
        return value
    *folders, last = re.split(r"[/\\]", value.rstrip("/\\"))
    return f"…/{last}" if folders else last


def write_card(
    model: LanguageModel, checkpoint: dict[str, Any], folder: Path, usage: list[str], *, is_adapter: bool = False
) -> None:
    """Write README.md. Only the checkpoint of a run knows the data and the scores."""
    config = checkpoint.get(storage.RUN, {}).get("config", {})
    base, datasets = hub_base(model), _hub_datasets(checkpoint, config)
    hub_ids = [*datasets, *filter(None, [base])]
    metadata = ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        base_model=base,
        datasets=datasets or None,
        tags=["lm_lightning"],
    )

    def options(values: dict[str, Any]) -> str:
        flat = storage.flatten(without_paths(values, hub_ids))
        return _block({key: value for key, value in flat.items() if value not in (None, "")})

    start = config.get("model", {}).get("init_args", {}).get("init_from") or model.published_name()
    settings = {key: value for key, value in model.settings().items() if key not in LEFT_OUT}
    settings |= config.get("model", {}).get("init_args", {})  # a merged model has forgotten its LoRA settings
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
