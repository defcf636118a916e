"""Tokenizers that are fitted to a corpus: a trained BPE and the reduced vocabulary. Both see training text only."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from lm_lightning.data.readers import Passage
from lm_lightning.data.sources.collection import Collection, Part
from lm_lightning.data.store.cache import digest
from lm_lightning.data.store.shards import in_batches
from lm_lightning.errors import require
from lm_lightning.tokenization import ReducedTokenizer, Tokenizer, load_tokenizer, tokenizer_from_state, train_bpe

if TYPE_CHECKING:
    from lm_lightning.data.base import Corpus

log = logging.getLogger(__name__)

BPE_CHARS = 100_000_000
"""A BPE is trained on a fixed sample of at most this size, drawn from the sources by their weights."""


def build(corpus: "Corpus", name: str) -> Tokenizer:
    tokenizer = _trained(corpus, name) if name.startswith("bpe:") else load_tokenizer(name)
    return _reduced(corpus, tokenizer) if corpus.reduce_vocab else tokenizer


def _trained(corpus: "Corpus", name: str) -> Tokenizer:
    size = name.removeprefix("bpe:")
    require(size.isdecimal(), f"--data.tokenizer {name} needs a number of tokens, as in bpe:8192")

    def sample() -> Iterator[str]:
        log.info(f"Training the tokenizer {name} on {corpus.name}")
        for collection, share in zip(corpus.collections, corpus.shares, strict=True):
            room = share * BPE_CHARS
            for passage in _training_text(corpus, collection, collection.all_parts()):
                yield passage.text
                if (room := room - len(passage.text)) <= 0:
                    break

    key = digest(_text_key(corpus), corpus.shares, name)
    return tokenizer_from_state(corpus.cache.remember("bpe", key, lambda: train_bpe(sample(), int(size)).state()))


def _reduced(corpus: "Corpus", base: Tokenizer) -> Tokenizer:
    def used_tokens() -> list[int]:
        used = np.zeros(base.vocab_size, bool)
        for collection in corpus.collections:
            parts = tqdm(list(collection.all_parts()), "Finding the tokens in use", leave=False, unit="part", delay=3)
            for batch in in_batches(_training_text(corpus, collection, parts)):
                used[np.concatenate(base.encode_batch([passage.text for passage in batch]))] = True
        return np.flatnonzero(used).tolist()

    key = digest(_text_key(corpus), base.fingerprint)
    return ReducedTokenizer(base, corpus.cache.remember("used-tokens", key, used_tokens))


def _training_text(corpus: "Corpus", collection: Collection, parts: Iterable[Part]) -> Iterator[Passage]:
    for part in parts:
        yield from corpus.exclusions.training_text(collection, part, Counter())


def _text_key(corpus: "Corpus") -> str:
    return digest([each.key for each in corpus.collections], corpus.exclusions.key)
