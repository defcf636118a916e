"""A corpus's tokenizer. A trained BPE and a reduced vocabulary are fitted to the corpus's training text only."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from tqdm import tqdm

from lm_lightning.data.readers import Passage
from lm_lightning.data.sources.collection import Collection, Part
from lm_lightning.data.store.cache import digest
from lm_lightning.data.store.shards import in_batches
from lm_lightning.data.text import CorpusText
from lm_lightning.errors import require
from lm_lightning.tokenization import ReducedTokenizer, Tokenizer, load_tokenizer, tokenizer_from_state, train_bpe

log = logging.getLogger(__name__)

BPE_CHARS = 100_000_000
"""A BPE is trained on a fixed sample of at most this size, drawn from the sources by their weights."""


def tokenizer_for(text: CorpusText, name: str, *, reduce: bool) -> Tokenizer:
    """Load or train the named tokenizer, once for each text."""
    if text.tokenizer is None:
        tokenizer = _train(text, name) if name.startswith("bpe:") else load_tokenizer(name)
        text.tokenizer = _reduce(text, tokenizer) if reduce else tokenizer
    return text.tokenizer


def _train(text: CorpusText, name: str) -> Tokenizer:
    size = name.removeprefix("bpe:")
    require(size.isdecimal(), f"--data.tokenizer {name} needs a number of tokens, as in bpe:8192")
    require(text.collections, f"--data.tokenizer {name} is trained on text, and this corpus has none: use bytes")

    def sample() -> Iterator[str]:
        log.info(f"Training the tokenizer {name} on {'+'.join(text.names)}")
        for collection, share in zip(text.collections, text.shares, strict=True):
            room = share * BPE_CHARS
            for passage in _training_text(text, collection, collection.all_parts()):
                yield passage.text
                room -= len(passage.text)
                if room <= 0:
                    break

    cache, key = text.collections[0].cache, digest(_text_key(text), text.shares, name)
    keep_marks = text.rules >= 2
    state = cache.remember("bpe", key, lambda: train_bpe(sample(), int(size), keep_marks=keep_marks).state())
    return tokenizer_from_state(state)


def _reduce(text: CorpusText, base: Tokenizer) -> Tokenizer:
    def used_tokens() -> list[int]:
        used = np.zeros(base.vocab_size, bool)
        for collection in text.collections:
            parts = tqdm(list(collection.all_parts()), "Finding the tokens in use", leave=False, unit="part", delay=3)
            for batch in in_batches(_training_text(text, collection, parts)):
                used[np.concatenate(base.encode_batch([passage.text for passage in batch]))] = True
        return np.flatnonzero(used).tolist()

    cache, key = text.collections[0].cache, digest(_text_key(text), base.fingerprint)
    return ReducedTokenizer(base, cache.remember("used-tokens", key, used_tokens))


def _training_text(text: CorpusText, collection: Collection, parts: Iterable[Part]) -> Iterator[Passage]:
    for part in parts:
        yield from text.exclusions.training_text(collection, part, Counter())


def _text_key(text: CorpusText) -> str:
    return digest([collection.key for collection in text.collections], text.exclusions.key)
