"""The data path beside the tokenizer alone, as ratios in one run: python -m benchmarks.data [--path TEXT]"""

import argparse
import json
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lm_lightning.data import LocalText
from lm_lightning.data.readers import builtin_text
from lm_lightning.tokenization import Tokenizer, load_tokenizer

BATCHES = 500


def make_corpus(path: Path, megabytes: float) -> None:
    """Documents about as long as web pages, each of paragraphs drawn from the built-in text."""
    paragraphs, rng = builtin_text().split("\n\n"), np.random.default_rng(0)
    documents, size = [], 0
    while size < megabytes * 1e6:
        documents.append("\n\n".join(paragraphs[at] for at in rng.integers(len(paragraphs), size=rng.integers(2, 50))))
        size += len(documents[-1])
    pq.write_table(pa.table({"text": documents}), path, row_group_size=250)


def rate(work: Callable[[], int]) -> float:
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)


def measure(path: str, tokenizer: Tokenizer, seq_len: int, batch_size: int) -> dict[str, float]:
    """Tokens per second, from an empty cache."""

    def corpus(cache_dir: str) -> LocalText:
        made = LocalText(path, seq_len=seq_len, batch_size=batch_size, cache_dir=cache_dir)
        made.adopt(tokenizer, None)
        return made

    with tempfile.TemporaryDirectory() as cache_dir:
        cold = corpus(cache_dir)
        rates = {"cold": rate(lambda: seq_len * cold.text.orders[0].build())}  # with hashing and holding out

        (files,), exclusions = cold.text.collections, cold.text.exclusions
        texts = [each.text for part in files.all_parts() for each in exclusions.training_text(files, part, Counter())]
        rates["tokenizer"] = rate(lambda: sum(map(len, tokenizer.encode_batch(texts))))

        loader = iter(corpus(cache_dir).train_dataloader())
        next(loader)
        rates["cached"] = rate(lambda: sum(batch["targets"].numel() for batch in islice(loader, BATCHES)))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", help="local text that fits in memory (default: made-up documents in Parquet)")
    parser.add_argument("--megabytes", type=float, default=60, help="of made-up text")
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument("--seq_len", type=int, default=1024)
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", help="a JSON file for the medians")
    args = parser.parse_args()

    tokenizer = load_tokenizer(args.tokenizer)
    tokenizer.encode("Builds its tables before anything is timed."), tokenizer.fingerprint
    with tempfile.TemporaryDirectory() as folder:
        if not (path := args.path):
            make_corpus(path := Path(folder, "text.parquet"), args.megabytes)
        runs = [measure(str(path), tokenizer, args.seq_len, args.batch_size) for _ in range(args.repeats)]

    labels = {
        "tokenizer": f"{tokenizer.name} alone, text in memory, all cores",
        "cold": "files to shards, empty cache",
        "cached": f"cached windows, {args.batch_size} x {args.seq_len}",
    }
    results = {}
    for key, label in labels.items():
        speed = statistics.median(run[key] for run in runs)
        ratio = statistics.median(run[key] / run["tokenizer"] for run in runs)
        results[key] = {"tokens_per_s": speed, "ratio": ratio}
        print(f"{label:<45}{speed / 1e6:8.2f} M tokens/s{ratio:8.2f} x")
    if args.output:
        Path(args.output).write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
