"""Write a model's LoRA adapters as `peft` stores them, and check that they fit their base."""

import copy
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from lm_lightning.errors import require
from lm_lightning.models import Pretrained
from lm_lightning.models.pretrained.network import is_remote, read_config, trained_model
from lm_lightning.models.pretrained.tokens import grow

log = logging.getLogger(__name__)


def write_adapter(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    import peft

    adapters, is_pretrained = model.adapters, isinstance(model, Pretrained)
    config = replace(
        adapters.config,
        inference_mode=True,
        task_type="CAUSAL_LM" if is_pretrained else None,
        base_model_name_or_path=model.hparams["name"] if is_pretrained else None,
    )
    config.save_pretrained(folder)
    weights = peft.get_peft_model_state_dict(adapters.root, save_embedding_layers=False)
    named = {f"base_model.model.{name}": tensor.to("cpu", dtype, copy=True) for name, tensor in weights.items()}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})


@torch.no_grad()
def check_adapter(model: Any, folder: Path) -> None:
    """Load the adapter onto a clean base, and require the model's own predictions."""
    import peft

    ids = torch.arange(min(model.seq_len, 8))[None] % model.vocab_size
    dtype, expected = model.adapters.dtype, model(ids.to(model.device)).float().cpu()
    if isinstance(model, Pretrained):
        name, trusted = model.hparams["name"], is_remote(model.network)
        require(model.has_own_tokenizer, "this adapter's base is not a published model: export it without --adapter")
        base = trained_model(read_config(name, {}, trusted), dtype=dtype, trust_remote_code=trusted)
        grow(base, model.vocab_size)
        found = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")(input_ids=ids).logits
    else:
        name, base = "its base", copy.deepcopy(model).cpu()
        base.adapters.remove(merge=False)
        found = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")(ids)
    if model.lora.base == "nf4":
        log.warning("This adapter was trained on a 4-bit base. On the exact one it answers a little differently.")
        return
    require(
        (found.float().softmax(-1) - expected.softmax(-1)).abs().sum(-1).mean() < 0.1,
        f"on {name}, the adapter does not predict what the checkpoint does, so it was trained on other weights: "
        "export it without --adapter",
    )


def has_token_rows(model: Any) -> bool:
    return bool(model.adapters.config.trainable_token_indices)


def usage(model: Any, folder: Path) -> str:
    """The lines of Python that load the adapter."""
    if isinstance(model, Pretrained):
        lines = [
            "import peft, transformers",
            f"base = transformers.AutoModelForCausalLM.from_pretrained({model.hparams['name']!r})",
        ]
        lines += [f"base.resize_token_embeddings({model.vocab_size})"] * bool(model.hparams.get("new_tokens"))
        lines += [f"base.generation_config = transformers.GenerationConfig.from_pretrained({str(folder)!r})"]
    else:
        lines = ["import lm_lightning, peft", "base = lm_lightning.load(CKPT)  # the checkpoint of --model.init_from"]
    return "\n".join(
        f"    {line}" for line in [*lines, f"model = peft.PeftModel.from_pretrained(base, {str(folder)!r})"]
    )
