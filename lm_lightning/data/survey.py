"""The work behind `inspect` and `prepare`: counting what a corpus holds, and filling the cache before training."""

import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from lm_lightning.data.base import Corpus
from lm_lightning.data.sampling.order import Cursor, Order
from lm_lightning.data.scoring.held_out import HELD_OUT, HeldOut
from lm_lightning.data.store.shards import Counts, Shard, in_batches
from lm_lightning.errors import require

SAMPLED_SHARDS = 2
SAMPLES, SAMPLE_TOKENS = 3, 200


def describe(corpus: Corpus, budget: int | None) -> list[dict[str, Any]]:
    """Count all of each local source, and the start of each stream. `budget` is the run's length in tokens."""
    sources = zip(corpus.source_names, corpus.shares, corpus.orders, corpus.text.held_out("validation"), strict=True)
    return [
        {"name": name, "share": share} | _describe(order, held_out, budget and budget * share)
        for name, share, order, held_out in sources
    ]


def _describe(order: Order, held_out: HeldOut, budget: float | None) -> dict[str, Any]:
    collection, tokenizer = order.collection, order.store.tokenizer
    counts, length = Counts(), 0
    samples: list[str] = []
    for shard, ids, _ in _surveyed(order):
        counts += _counts(order, shard, ids)
        length += len(ids)
        starts = [start for start in [0, *shard.ends[:SAMPLES].tolist()] if start < len(ids)]
        for start, end in zip(starts[: SAMPLES - len(samples)], [*starts[1:], len(ids)], strict=False):
            samples.append(tokenizer.decode(ids[start : min(end, start + SAMPLE_TOKENS)]))
    batches = (tokenizer.encode_batch([passage.text for passage in batch]) for batch in in_batches(held_out.passages()))
    validation = Counts(
        documents=held_out.count,
        bytes=held_out.bytes,
        tokens=sum(len(each) for batch in batches for each in batch),
        dropped=Counter() if held_out.carved else Counter(held_out.dropped),
    )
    if not collection.streamed:  # the totals include the validation text, and a text that was cut in two counts once
        counts += replace(validation, documents=0) if held_out.cuts else validation
        if held_out.carved and not held_out.cuts:
            counts.dropped -= Counter({HELD_OUT: validation.documents})  # only the copies were dropped
    return {
        "path": collection.where,
        "revision": collection.version,
        "sampled": collection.streamed,
        "files": {split: len(files) for split, files in collection.files.items()},
        "column": collection.columns(),
        "documents": counts.documents,
        "bytes": counts.bytes,
        "tokens": counts.tokens,
        "validation": {
            "text": held_out.how,
            "documents": validation.documents,
            "bytes": validation.bytes,
            "tokens": validation.tokens,
        },
        "dropped": dict(counts.dropped),
        "passed_over": [{"path": path, "reason": reason} for path, reason in collection.passed_over],
        "passes": budget / length if budget and not collection.streamed else None,
        "samples": samples,
    }


def _surveyed(order: Order) -> Iterable[tuple[Shard, NDArray, Cursor]]:
    """The shards to count, each with the tokens of it that are trained on."""
    if order.collection.streamed:
        return islice(replace(order, threads=1).shards(Cursor()), SAMPLED_SHARDS)
    total = None if order.capped else len(list(order.collection.all_parts()))
    return tqdm(_on_all_cores(order).shards(Cursor()), "Counting", total, leave=False, unit="shard", delay=1)


def _counts(order: Order, shard: Shard, ids: NDArray) -> Counts:
    if len(ids) == len(shard.tokens):
        return shard.counts
    text = ids[~np.isin(ids, [*order.store.before, *order.store.after])]  # `max_tokens` or `max_documents` cut it
    documents = int(np.searchsorted(shard.ends, len(ids))) + 1
    size = int(order.store.tokenizer.byte_lengths[text].sum())
    return replace(shard.counts, documents=documents, bytes=size, tokens=len(text))


def prepare(corpus: Corpus, tokens: float | None) -> dict[str, int]:
    """Build the shards for a run's first `tokens`, or for a whole pass. Returns the tokens ready in each source."""
    require(tokens or corpus.is_finite, f"{corpus.name} is a stream: say how much to prepare, with --tokens")
    pairs = list(zip(corpus.orders, corpus.shares, strict=True))
    streamed = sum(
        (tokens or 0) * share * each.store.dtype.itemsize for each, share in pairs if each.collection.streamed
    )
    require(
        streamed <= corpus.cache.limit_bytes,
        f"{tokens or 0:,.0f} tokens take {streamed / 1e9:.3g} GB, more than the cache keeps: raise --data.cache_gb",
    )
    for order in corpus.orders:
        order.collection.columns()  # caches them for `fit`'s header, since `fit` may run offline
    return {
        name: _build(_on_all_cores(order), name, tokens and tokens * share)
        for name, (order, share) in zip(corpus.source_names, pairs, strict=True)
    }


def _build(order: Order, name: str, tokens: float | None) -> int:
    if tokens or order.collection.streamed:
        bar = tqdm(desc=name, total=tokens, unit="token", unit_scale=True)
    else:
        bar = tqdm(desc=name, total=len(list(order.collection.all_parts())), unit="shard")
    windows = tokens / order.seq_len + 1 if tokens else math.inf
    with bar:
        return order.seq_len * order.build(windows, lambda ids: bar.update(len(ids) if bar.unit == "token" else 1))


def _on_all_cores(order: Order) -> Order:
    """Build several shards at once, so that the tokenizer has work while other text is being read or fetched."""
    return replace(order, threads=max(order.threads, min(os.cpu_count() or 1, 16)))
