"""From a Hub id, a folder or a dict to a `transformers` config and model, quietly and with short errors."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from lm_lightning.errors import UserError, require
from lm_lightning.tokenization.hub import hub_file

log = logging.getLogger(__name__)

# Config keys that name code to import or a kernel to fetch.
ACTIVE_KEYS = {"auto_map", "custom_pipelines", "attn_implementation", "experts_implementation", "quantization_config"}


@contextmanager
def quietly(problem: str) -> Iterator[None]:
    """Hold back the library's notices and progress bars, and shorten its errors, which are of every type."""
    from transformers.utils import logging as notices

    with ExitStack() as restore:
        restore.callback(notices.set_verbosity, notices.get_verbosity())
        notices.set_verbosity(notices.CRITICAL)
        if notices.is_progress_bar_enabled():
            restore.callback(notices.enable_progress_bar)
            notices.disable_progress_bar()
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{problem}: {' '.join(str(error).split())[:300] or type(error).__name__}") from error


@contextmanager
def offline() -> Iterator[None]:
    """Some layers fetch a kernel or a vision backbone from the Hub as they are built."""
    with (
        mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"),
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
    ):
        yield


def inert(value: Any) -> Any:
    """A stored config without the keys, at any depth, that could make code run."""
    if isinstance(value, dict):
        return {k: inert(v) for k, v in value.items() if k not in ACTIVE_KEYS and not str(k).startswith("_")}
    return [inert(item) for item in value] if isinstance(value, list | tuple) else value


def locate(name: str) -> tuple[str, Path]:
    """The name as `transformers` takes it, and its config.json."""
    folder = Path(name).expanduser()
    if folder.exists() or name.startswith((".", "/", "~")):
        require((folder / "config.json").is_file(), f"{name} is not a folder with a config.json: check --model.name")
        return str(folder), folder / "config.json"

    from huggingface_hub import errors

    try:
        file = hub_file(name, "config.json")
    except UserError as error:  # worded for a tokenizer
        if isinstance(error.__context__, errors.GatedRepoError):
            raise
        if isinstance(error.__context__, errors.RepositoryNotFoundError | errors.HFValidationError):
            raise UserError(
                f"There is no model {name!r}, on disk or on the Hub (a private one needs `hf auth login`): "
                "check --model.name"
            ) from None
        reason = str(error.__context__).partition("\n")[0][:120]
        raise UserError(
            f"Cannot fetch {name} from the Hub ({reason}). Check the network, or give --model.name a local folder."
        ) from error
    if file is None:
        raise UserError(f"{name} has no config.json on the Hub, so it is no `transformers` model: check --model.name")
    return name, file


def read_config(name: str | None, changes: dict[str, Any], trust_remote_code: bool) -> Any:
    """The config of `name` with the changes, or with no name the config that the changes spell out."""
    source, file = locate(name) if name else ("", None)  # before the long import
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
            plain = transformers.AutoConfig.from_pretrained(source, trust_remote_code=True)
        else:
            known = kind in transformers.CONFIG_MAPPING
            require(
                known or "auto_map" not in stored,
                f"{name} comes with code of its own. If you trust it, pass --model.trust_remote_code true",
            )
            require(
                known and transformers.CONFIG_MAPPING[kind] in transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
                f"transformers {transformers.__version__} has no causal language model of the type {kind!r}",
            )
            plain = transformers.CONFIG_MAPPING[kind]
        cls = plain if isinstance(plain, type) else type(plain)
        if "transformers_version" not in changes:  # typed by hand; the library keeps a misspelt key without a word
            for key in changes.keys() - stored.keys() - cls.attribute_map.keys():  # type: ignore[attr-defined]
                known = key.startswith("rope_") or hasattr(plain, key) or hasattr(cls(), key)
                require(known, f"--model.config: a {kind} has no setting {key!r}")
        config = cls.from_dict(stored | changes, name_or_path=source)  # type: ignore[attr-defined]
    require(
        not getattr(config, "quantization_config", None),
        f"{name} is quantised, and cannot be trained or stored here: give --model.name the unquantised model",
    )
    if hasattr(config, "rescale_every"):  # would rewrite the weights on every change between training and eval mode
        config.rescale_every = 0
    return config


def fresh_model(config: Any, **options: Any) -> Any:
    from transformers import AutoModelForCausalLM

    with quietly(f"A {config.model_type} cannot be built with these settings"):
        return AutoModelForCausalLM.from_config(config, **options)


def trained_model(config: Any, **options: Any) -> Any:
    """From the local cache if it is there, so that a machine with no network does not wait for one."""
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
    return model
