"""Repeat a config's settings under the keys of `transformers` 4, which llama.cpp's converter and Ollama read.

Those readers ignore `rope_parameters`, and would use a rotary base of 10,000 with no scaling.
"""

import copy
import json
import logging
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

log = logging.getLogger(__name__)

Settings = dict[str, Any]


def add_older_keys(config: PreTrainedConfig, folder: Path) -> None:
    """Rewrite the `config.json` that `config` was saved to."""
    file = folder / "config.json"
    settings = _with_older_keys(config, json.loads(file.read_bytes()))
    file.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _with_older_keys(config: PreTrainedConfig, settings: Settings) -> Settings:
    for name in config.sub_configs:
        if settings.get(name):
            settings[name] = _with_older_keys(getattr(config, name), settings[name])
    if "dtype" in settings:
        settings["torch_dtype"] = settings["dtype"]
    if not settings.get("rope_parameters"):
        return settings

    # Version 5 still reads each family's older keys, so it can tell which spelling describes this model.
    newer = config.to_dict()
    others = {key: value for key, value in newer.items() if key != "rope_parameters"}
    wanted = _without_type(config.rope_parameters)
    for keys in _older_spellings(settings):
        if wanted == _rotary_settings(config, keys | others) == _rotary_settings(config, keys | newer):
            return keys | settings
    log.warning(
        "This model's rope_parameters have no older spelling, and transformers 4 and Ollama may ignore them. "
        "Load it with transformers 5."
    )
    return settings


def _older_spellings(settings: Settings) -> list[Settings]:
    """The usual keys, and then those of GPT-NeoX."""
    parameters = settings["rope_parameters"]
    scaling = dict(parameters.get("full_attention") or parameters)  # some models have a set for each kind of layer
    keys = {name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling}
    if parameters.get("sliding_attention"):
        keys["rope_local_base_freq"] = parameters["sliding_attention"].get("rope_theta")

    kind = scaling.pop("rope_type", "default")
    if kind == "longrope":  # version 4 refuses other fields beside Phi-3's type and its two lists of factors
        keys["rope_scaling"] = {name: value for name, value in scaling.items() if name not in settings} | {"type": kind}
    elif kind != "default":
        keys["rope_scaling"] = scaling | {"type": kind, "rope_type": kind}  # readers differ in which they look for
    neox = {"rotary_emb_base": keys.get("rope_theta"), "rotary_pct": keys.get("partial_rotary_factor")}
    return [keys, keys | neox]


def _rotary_settings(config: PreTrainedConfig, settings: Settings) -> Settings | None:
    """The `rope_parameters` that `transformers` makes of the settings, or None if it refuses them."""
    try:
        return _without_type(type(config)(**copy.deepcopy(settings)).rope_parameters)
    except Exception:  # each family raises its own kinds of error
        return None


def _without_type(value: Any) -> Any:
    """`type` only repeats `rope_type`."""
    if isinstance(value, dict):
        return {key: _without_type(item) for key, item in value.items() if key != "type"}
    return value
