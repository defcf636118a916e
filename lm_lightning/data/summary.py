"""What a corpus tells the user: `fit`'s header and its warnings, and the facts that go with a score."""

import logging
import lzma
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, get_args

from lightning.pytorch import Trainer

from lm_lightning.data.sampling.order import Cursor, Order
from lm_lightning.data.sampling.windows import Positions
from lm_lightning.data.scoring.held_out import HELD_OUT, HeldOut, Split
from lm_lightning.data.scoring.protocol import ScoringProtocol
from lm_lightning.data.scoring.trained import NOTABLE_SHARE, TrainedText
from lm_lightning.data.scoring.training_sample import TrainingSample
from lm_lightning.data.sources.collection import Collection
from lm_lightning.data.store.shards import in_batches
from lm_lightning.data.text import CorpusText
from lm_lightning.errors import printable
from lm_lightning.tokenization import ReducedTokenizer, Tokenizer

log = logging.getLogger(__name__)

COUNTED_BYTES = 2**24
"""The header counts the tokens of a source up to this size, since the first step needs them anyway."""
COMPRESSED_BYTES = 2**22
"""`xz_bpb` is measured on at most this much text."""
LOPSIDED = 0.25
"""Holding out or leaving out more than this share of a source gets a warning."""


def describe(text: CorpusText, orders: Sequence[Order]) -> str:
    """For each source, a line each on what is trained on, held out and left out."""
    lines = []
    for index, order in enumerate(orders):
        collection, name, share = order.collection, text.names[index], text.shares[index]
        if collection.streamed:
            size = f"streamed at {collection.version[:7]}"
        elif (total := _training_bytes(collection)) > COUNTED_BYTES:
            size = _size(total)
        else:
            size = f"{sum(len(run) for _, run, _ in order.shards(Cursor())):,} tokens"
        columns = collection.columns()
        trained = f"{share:.0%} {name}" if share < 1 else name
        lines.append(f"{trained}, {size}" + (f", column {columns}" if columns else ""))
        held_out = [text.held_out("validation")[index], text.held_out("test")[index]]
        held = [
            f"{each.how}, {_size(each.bytes)} in {counted(each.count, 'document')}" for each in held_out if each.bytes
        ]
        lines.append(f"held out: {'; '.join(held)}")
        if left_out := _left_out(collection, held_out[0], text.samples[index]):
            lines.append(f"left out: {'; '.join(left_out)}")
    return printable("\n".join(lines))


def _left_out(collection: Collection, held_out: HeldOut, sample: TrainingSample | None) -> list[str]:
    kept, dropped = _rows(held_out, sample)
    where = "" if sample and sample.complete else f" in a sample of {kept + _whole_rows(dropped):,}"
    found = [f"{count:,}{where}: {reason}" for reason, count in dropped.most_common()]
    if passed := collection.passed_over:
        found.append(f"{len(passed):,} passed over ({Path(passed[0][0]).name}{', ...' if len(passed) > 1 else ''})")
    return found


def _rows(held_out: HeldOut, sample: TrainingSample | None) -> tuple[int, Counter[str]]:
    """The documents kept and the rows left out. For a stream, among those read to choose its validation text."""
    if sample is None:
        return held_out.read, Counter(held_out.dropped)
    dropped = Counter(sample.dropped)
    if held_out.carved and not held_out.cuts:
        dropped -= Counter({HELD_OUT: held_out.count})  # leaves only the copies
    return sample.documents, dropped


def _whole_rows(dropped: Counter[str]) -> int:
    return sum(count for reason, count in dropped.items() if not reason.startswith("part of "))


def warnings(text: CorpusText) -> Iterator[str]:
    """Say where a source is split or filtered in a way that the user probably did not mean."""
    for index, (collection, sample) in enumerate(zip(text.collections, text.samples, strict=True)):
        where, validation = collection.where, text.held_out("validation")[index]
        yield from collection.notices()
        kept, dropped = _rows(validation, sample)
        if (rows := _whole_rows(dropped)) > LOPSIDED * (kept + rows):
            yield (
                f"{rows / (kept + rows):.0%} of the rows of {where} are left out ({dropped.most_common(1)[0][0]}). "
                "Check the column and the filters with `inspect`."
            )
        if sample is None:
            continue
        trained = sample.bytes if sample.complete else _training_bytes(collection)
        held = validation.bytes + text.held_out("test")[index].bytes
        if held > LOPSIDED * (trained + held):
            yield (
                f"{held / (trained + held):.0%} of {where} is held out, and only {_size(trained)} is trained on. "
                "Check which files are validation or test text with `inspect`."
            )
        passed = [Path(path) for path, _ in collection.passed_over]
        passed_bytes = sum(path.stat().st_size for path in passed if path.is_file())
        if passed_bytes > trained:
            yield (
                f"The files of {where} that are passed over ({_size(passed_bytes)}) are larger than the text that is "
                f"trained on ({_size(trained)}). `inspect` names them and says why."
            )
        yield from _copies(text, TrainedText.load(sample.record), where)


