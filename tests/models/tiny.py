"""A tiny version of every architecture, for any test that should hold for all of them."""

import torch

from lm_lightning import models

LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}

# Class name: constructor arguments other than vocab_size and seq_len.
TINY = {
    "GCLM": {"width": 32, "layers": 2, "global_kernel": 12},
    "GPT": {"width": 32, "layers": 2, "heads": 4, "kv_heads": 2, "bigram_rows": 64},
    "Hybrid": {"width": 32, "head_dim": 16, "window": 8, "mixers": ["deltanet", "sliding", "mamba2", "attention"]},
    "Pretrained": {"name": None, "config": LLAMA},
    "RWKV": {"width": 32, "layers": 2},
    "RWKV7": {"width": 32, "layers": 2, "head_dim": 16},
    "SpikeWhale": {"width": 32, "layers": 2, "heads": 2, "head_dim": 16, "engram_rows": 64, "mtp_heads": 1},
}


def tiny(name, /, vocab_size=257, seq_len=32, seed=0, **changes):
    torch.manual_seed(seed)
    return getattr(models, name)(vocab_size=vocab_size, seq_len=seq_len, **TINY[name] | changes)
