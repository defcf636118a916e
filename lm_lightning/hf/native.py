"""A `GPT` with suitable options is a Llama, or with QK-norm a Qwen3, which other tools can read."""

import inspect
import json
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from lm_lightning.inference.tokens import start_id, tokenizer_of
from lm_lightning.models import LanguageModel
from lm_lightning.tokenization import ReducedTokenizer

# The options of GPT that have an equivalent. Any other must keep its default.
SIZES = {"vocab_size", "seq_len", "width", "layers", "heads", "kv_heads", "head_dim", "ffn_width"}
EXPRESSIBLE = SIZES | {"activation", "qk_norm", "rope_theta", "tie_head", "dropout", "kwargs", "self"}


def obstacles(model: LanguageModel) -> list[str]:
    """The options that this GPT would have needed to be a Llama or a Qwen3. Empty if it is one."""
    found = [] if model.hparams["activation"] == "swiglu" else ["--model.activation swiglu"]
    for name, parameter in inspect.signature(type(model).__init__).parameters.items():
        if name not in EXPRESSIBLE and model.hparams[name] != parameter.default:
            found.append(f"--model.{name} {json.dumps(parameter.default)}")
    if not model.hparams["qk_norm"] and model.hparams["width"] % model.hparams["heads"]:
        found.append("a number of --model.heads that divides the width")  # Llama's config insists
    tokenizer = tokenizer_of(model)
    if isinstance(tokenizer, ReducedTokenizer):
        found.append("--data.reduce_vocab false")
        tokenizer = tokenizer.base
    if tokenizer.as_transformers is None:
        found.append("another --data.tokenizer, such as gpt2")
    return found


def as_native(model: LanguageModel) -> Any:
    """The same function as a `transformers` model. It shares the tensors that need no rearranging."""
    options = model.hparams
    ours = {name.removesuffix(".weight"): tensor for name, tensor in model.state_dict().items()}
    heads, kv_heads = options["heads"], options["kv_heads"] or options["heads"]
    size = ours["blocks.0.attention.out"].shape[1] // heads
    config = AutoConfig.for_model(
        "qwen3" if options["qk_norm"] else "llama",
        vocab_size=model.vocab_size,
        hidden_size=options["width"],
        intermediate_size=ours["blocks.0.feed_forward.down"].shape[1],
        num_hidden_layers=options["layers"],
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=size,
        max_position_embeddings=model.seq_len,
        rms_norm_eps=model.get_submodule("norm").eps,
        rope_parameters={"rope_type": "default", "rope_theta": float(options["rope_theta"])},
        tie_word_embeddings=options["tie_head"],
        bos_token_id=start_id(model),
        eos_token_id=tokenizer_of(model).eos_id,
    )

    def halves(rows: Tensor) -> Tensor:
        """We rotate a head's entries (2j, 2j + 1) together, and Llama (j, j + size / 2)."""
        return rows.unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2).clone()

    weights = {"model.embed_tokens": ours["embedding"], "model.norm": ours["norm"], "lm_head": ours["head"]}
    for index in range(options["layers"]):
        block = f"blocks.{index}"
        q, k, v = ours[f"{block}.attention.qkv"].split([heads * size, kv_heads * size, kv_heads * size])
        gate, up = ours[f"{block}.feed_forward.up"].chunk(2)
        layer = {
            "input_layernorm": ours[f"{block}.attention_norm"],
            "self_attn.q_proj": halves(q),
            "self_attn.k_proj": halves(k),
            "self_attn.v_proj": v.clone(),
            "self_attn.o_proj": ours[f"{block}.attention.out"],
            "post_attention_layernorm": ours[f"{block}.feed_forward_norm"],
            "mlp.gate_proj": gate.clone(),
            "mlp.up_proj": up.clone(),
            "mlp.down_proj": ours[f"{block}.feed_forward.down"],
        }
        if options["qk_norm"]:
            layer |= {f"self_attn.{name}_norm": halves(ours[f"{block}.attention.qk_norm"]) for name in "qk"}
        weights |= {f"model.layers.{index}.{name}": weight for name, weight in layer.items()}
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config, dtype=ours["head"].dtype)
    network.load_state_dict({f"{name}.weight": weight for name, weight in weights.items()}, assign=True)
    network.tie_weights()
    return network
