"""Conversions of stored tokenizers and of wandb.json, to be joined with `migrate.py`."""

from typing import Any

Stored = dict[str, Any]


def tokenizer(stored: Stored) -> Stored:
    """A tokenizer's state, from a checkpoint or an export. The keys added here are no part of its fingerprint."""
    if stored["kind"] != "huggingface":
        return stored
    return {"bos_id": None, "archive": None, "model_vocab_size": None} | stored


def wandb_marker(stored: Stored) -> Stored:
    """A run folder's wandb.json."""
    if stored["format"] != 1:
        return stored
    return stored | {"format": 2, "offline": True, "sweep_run": {}}
