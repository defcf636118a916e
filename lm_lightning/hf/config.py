"""Write the `config.json` and `generation_config.json` of an export."""

import copy
import json
import logging
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from lm_lightning.inference.tokens import banned_ids, start_id, stop_ids, tokenizer_of
from lm_lightning.models import LanguageModel

log = logging.getLogger(__name__)

Settings = dict[str, Any]


def generation_config(model: LanguageModel) -> GenerationConfig:
    """The settings with which `transformers` starts and stops a text as our own decoding does."""
    stops, eos = stop_ids(model), tokenizer_of(model).eos_id
    if model.published_name():
        generation = copy.deepcopy(model.transformers_model().generation_config)
        if stops != [generation.eos_token_id]:
            generation.eos_token_id = stops or None
        return generation
    return GenerationConfig(
        bos_token_id=None if eos is None else start_id(model),
        eos_token_id=stops if len(stops) > 1 else eos,
        pad_token_id=eos,
        suppress_tokens=banned_ids(model) or None,
    )


def add_older_keys(config: PreTrainedConfig, folder: Path) -> None:
    """Repeat the saved config's settings under the keys of `transformers` 4.

    Ollama and llama.cpp's converter ignore `rope_parameters`, and would use a rotary base of 10,000 with no scaling.
    """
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

    # transformers 5 still reads the older keys. The right spelling is the one from which it gets the same settings.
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
