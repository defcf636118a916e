"""The tokens that start a prompt, end a text, or may never be generated."""

import numpy as np

from lm_lightning.errors import UserError
from lm_lightning.models import LanguageModel
from lm_lightning.tokenization import Tokenizer
from lm_lightning.tokenization.base import utf8
from lm_lightning.tokenization.chat import ChatTemplate


def tokenizer_of(model: LanguageModel) -> Tokenizer:
    if model.tokenizer is None:
        raise UserError("this model has no tokenizer: set model.tokenizer, or train it on one of the corpora")
    return model.tokenizer


def prompt_ids(model: LanguageModel, text: str, *, add_bos: bool = True) -> list[int]:
    """Encode a prompt as the exported tokenizer does. A `transformers` model's may spell special tokens."""
    tokenizer = tokenizer_of(model)
    library = tokenizer.as_transformers if model.transformers_model() else None
    if library is None:
        bos = [tokenizer.bos_id] if add_bos and tokenizer.bos_id is not None else []
        return bos + tokenizer.encode(text)
    utf8(text)  # refuses text that is not valid Unicode
    has_bos = library.bos_token and text.startswith(library.bos_token)  # a chat template writes its own
    ids = library.encode(text, add_special_tokens=add_bos and not has_bos, verbose=False)
    largest = max(ids, default=0)
    if largest >= model.vocab_size:
        raise UserError(f"the prompt has {library.decode(largest)!r}, which the model has no embedding for: remove it")
    return ids


def start_id(model: LanguageModel) -> int:
    """The token that stands in for an empty prompt: BOS if there is one, else the document separator."""
    tokenizer = tokenizer_of(model)
    library = tokenizer.as_transformers if model.transformers_model() else None
    named_bos = None if library is None else library.bos_token_id  # some name a BOS that they do not add to a text
    for token in (tokenizer.bos_id, named_bos, tokenizer.eos_id):
        if token is not None:
            return token
    raise UserError(f"the tokenizer {tokenizer.name} has no separator to start from: give a prompt")


def stop_ids(model: LanguageModel) -> list[int]:
    """The tokens that end a text: those in a pretrained model's generation config, else the document separator.

    A chat model also stops at the end of a turn.
    """
    tokenizer, stops = tokenizer_of(model), []
    if model.published_name():
        stops = np.ravel(model.transformers_model().generation_config.eos_token_id).tolist()
    if not (stops and tokenizer.archive):  # a bare tokenizer.json has its separator found by name, not by a config
        stops.append(tokenizer.eos_id)
    if tokenizer.chat_template:
        stops += ChatTemplate(tokenizer).stop_ids
    return [token for token in dict.fromkeys(stops) if token is not None]


def banned_ids(model: LanguageModel) -> list[int]:
    """The ids with no text, other than the end tokens. A pretrained model follows its generation config instead."""
    if model.published_name():
        return []
    tokenizer = tokenizer_of(model)
    textless = {*np.flatnonzero(tokenizer.byte_lengths == 0).tolist(), *range(tokenizer.vocab_size, model.vocab_size)}
    return sorted(textless - set(stop_ids(model)))
