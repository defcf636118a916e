"""Write a model and its tokenizer as a `transformers` folder, and check that the folder loads."""

import copy
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from lm_lightning.errors import require
from lm_lightning.hf import adapter, native
from lm_lightning.hf.config import add_older_keys
from lm_lightning.hf.model import LmLightningConfig, LmLightningForCausalLM
from lm_lightning.hf.tokenizer import LmLightningTokenizer
from lm_lightning.inference.decoder import context_window
from lm_lightning.inference.tokens import banned_ids, start_id, stop_ids, tokenizer_of
from lm_lightning.models import GPT, LanguageModel, Pretrained
from lm_lightning.models.pretrained.network import is_remote, quietly
from lm_lightning.step import lora
from lm_lightning.tokenization.auto import unpack
from lm_lightning.tokenization.chat import ChatTemplate

log = logging.getLogger(__name__)

PROBE = "IT'S the (first) of 1000 words:\n\n    cafe\u0301, 世界.\n"


def export(model: LanguageModel, folder: str | Path) -> None:
    """Write the weights, config and tokenizer into a new or empty folder. A `Pretrained` keeps its own class.

    LoRA adapters are merged into a copy. A `GPT` is written as a Llama or a Qwen3 if its options allow that.
    The files are loaded again and compared with the model. If anything fails, the folder is left empty.
    """
    folder = Path(folder)
    with _filling(folder) as partial:
        if model.adapters:
            model = copy.deepcopy(model)
            lora.merge(model)
        obstacles = native.obstacles(model) if type(model) is GPT else None
        if isinstance(model, Pretrained):
            network = model.network
        else:
            network = native.as_native(model) if obstacles == [] else _wrap(model)
        is_stock = not isinstance(network, LmLightningForCausalLM)
        _write_model(model, network, partial)
        tokenizer = _write_tokenizer(model, partial, is_stock)
        _check_model(model, network, partial)
        automatic = _auto_tokenizer_agrees(tokenizer, partial)

    if obstacles:
        log.info(f"To export as a Llama or Qwen3, for vLLM and llama.cpp, train a GPT with {', '.join(obstacles)}.")
    ours = isinstance(tokenizer, LmLightningTokenizer)
    loader = "transformers.AutoTokenizer"
    if not automatic:
        loader = "lm_lightning.hf.LmLightningTokenizer" if ours else "transformers.PreTrainedTokenizerFast"
        log.warning(
            f"AutoTokenizer gives every {network.config.model_type} model the same kind of tokenizer, and "
            f"would give this one wrong ids: load it with {loader}"
        )
    option = ""
    if isinstance(model, Pretrained):
        option = ", trust_remote_code=True" if is_remote(network) else ""
    elif not model.class_path.startswith("lm_lightning.models."):
        option = f", model={model.class_path!r}"
    hint = " (--dtype bfloat16 halves its size)" if network.dtype == torch.float32 else ""
    log.info(
        f"Wrote and checked {folder}, in {str(network.dtype).removeprefix('torch.')}{hint}. To load it:\n\n"
        f"    import {'' if is_stock and not ours else 'lm_lightning.hf, '}transformers\n"
        f"    model = transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r}{option})\n"
        f"    tokenizer = {loader}.from_pretrained({str(folder)!r})"
    )


