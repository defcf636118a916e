"""Tiny random `transformers` models of any family, and a comparison with `transformers` itself."""

import tokenizers
import torch
import transformers
from torch.testing import assert_close

from lm_lightning import checkpoint, generate
from lm_lightning.hf import export
from lm_lightning.inference.tokens import prompt_ids
from lm_lightning.models import Pretrained

BOS, EOS = 256, 257
# A family takes those of these settings that its config has.
SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "word_embed_proj_dim", "embedding_size", "lru_width"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "ffn_hidden_size", "decoder_ffn_dim", "dff", "n_inner"], 48),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 16),
    **dict.fromkeys(["head_dim", "v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "kv_lora_rank"], 8),
    **dict.fromkeys(["q_lora_rank", "linear_key_head_dim", "linear_value_head_dim", "mamba_d_head"], 8),
    **dict.fromkeys(["state_size", "mamba_d_state", "ssm_state_size", "chunk_size", "mamba_chunk_size"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "num_key_value_heads", "rotary_dim"], 4),
    **dict.fromkeys(["n_group", "topk_group", "n_groups", "mamba_n_groups", "first_k_dense_replace"], 1),
    **dict.fromkeys(["max_position_embeddings", "n_positions"], 64),
    "num_experts_per_tok": 2,
    "mamba_n_heads": 8,
    "sliding_window": 8,
    "attention_window_size": 8,
    "initializer_range": 0.2,
    "is_decoder": True,
    "vocab_size": 260,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": 258,
}


def tiny_config(kind, **changes):
    default = transformers.CONFIG_MAPPING[kind]().to_dict()
    return transformers.AutoConfig.for_model(kind, **{key: SIZES[key] for key in SIZES if key in default} | changes)


def byte_tokenizer(*specials):
    """Ids below 256 are bytes. It puts BOS before a text, as Llama's does."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<bos>", "<eos>", *specials])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>")


def write_model(folder, kind="llama", tokenizer=None, **changes):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(tiny_config(kind, **changes)).save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def oracle(folder, prompt, new_tokens):
    """The ids of the prompt, their loss, and the greedy continuation, from `transformers` alone."""
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    loss = torch.nn.functional.cross_entropy(network(ids, use_cache=False).logits[0, :-1], ids[0, 1:])
    whole = network.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, do_sample=False)
    start, text = (tokenizer.decode(row[0], skip_special_tokens=True) for row in (ids, whole))
    return ids, loss, text.removeprefix(start)


def assert_equals_transformers(folder, scratch, prompt="The lock", new_tokens=8):
    """Compare the model as loaded, as restored from a checkpoint, and as exported from that."""
    ids, loss, text = oracle(folder, prompt, new_tokens)
    model = Pretrained(name=str(folder))
    checkpoint.save(model, scratch / "model.ckpt")
    restored = checkpoint.load(scratch / "model.ckpt")
    for each in model, restored:
        assert prompt_ids(each, prompt) == ids[0].tolist()
        with torch.no_grad():
            assert_close(each.score(each.features(ids[:, :-1]).hidden, ids[:, 1:]).nats.mean(), loss)
        ours = "".join(generate(each, prompt, max_new_tokens=new_tokens, temperature=0))
        assert ours == text, (ours, text)
    export(restored, scratch / "export")
    exported = oracle(scratch / "export", prompt, new_tokens)
    assert_close(exported[:2], (ids, loss))
    assert exported[2] == text
    return restored
