"""Write a model's LoRA adapters as `peft` stores them, and check that they fit their base."""

import copy
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from lm_lightning.errors import UserError, require
from lm_lightning.hf.card import PLACEHOLDER, hub_base, write_card
from lm_lightning.hf.config import generation_config
from lm_lightning.hf.folder import distance, filling, predictions
from lm_lightning.hf.tokenizer import write_tokenizer
from lm_lightning.inference.tokens import tokenizer_of
from lm_lightning.models import LanguageModel
from lm_lightning.step.lora import Adapters

log = logging.getLogger(__name__)


def export_adapter(
    model: LanguageModel, folder: str | Path, dtype: torch.dtype | None = None, checkpoint: dict[str, Any] | None = None
) -> None:
    """Write only the LoRA adapters, with the tokenizer, its chat template, the end tokens and a model card."""
    import peft

    adapters, name = model.adapters, model.published_name()
    if adapters is None:
        raise UserError("this model was trained without LoRA, so it has no adapter: leave out --adapter")
    require(
        name or not model.transformers_model(),
        "this adapter's base is not a published model: export it without --adapter",
    )
    with filling(Path(folder)) as partial:
        task = "CAUSAL_LM" if name else None
        config = replace(adapters.config, inference_mode=True, task_type=task, base_model_name_or_path=None)
        config.save_pretrained(str(partial))
        weights = peft.get_peft_model_state_dict(adapters.root, save_embedding_layers=False)
        named = {f"base_model.model.{key}": tensor.to("cpu", dtype, copy=True) for key, tensor in weights.items()}
        save_file(named, partial / "adapter_model.safetensors", {"format": "pt"})
        generation_config(model).to_json_file(partial / "generation_config.json")
        write_tokenizer(tokenizer_of(model), partial, for_stock_model=bool(name))
        _check(model, adapters, partial)
        base = hub_base(model)  # only now, because the check has fetched it
        replace(config, base_model_name_or_path=base).save_pretrained(str(partial))
        write_card(model, checkpoint or {}, partial, _usage(model, base or "BASE_FOLDER", PLACEHOLDER), is_adapter=True)
    if name:
        _warn_of_limits(model, adapters)
    lines = _usage(model, name, str(folder))
    log.info(f"Wrote and checked the adapter in {folder}. To load it:\n\n    " + "\n    ".join(lines))


@torch.no_grad()
def _check(model: LanguageModel, adapters: Adapters, folder: Path) -> None:
    """Load the adapter onto a clean base, and require the model's own predictions."""
    import peft

    ids, expected = predictions(model)
    if name := model.published_name():
        from lm_lightning.models.pretrained import loading  # late, because a fork may have deleted that architecture

        trusted = model.transformers_model().is_remote_code()
        config = loading.read_config(name, {}, trusted)
        base = loading.trained_model(config, dtype=adapters.dtype, trust_remote_code=trusted)
        loading.grow(base, model.vocab_size)
        logits = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")(input_ids=ids).logits
    else:
        base = copy.deepcopy(model).cpu().eval()
        base.merge_adapters(keep_updates=False)
        logits = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")(ids)
    if model.lora and model.lora.base == "nf4":
        log.warning("This adapter was trained on a 4-bit base. On the exact one it answers a little differently.")
        return
    require(
        distance(logits, expected) < 0.1,
        f"on {name or 'its base'}, the adapter does not predict what the checkpoint does, so it was trained on other "
        "weights: export it without --adapter",
    )


def _warn_of_limits(model: LanguageModel, adapters: Adapters) -> None:
    if generation_config(model).eos_token_id != model.transformers_model().generation_config.eos_token_id:
        log.warning(
            "The base model has other end tokens than this chat template, and transformers ignores an adapter's "
            "generation_config.json. Set it as below, or the answers will not stop."
        )
    if adapters.config.trainable_token_indices:
        log.warning(
            "This adapter also holds trained rows of the embedding, so only peft can load it. "
            "For llama.cpp, Ollama or vLLM, export without --adapter: that writes the merged model."
        )


def _usage(model: LanguageModel, base: str | None, folder: str) -> list[str]:
    """The lines of Python that load the adapter. `base` names the pretrained model, if it has one."""
    lines = ["import lm_lightning, peft", "base = lm_lightning.load(CKPT)  # the checkpoint of --model.init_from"]
    if model.published_name():
        lines = ["import peft, transformers", f"base = transformers.AutoModelForCausalLM.from_pretrained({base!r})"]
        if model.new_token_ids():
            lines.append(f"base.resize_token_embeddings({model.vocab_size})")
        lines.append(f"base.generation_config = transformers.GenerationConfig.from_pretrained({folder!r})")
    return [*lines, f"model = peft.PeftModel.from_pretrained(base, {folder!r})"]