def _copies(text: CorpusText, trained: TrainedText, where: str) -> Iterator[str]:
    for split in get_args(Split):
        for name, held_out in zip(text.names, text.held_out(split), strict=True):
            share = trained.share_of_documents(held_out.sample()) or 0
            if share > NOTABLE_SHARE:
                yield (
                    f"About {share:.0%} of the {split} text of {name} is also in the training text of {where}. "
                    f"Remove the copy, or give other {split} text."
                )


def log_warnings(text: CorpusText, adopted: Tokenizer | None, reduce_vocab: bool) -> None:
    """`adopted` is the tokenizer that came with the model's weights, if any."""
    for warning in warnings(text):
        log.warning(printable(warning))
    if isinstance(adopted, ReducedTokenizer):
        _warn_of_spelling(text, adopted, reduce_vocab)
    elif adopted and reduce_vocab:
        log.warning(f"--data.reduce_vocab true has no effect: these weights use the whole of {adopted.name}.")


def _warn_of_spelling(text: CorpusText, tokenizer: ReducedTokenizer, reduce_vocab: bool) -> None:
    texts = []
    for collection, held_out in zip(text.collections, text.held_out("validation"), strict=True):
        parts = collection.all_parts()
        training = (each for part in parts for each in text.exclusions.training_text(collection, part, Counter()))
        for batch in islice(in_batches(held_out.passages() if collection.streamed else training), 1):
            texts += [passage.text for passage in batch]
    reduced, full = (sum(map(len, each.encode_batch(texts))) for each in (tokenizer, tokenizer.base))
    if reduced > full or not reduce_vocab:
        cost = (
            f" Words outside it are spelled out: a sample of this text takes {reduced:,} tokens where "
            f"{tokenizer.base.name} needs {full:,}."
        )
        log.warning(
            "These weights use a reduced vocabulary, which --data.reduce_vocab false cannot undo."
            f"{cost if reduced > full else ''} For the whole vocabulary, train the first model with that option."
        )


def log_passes(names: Sequence[str], positions: Positions) -> None:
    """At the end of a run on a mixture, name the sources that were repeated."""
    for name, position in zip(names, positions, strict=True):
        if len(names) > 1 and position.cursor.passes:
            log.info(f"{name} was read in full {counted(position.cursor.passes, 'time')}")


def scored_share(trainer: Trainer | None, split: Split, batches: Callable[[], int]) -> float:
    """The share of a split's batches that the trainer's `limit_val_batches` or `limit_test_batches` lets through."""
    if trainer is None:
        return 1.0
    limit = trainer.limit_test_batches if split == "test" else trainer.limit_val_batches
    return min(1.0, limit / batches()) if isinstance(limit, int) else limit


def report(texts: Sequence[HeldOut], tokenizer: Tokenizer, protocol: ScoringProtocol, share: float) -> dict[str, Any]:
    """The facts that go with a score of the first `share` of these texts."""
    wanted = min(COMPRESSED_BYTES, round(share * sum(each.bytes for each in texts)))
    start, spelled = bytearray(), 0
    for passage in (passage for each in texts for passage in each.passages()):
        spelled += tokenizer.spelled_bytes(passage.text)
        if len(start) < wanted:
            start += passage.text.encode()[: wanted - len(start)]
    # This is `xz -9`, with a dictionary no larger than the text, which saves 600 MB of memory.
    settings = {"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": COMPRESSED_BYTES}
    return {
        "protocol": protocol.name,
        "window": protocol.window,
        "stride": protocol.stride,
        "spelled_bytes": spelled,
        "partial": share < 1 or not all(each.complete for each in texts),
        "xz_bpb": 8 * len(lzma.compress(start, filters=[settings])) / len(start) if start else None,
    }


def _training_bytes(collection: Collection) -> int:
    return sum(part.size for part in collection.all_parts())


def _size(size: int) -> str:
    if size < 10_000:
        return f"{size:,} bytes"
    return f"{size / 1e3:,.0f} kB" if size < 10**7 else f"{size / 1e6:,.0f} MB"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