def export_adapter(model: LanguageModel, folder: str | Path, dtype: torch.dtype | None = None) -> None:
    """Write only the LoRA adapters, with the tokenizer, its chat template and the end tokens."""
    require(model.adapters, "this model was trained without LoRA, so it has no adapter: leave out --adapter")
    folder = Path(folder)
    with _filling(folder) as partial:
        adapter.write_adapter(model, partial, dtype)
        original = model.network.generation_config if isinstance(model, Pretrained) else GenerationConfig()
        (generation := _generation_config(model, original)).to_json_file(partial / "generation_config.json")
        _write_tokenizer(model, partial, isinstance(model, Pretrained))
        adapter.check_adapter(model, partial)
    if isinstance(model, Pretrained) and generation.eos_token_id != original.eos_token_id:
        log.warning(
            "The base model has other end tokens than this chat template, and transformers ignores an adapter's "
            "generation_config.json. Set it as below, or the answers will not stop."
        )
    if isinstance(model, Pretrained) and adapter.has_token_rows(model):
        log.warning(
            "This adapter also holds trained rows of the embedding, so only peft can load it. "
            "For llama.cpp, Ollama or vLLM, export without --adapter: that writes the merged model."
        )
    log.info(f"Wrote and checked the adapter in {folder}. To load it:\n\n{adapter.usage(model, folder)}")


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, whose files move to `folder` if all goes well."""
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} already exists and is not an empty folder: remove it, or give another --output",
    )
    with quietly(f"cannot export to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=folder) as name:
            yield (partial := Path(name))
            mode = (partial / "generation_config.json").stat().st_mode  # safetensors lets only its owner read a file
            for file in list(partial.iterdir()):
                if file.is_file():
                    file.chmod(mode)
                file.rename(folder / file.name)


def _wrap(model: LanguageModel) -> LmLightningForCausalLM:
    config = LmLightningConfig(
        description={key: value for key, value in model.description().items() if key != "tokenizer"},
        vocab_size=model.vocab_size,
        max_position_embeddings=context_window(model),
        eos_token_id=tokenizer_of(model).eos_id,
        pad_token_id=tokenizer_of(model).eos_id,
    )
    return LmLightningForCausalLM(config, model)


def _generation_config(model: LanguageModel, original: GenerationConfig) -> GenerationConfig:
    generation = copy.deepcopy(original)
    if (stops := stop_ids(model)) != [original.eos_token_id]:
        generation.eos_token_id = stops or None
    if not (isinstance(model, Pretrained) and model.has_own_tokenizer):
        eos = tokenizer_of(model).eos_id
        generation = GenerationConfig(
            bos_token_id=None if eos is None else start_id(model),
            eos_token_id=stops if len(stops) > 1 else eos,
            pad_token_id=eos,
            suppress_tokens=banned_ids(model) or None,
        )
    return generation


def _write_model(model: LanguageModel, network: Any, folder: Path) -> None:
    original = network.generation_config
    generation = _generation_config(model, original)
    # `save_pretrained` refuses generation configs that published models have, such as a temperature with no do_sample.
    network.generation_config = GenerationConfig()
    try:
        network.save_pretrained(folder)
    finally:
        network.generation_config = original
    add_older_keys(network.config, folder)
    generation.to_json_file(folder / "generation_config.json")


def _write_tokenizer(model: LanguageModel, folder: Path, is_stock: bool) -> Any:
    """Write the tokenizer's files, and return it as a `transformers` object: a stock one, if it can and should be."""
    ours = tokenizer_of(model)
    tokenizer = ours.as_transformers if is_stock or ours.chat_template else None
    if tokenizer is None:
        tokenizer = LmLightningTokenizer(ours, split_special_tokens=not ours.chat_template)
    tokenizer.save_pretrained(folder)
    if ours.archive and not isinstance(tokenizer, LmLightningTokenizer):
        unpack(ours.archive, folder)  # for tokenizer.model, which `save_pretrained` leaves out

    # Use the spellings that transformers 4 also accepts, because llama.cpp's converter pins that version.
    file = folder / "tokenizer_config.json"
    config = json.loads(file.read_bytes())
    if config["tokenizer_class"] == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if ours.chat_template:
        shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)  # the one template holds any variant
        (folder / "chat_template.jinja").write_text(ours.chat_template, encoding="utf-8", newline="")
        config["chat_template"] = ours.chat_template  # for tools that do not read that file
        for end in ChatTemplate(ours).stop_ids[:1]:  # some tools stop only at the tokenizer's own end token
            config["eos_token"] = tokenizer.convert_ids_to_tokens(end)
    file.write_text(json.dumps(config, indent=2) + "\n")
    return tokenizer


@torch.no_grad()
def _check_model(model: LanguageModel, network: Any, folder: Path) -> None:
    """Load the folder, and require the model's own weights and logits."""
    ids = torch.arange(min(model.seq_len, 8))[None] % model.vocab_size
    training = model.training
    expected = model.eval()(ids.to(model.device)).float().cpu()
    model.train(training)
    require(
        not expected.softmax(-1).isnan().any(),
        f"the model's logits are not finite in {network.dtype}: its training diverged, or it needs a wider --dtype",
    )

    is_wrapped = isinstance(network, LmLightningForCausalLM)
    options = {"model": type(model)} if is_wrapped else {"trust_remote_code": is_remote(network)}
    result: Any = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    loaded, report = result
    written = loaded.state_dict()
    wrong = sorted(report["missing_keys"]) or [
        name for name, own in network.state_dict().items() if not torch.equal(written[name].to(own), own)
    ]
    require(
        not wrong, f"the exported folder does not load with the model's own {''.join(wrong[:1])}, so it was removed"
    )
    found = loaded(input_ids=ids).logits.float()
    rounding = 1e-3 if network.dtype == torch.float32 else 0.25  # 16-bit kernels differ between devices
    require(
        (found.softmax(-1) - expected.softmax(-1)).abs().sum(-1).mean() < rounding,
        "the exported folder loads, but does not predict what the model does, so it was removed",
    )


def _auto_tokenizer_agrees(tokenizer: Any, folder: Path) -> bool:
    """For some families, AutoTokenizer picks the class by the model's type and ignores the one that is named."""
    try:
        found = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except ValueError:
        return False
    if isinstance(tokenizer, LmLightningTokenizer):
        return isinstance(found, LmLightningTokenizer)
    return found.encode(PROBE) == tokenizer.encode(PROBE)
