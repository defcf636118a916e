"""Puts a corpus's `facts()` into words, for the header of `fit` and for `inspect` and `prepare`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lm_lightning.errors import first_few, printable

Facts = dict[str, Any]

LOPSIDED = 0.25
"""Holding out or leaving out more than this share of a source gets a warning."""
SHOWN_REASONS, SHOWN_FILES, SHOWN_COLUMNS, SAMPLE_CHARS = 8, 3, 12, 300


def render(facts: Facts) -> str:
    """A line each on what is trained on, held out and left out. Facts that were gathered in full add their details."""
    lines: list[str] = []
    for source in facts["sources"]:
        if lines and "samples" in source:
            lines.append("")
        lines += _source_lines(source)
    if "conversations" in facts:
        lines += _chat_lines(facts["name"], facts["conversations"])
    if not lines:  # a generated corpus
        lines = [facts.get("task") or facts["name"]]
    if "sample" in facts:
        lines.append(f"sample: {facts['sample'][:SAMPLE_CHARS]!r}")
    if sets := facts.get("validation_sets"):
        lines.append("also scored: " + "; ".join(f"{name}, {size_in_words(size)}" for name, size in sets.items()))
    return printable("\n".join(lines))


def _source_lines(source: Facts) -> Iterator[str]:
    name, later = source["name"], source["later_shares"]
    if source["share"] < 1 or later:
        name = f"{source['share']:.0%} {name}"
    if source["sampled"]:
        size = f"streamed at {source['revision'][:7]}"
    elif source["pass_tokens"] is None:
        size = size_in_words(source["training_bytes"])
    else:
        size = f"{source['pass_tokens']:,} tokens"
    yield f"{name}, {size}, column {source['column']}" if source["column"] else f"{name}, {size}"
    if later:
        yield "then " + ", ".join(f"{share:.0%} from token {tokens:,}" for tokens, share in later.items())

    splits = [each for each in (source["validation"], source["test"]) if each["bytes"]]
    yield "held out: " + "; ".join(
        f"{each['text']}, {size_in_words(each['bytes'])} in {counted(each['documents'], 'document')}" for each in splits
    )

    among = "" if source["sampled_rows"] is None else f" in a sample of {source['sampled_rows']:,}"
    dropped: Counter[str] = Counter(source["dropped"])
    left_out = [f"{count:,}{among}: {reason}" for reason, count in dropped.most_common()]
    if names := [Path(file["path"]).name for file in source["passed_over"]]:
        left_out.append(f"{len(names):,} passed over ({first_few(names, 1)})")
    if left_out:
        yield f"left out: {'; '.join(left_out)}"
    if "samples" in source:
        yield from _source_details(source)


def _source_details(source: Facts) -> Iterator[str]:
    passed_over = defaultdict(list)
    for file in source["passed_over"]:
        passed_over[file["reason"]].append(file["path"])
    for reason, paths in passed_over.items():
        yield f"passed over, {reason}: {first_few(paths)}"
    files = ", ".join(f"{count:,} {split}" for split, count in source["files"].items() if count)
    yield f"files: {files}, from {source['path']}"
    totals = f"{counted(source['documents'], 'document')}, {source['bytes']:,} bytes, {source['tokens']:,} tokens"
    yield f"sampled: {totals}" if source["sampled"] else f"with the validation text: {totals}"
    yield from _passes(source)
    for sample in source["samples"]:
        yield f"sample: {sample[:SAMPLE_CHARS]!r}"


def _chat_lines(name: str, chats: Facts) -> Iterator[str]:
    yield f"{name}, {_chat_size(chats['train'], chats['unit'])}"
    windows = counted(chats["windows"], "window")
    if chats["packed"]:
        windows += ", packed"
    padding = 1 - chats["train"]["tokens"] / chats["pass_tokens"]
    yield f"{windows}, {padding:.1%} padding; chat template: {chats['template']}"

    columns = f"columns read: {first_few(chats['columns']['read'], SHOWN_COLUMNS)}"
    if not_read := chats["columns"]["not_read"]:
        columns += f"; not read: {first_few(not_read, SHOWN_COLUMNS)}"
    yield columns

    for split in ("train", "validation", "test"):
        if split != "train" and chats[split]["sequences"]:
            yield f"held out for {split}: {_chat_size(chats[split], chats['unit'])}"
        if records := chats[split]["left_out_records"]:
            yield f"left out of {split}: {reasons_left_out(records, chats['several_files'])}"
    yield from _passes(chats)
    if "sample" in chats:
        yield f"\nThe first {chats['unit']}. The scored tokens are between [[ and ]]:\n\n{chats['sample']}"


def _chat_size(split: Facts, unit: str) -> str:
    count = counted(split["conversations"], unit)
    if split["sequences"] > split["conversations"]:
        count += f" in {split['sequences']:,} sequences"
    return f"{count}, {split['tokens']:,} tokens, {split['scored_tokens']:,} of them scored"


def _passes(part: Facts) -> Iterator[str]:
    if part.get("passes"):
        yield f"the budget is {part['passes']:,.3g} passes"


def reasons_left_out(records: dict[str, dict[str, list[int]]], name_files: bool) -> str:
    """`records` has, for each reason, the numbers of the records in each file."""
    counts = Counter({reason: sum(map(len, files.values())) for reason, files in records.items()}).most_common()
    shown = [
        f"{count:,}: {reason} ({record_places(records[reason], name_files)})"
        for reason, count in counts[:SHOWN_REASONS]
    ]
    if others := sum(count for _, count in counts[SHOWN_REASONS:]):
        shown.append(f"{others:,} for other reasons")
    return "; ".join(shown)


def record_places(files: dict[str, list[int]], name_files: bool) -> str:
    """The first numbers of some records."""
    places = []
    for file, numbers in files.items():
        noun = "record" if len(numbers) == 1 else "records"
        place = f"{noun} {first_few(sorted(numbers))}"
        places.append(f"{file}, {place}" if name_files else place)
    return first_few(places, SHOWN_FILES)


def size_in_words(size: int) -> str:
    if size < 10_000:
        return f"{size:,} bytes"
    return f"{size / 1e3:,.0f} kB" if size < 10**7 else f"{size / 1e6:,.0f} MB"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
