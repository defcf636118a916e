"""Tiny models whose every weight matters, with a tokenizer."""

import torch

from lm_lightning.tokenization import load_tokenizer
from tests.models.tiny import tiny


def lively(name="GCLM", tokenizer=None, **changes):
    tokenizer = tokenizer or load_tokenizer("bytes")
    model = tiny(name, **{"vocab_size": tokenizer.vocab_size} | changes)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.tokenizer = tokenizer
    return model.eval()
