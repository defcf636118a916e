"""Tokenizers that are fitted to a corpus's training text: a trained BPE, and a reduced vocabulary."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from lm_lightning.data.cache import CacheFolder, digest
from lm_lightning.data.readers import Passage
from lm_lightning.data.sources.collection import Collection, Part
from lm_lightning.data.text.held_out import Exclusions
from lm_lightning.data.text.shards import in_batches
from lm_lightning.errors import require
from lm_lightning.tokenization import ReducedTokenizer, Tokenizer, tokenizer_from_state, train_bpe

log = logging.getLogger(__name__)

BPE_CHARS = 100_000_000
"""A BPE is trained on a fixed sample of at most this size, drawn from the sources by their weights."""


@dataclass
class TrainingText:
    """The text of some sources, without what is held out."""

    collections: Sequence[Collection]
    exclusions: Exclusions
    cache: CacheFolder

    @property
    def key(self) -> str:
        return digest([collection.key for collection in self.collections], self.exclusions.key)

    def passages(self, collection: Collection, parts: Iterable[Part]) -> Iterator[Passage]:
        for part in parts:
            yield from self.exclusions.training_text(collection, part, Counter())


def trained_bpe(text: TrainingText, shares: Sequence[float], name: str) -> Tokenizer:
    size = name.removeprefix("bpe:")
    require(size.isdecimal(), f"--data.tokenizer {name} needs a number of tokens, as in bpe:8192")

    def sample() -> Iterator[str]:
        log.info(f"Training the tokenizer {name}")
        for collection, share in zip(text.collections, shares, strict=True):
            room = share * BPE_CHARS
            for passage in text.passages(collection, collection.all_parts()):
                yield passage.text
                room -= len(passage.text)
                if room <= 0:
                    break

    state = text.cache.remember("bpe", digest(text.key, shares, name), lambda: train_bpe(sample(), int(size)).state())
    return tokenizer_from_state(state)


def reduced(text: TrainingText, base: Tokenizer) -> Tokenizer:
    def used_tokens() -> list[int]:
        used = np.zeros(base.vocab_size, bool)
        for collection in text.collections:
            parts = tqdm(list(collection.all_parts()), "Finding the tokens in use", leave=False, unit="part", delay=3)
            for batch in in_batches(text.passages(collection, parts)):
                used[np.concatenate(base.encode_batch([passage.text for passage in batch]))] = True
        return np.flatnonzero(used).tolist()

    return ReducedTokenizer(base, text.cache.remember("used-tokens", digest(text.key, base.fingerprint), used_tokens))


def adoption_warnings(adopted: Tokenizer, reduce_vocab: bool, samples: Iterable[Iterable[Passage]]) -> Iterator[str]:
    """Warn if the tokenizer that came with the weights is not what `reduce_vocab` asks for, or spells the text out."""
    if not isinstance(adopted, ReducedTokenizer):
        if reduce_vocab:
            yield f"--data.reduce_vocab true has no effect: these weights, or their teacher, use all of {adopted.name}."
        return
    texts = [passage.text for sample in samples for passage in next(in_batches(sample), [])]
    spelled, full = (sum(map(len, each.encode_batch(texts))) for each in (adopted, adopted.base))
    warning = "These weights, or their teacher, use a reduced vocabulary, which --data.reduce_vocab false cannot undo."
    if spelled > full:
        warning += (
            f" Words outside it are spelled out: a sample of this text takes {spelled:,} tokens where "
            f"{adopted.base.name} needs {full:,}."
        )
    if spelled > full or not reduce_vocab:
        yield f"{warning} For the whole vocabulary, train the first model with that option."
