"""The tokens that start a prompt, end a text, or may never be generated."""

import numpy as np

from lm_lightning.errors import UserError, require
from lm_lightning.models import LanguageModel, Pretrained
from lm_lightning.tokenization import Tokenizer
from lm_lightning.tokenization.base import utf8
from lm_lightning.tokenization.chat import ChatTemplate


def tokenizer_of(model: LanguageModel) -> Tokenizer:
    if model.tokenizer is None:
        raise UserError("this model has no tokenizer: set model.tokenizer, or train it on one of the corpora")
    return model.tokenizer


def prompt_ids(model: LanguageModel, text: str, *, add_bos: bool = True) -> list[int]:
    """Encode a prompt as the model's exported tokenizer does. For a `Pretrained`, it may contain special tokens."""
    tokenizer = tokenizer_of(model)
    library = tokenizer.as_transformers if isinstance(model, Pretrained) else None
    if library is None:
        bos = [tokenizer.bos_id] if add_bos and tokenizer.bos_id is not None else []
        return bos + tokenizer.encode(text)
    utf8(text)
    has_bos = library.bos_token and text.startswith(library.bos_token)  # a chat template writes its own
    ids = library.encode(text, add_special_tokens=add_bos and not has_bos, verbose=False)
    require(
        max(ids, default=0) < model.vocab_size,
        f"the prompt has {library.decode(max(ids, default=0))!r}, which the model has no embedding for: remove it",
    )
    return ids


def start_id(model: LanguageModel) -> int:
    """The token that stands in for an empty prompt: BOS if there is one, else the document separator."""
    tokenizer = tokenizer_of(model)
    named = getattr(tokenizer.as_transformers, "bos_token_id", None) if isinstance(model, Pretrained) else None
    for token in (tokenizer.bos_id, named, tokenizer.eos_id):
        if token is not None:
            return token
    raise UserError(f"the tokenizer {tokenizer.name} has no separator to start from: give a prompt")


def stop_ids(model: LanguageModel) -> list[int]:
    """The tokens that end a text: those in a pretrained model's generation config, else the document separator.

    A chat model also stops at the end of a turn.
    """
    tokenizer, stops = tokenizer_of(model), []
    if isinstance(model, Pretrained) and model.has_own_tokenizer:
        stops = np.ravel(model.network.generation_config.eos_token_id).tolist()
    if not (stops and tokenizer.archive):  # a checkpoint with no tokenizer files has no generation config either
        stops.append(tokenizer.eos_id)
    if tokenizer.chat_template:
        stops += ChatTemplate(tokenizer).stop_ids
    return [token for token in dict.fromkeys(stops) if token is not None]


def banned_ids(model: LanguageModel) -> list[int]:
    """The ids with no text, other than the end tokens. A pretrained model follows its generation config instead."""
    if isinstance(model, Pretrained) and model.has_own_tokenizer:
        return []
    tokenizer = tokenizer_of(model)
    textless = np.flatnonzero(tokenizer.byte_lengths == 0).tolist() + list(
        range(tokenizer.vocab_size, model.vocab_size)
    )
    stops = stop_ids(model)
    return [token for token in textless if token not in stops]
