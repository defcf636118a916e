"""Add tokens to a trained model and its tokenizer."""

from tempfile import TemporaryDirectory
from typing import Any

import torch

from lm_lightning.errors import require
from lm_lightning.tokenization import Tokenizer
from lm_lightning.tokenization.loading import load_model_tokenizer


def with_tokens(tokenizer: Tokenizer, tokens: list[str], vocab_size: int) -> Tokenizer:
    """A copy of the tokenizer in which each string is one token. New ones take the first ids that are free."""
    require(all(token.strip() for token in tokens), "--model.new_tokens has a blank token")
    library = tokenizer.as_transformers
    for token in tokens:
        if token not in library.get_added_vocab():
            library.add_tokens([token], special_tokens=token.startswith("<|") and token.endswith("|>"))
    with TemporaryDirectory() as folder:
        library.save_pretrained(folder)
        extended = load_model_tokenizer(folder, max(vocab_size, len(library)), trust_remote_code=False)
    extended.name, extended.new_tokens = tokenizer.name, tokens
    return extended


@torch.no_grad()
def grow(network: Any, vocab_size: int) -> None:
    """Give the embedding and the head rows for new ids. Each starts as the mean row, so its logit is average."""
    known = network.get_input_embeddings().num_embeddings
    if vocab_size > known:
        network.resize_token_embeddings(vocab_size, mean_resizing=False)
        for table in (network.get_input_embeddings(), network.get_output_embeddings()):
            for parameter in table.parameters():
                parameter[known:] = parameter[:known].mean(0)
