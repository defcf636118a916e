"""Write a Llama or a Qwen as one GGUF file, which llama.cpp runs."""

import copy
import logging
import shlex
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from lm_lightning import storage
from lm_lightning.errors import first_few, import_extra, require
from lm_lightning.hf import native
from lm_lightning.hf.gguf_tokenizer import add_tokenizer, refuse_unless
from lm_lightning.inference.decoder import context_window
from lm_lightning.models import LanguageModel

log = logging.getLogger(__name__)

FAMILIES = ("llama", "qwen2", "qwen3")  # transformers and llama.cpp use the same names
TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "q8_0": "Q8_0"}
Q8_BLOCK = 32


def export_gguf(model: LanguageModel, path: str | Path, dtype: str | None = None) -> None:
    """Write the weights, tokenizer and chat template into a new file. LoRA adapters are merged into a copy.

    `dtype` is float32, bfloat16, float16 or q8_0, and by default the model's own. Vectors stay in float32.
    """
    gguf, path = import_extra("gguf", "gguf"), Path(path)
    require_new(path)
    if model.adapters:
        model = copy.deepcopy(model)
        model.merge_adapters()
    network = _network(model)
    dtype = dtype or str(network.dtype).removeprefix("torch.")
    require(dtype in TYPES, f"a GGUF file's dtype is one of {', '.join(TYPES)}, not {dtype}")

    writer = gguf.GGUFWriter(None, network.config.model_type)
    writer.add_name(path.stem)
    add_tokenizer(writer, model)
    _add_sizes(writer, model, network)
    _add_weights(writer, network, dtype)
    with storage.replacing(path) as file:
        try:
            writer.write_header_to_file(Path(file.name))  # the writer takes only a path
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
    log.info(
        f"Wrote {path}, {path.stat().st_size / 1e6:,.1f} MB in {dtype}. To serve it:\n\n"
        f"    llama-server --model {shlex.quote(str(path))}"
    )


def require_new(path: Path) -> None:
    require(not (path.exists() or path.is_symlink()), f"{path} already exists: remove it, or give another --output")


def check_config(config: PreTrainedConfig) -> None:
    """Refuse a model that llama.cpp would compute differently from a file of ours."""
    family = config.model_type
    refuse_unless(family in FAMILIES, f"this model is a {family}, and only {', '.join(FAMILIES)} can be written")
    settings = config.to_dict()
    rope = settings["rope_parameters"]
    scalings = ("default", "linear", "llama3") if family == "llama" else ("default", "linear")
    usual_head = config.hidden_size // config.num_attention_heads
    is_sliding = "sliding_attention" in (settings.get("layer_types") or ())
    unusual = {
        f"the activation {config.hidden_act}": config.hidden_act not in ("silu", "swish"),
        f"{rope['rope_type']} rotary scaling": rope["rope_type"] not in scalings,
        "partly rotated heads": rope.get("partial_rotary_factor", 1) != 1,
        "a sliding window": is_sliding or (family == "llama" and settings.get("sliding_window")),
        "attention biases": family == "qwen3" and config.attention_bias,
        "its own head_dim": family == "qwen2" and settings.get("head_dim", usual_head) != usual_head,
    }
    found = [name for name, is_present in unusual.items() if is_present]
    refuse_unless(not found, f"this {family} has {' and '.join(found)}, which the file would lose")


def _network(model: LanguageModel) -> Any:
    """The model as a `transformers` Llama or Qwen."""
    if network := model.transformers_model():
        refuse_unless(not network.is_remote_code(), "this model runs code of its own")
        check_config(network.config)
        return network
    refuse_unless(
        model.class_path == "lm_lightning.models.GPT",
        f"this model is a {type(model).__name__}, and only a GPT, a Llama or a Qwen can be written",
    )
    obstacles = native.obstacles(model)
    refuse_unless(not obstacles, f"llama.cpp runs this GPT only if it is trained with {', '.join(obstacles)}")
    return native.as_native(model)


def _add_sizes(writer: Any, model: LanguageModel, network: Any) -> None:
    config, head_dim = network.config, network.model.layers[0].self_attn.head_dim
    writer.add_vocab_size(model.vocab_size)
    writer.add_context_length(context_window(model))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    rope = config.rope_parameters
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(import_extra("gguf", "gguf").RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "llama3":  # llama.cpp takes a divisor for each frequency
        unscaled = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        writer.add_tensor("rope_freqs.weight", (unscaled / network.model.rotary_emb.inv_freq.cpu()).numpy())


def _add_weights(writer: Any, network: Any, dtype: str) -> None:
    gguf, config = import_extra("gguf", "gguf"), network.config
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "float32" else f"MOSTLY_{TYPES[dtype]}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    weights, unquantised = network.state_dict(), []
    if torch.equal(weights["lm_head.weight"], weights["model.embed_tokens.weight"]):
        del weights["lm_head.weight"]  # llama.cpp then uses the embedding

    for name, tensor in weights.items():
        if config.model_type == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            tensor = _interleaved(tensor, network.model.layers[0].self_attn.head_dim)
        kind = TYPES[dtype] if tensor.ndim > 1 else "F32"
        if kind == "Q8_0" and tensor.shape[1] % Q8_BLOCK:
            kind = "F16"
            unquantised.append(name)
        tensor = tensor.to("cpu", torch.float32)
        require(
            tensor.abs().max() <= torch.finfo(torch.float16 if kind in ("F16", "Q8_0") else torch.float32).max,
            f"{name} is not finite in {dtype}: the training diverged, or the model needs a wider --dtype",
        )
        stored = gguf.GGMLQuantizationType[kind]
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(theirs, gguf.quantize(tensor.numpy(), stored), raw_dtype=stored)
    if unquantised:
        log.warning(
            f"Q8_0 needs widths that are multiples of {Q8_BLOCK}, so float16 holds {first_few(unquantised, 2)}."
        )


def _interleaved(rows: Tensor, head_dim: int) -> Tensor:
    """transformers rotates a head's entries (j, j + head_dim / 2) together, and llama.cpp's Llama (2j, 2j + 1)."""
    return rows.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
