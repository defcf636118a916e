"""Load a `transformers` config, model and tokenizer from a Hub id or a folder, or build them from a dict."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from lm_lightning.errors import UserError, quietly, require
from lm_lightning.step.weights import tied_names
from lm_lightning.tokenization import Tokenizer
from lm_lightning.tokenization.loading import hub_file, load_model_tokenizer

log = logging.getLogger(__name__)

# Config keys that name code to import or a kernel to fetch.
ACTIVE_KEYS = {"auto_map", "custom_pipelines", "attn_implementation", "experts_implementation", "quantization_config"}


@contextmanager
def offline() -> Iterator[None]:
    """Turn on the Hub's offline mode, because some layers fetch a kernel or a vision backbone as they are built."""
    from huggingface_hub import constants

    was_offline, kernels = constants.HF_HUB_OFFLINE, os.environ.get("USE_HUB_KERNELS", "YES")
    constants.HF_HUB_OFFLINE, os.environ["USE_HUB_KERNELS"] = True, "NO"
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE, os.environ["USE_HUB_KERNELS"] = was_offline, kernels


def inert(value: Any) -> Any:
    """Remove from a stored config, at any depth, the keys that could make code run."""
    if isinstance(value, dict):
        return {k: inert(v) for k, v in value.items() if k not in ACTIVE_KEYS and not str(k).startswith("_")}
    return [inert(item) for item in value] if isinstance(value, list | tuple) else value


def locate(name: str) -> tuple[str, Path]:
    """Return the name as `transformers` takes it, and the path of its config.json."""
    folder = Path(name).expanduser()
    if folder.exists() or name.startswith((".", "/", "~")):
        require((folder / "config.json").is_file(), f"{name} is not a folder with a config.json: check --model.name")
        return str(folder), folder / "config.json"
    file = hub_file(name, "config.json", "model")
    if file is None:
        raise UserError(f"{name} has no config.json on the Hub, so it is no `transformers` model: check --model.name")
    return name, file


def read_config(name: str | None, changes: dict[str, Any], trust_remote_code: bool) -> Any:
    """Read the config of `name` and apply the changes. With no name, `changes` is the whole config."""
    source, file = locate(name) if name else ("", None)  # a wrong name fails before the slow import
    import transformers

    with quietly(f"The config of {name or 'the model'} cannot be used"):
        stored = transformers.PreTrainedConfig.get_config_dict(file)[0] if file else {}
        kind = stored.get("model_type") or changes.get("model_type") or ""
        require(kind, "The model's config has no model_type: give --model.name, or a model_type in --model.config")
        require(
            changes.get("model_type", kind) == kind,
            f"--model.config is of a {changes.get('model_type')} and {name} is a {kind}: pass --model.name null",
        )
        if trust_remote_code and "auto_map" in stored:
            cls: Any = type(transformers.AutoConfig.from_pretrained(source, trust_remote_code=True))
        else:
            is_known = kind in transformers.CONFIG_MAPPING
            require(
                is_known or "auto_map" not in stored,
                f"{name} comes with code of its own. If you trust it, pass --model.trust_remote_code true",
            )
            require(
                is_known and transformers.CONFIG_MAPPING[kind] in transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
                f"transformers {transformers.__version__} has no causal language model of the type {kind!r}",
            )
            cls = transformers.CONFIG_MAPPING[kind]
        # transformers accepts any misspelt key. A config that it wrote itself has its version, and needs no check.
        if "transformers_version" not in changes:
            for key in changes.keys() - stored.keys() - cls.attribute_map.keys():
                is_setting = key.startswith("rope_") or hasattr(cls, key) or hasattr(cls(), key)
                require(is_setting, f"--model.config: a {kind} has no setting {key!r}")
        config = cls.from_dict(stored | changes, name_or_path=source)
    require(
        not getattr(config, "quantization_config", None),
        f"{name} is quantised, and cannot be trained or stored here: give --model.name the unquantised model",
    )
    if hasattr(config, "rescale_every"):  # RWKV would rescale its weights at each switch between training and eval
        config.rescale_every = 0
    return config


def context_length(hf_config: Any) -> int | None:
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    lengths = [getattr(hf_config.get_text_config(), name, None) for name in names]
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def fresh_model(config: Any, **options: Any) -> Any:
    from transformers import AutoModelForCausalLM

    with quietly(f"A {config.model_type} cannot be built with these settings"):
        return AutoModelForCausalLM.from_config(config, **options)


def trained_model(config: Any, **options: Any) -> Any:
    """Load the weights. The local cache is tried first, so that a machine with no network does not wait."""
    from transformers import AutoModelForCausalLM

    name = config.name_or_path
    loaded: Any = None
    options |= {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with quietly(f"The weights of {name} cannot be loaded"):
        if not Path(name).is_dir():
            with suppress(OSError):
                loaded = AutoModelForCausalLM.from_pretrained(name, local_files_only=True, **options)
            if loaded is None:
                log.info(f"Downloading {name}")
        loaded = loaded or AutoModelForCausalLM.from_pretrained(name, **options)
    model, report = loaded
    lacking = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
    if lacking:  # the library would fill them at random
        raise UserError(
            f"{name} has no weights that fit {lacking[0]} ({len(lacking)} such tensors). "
            "Check --model.name and --model.config, or pass --model.fresh_weights true"
        )
    # A config may claim a tie that the weights lack. A model that is rebuilt from it would then tie them.
    if not tied_names(model.state_dict()):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def own_tokenizer(config: Any, trust_remote_code: bool, new_tokens: list[str] | None) -> Tokenizer:
    """The tokenizer that comes with the model. Each of `new_tokens` is one token, with the first id that is free."""
    name, rows = config.name_or_path, config.get_text_config().vocab_size
    with quietly(f"The tokenizer of {name} cannot be read"):
        tokenizer = load_model_tokenizer(name, rows, trust_remote_code)
        if not new_tokens:
            return tokenizer
        require(all(token.strip() for token in new_tokens), "--model.new_tokens has a blank token")
        library = tokenizer.as_transformers
        for token in new_tokens:
            if token not in library.get_added_vocab():
                library.add_tokens([token], special_tokens=token.startswith("<|") and token.endswith("|>"))
        with TemporaryDirectory() as folder:
            library.save_pretrained(folder)
            extended = load_model_tokenizer(folder, max(rows, len(library)), trust_remote_code=False)
    extended.name, extended.new_tokens = tokenizer.name, new_tokens
    return extended


@torch.no_grad()
def grow(network: Any, vocab_size: int) -> None:
    """Give the embedding and the head rows for new ids. Each starts as the mean row, so its logit is average."""
    known = network.get_input_embeddings().num_embeddings
    if vocab_size > known:
        network.resize_token_embeddings(vocab_size, mean_resizing=False)
        for table in (network.get_input_embeddings(), network.get_output_embeddings()):
            for parameter in table.parameters():
                parameter[known:] = parameter[:known].mean(0)
