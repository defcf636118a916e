"""`inspect`: show what a config will train on."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from jsonargparse import Namespace

from lm_lightning import storage
from lm_lightning.cli import building, options
from lm_lightning.cli.outputs import check_output
from lm_lightning.data import Chat, Corpus, summary, survey
from lm_lightning.errors import printable

NAMED_FILES = 5
SAMPLE_CHARS = 300


def main(argv: list[str]) -> None:
    parser = options.run_parser("inspect", "Show what a config will train on, before any compute is spent.")
    parser.add_argument("--output", type=str | None, help="A JSON file for the whole report.")
    config = options.parse(parser, argv)
    corpus = training_corpus(config)
    check_output(config.output, "report", corpus.text.local_files())
    budget, tokenizer = budget_tokens(config, corpus), corpus.tokenizer
    sources = survey.describe(corpus, budget) if corpus.sources() else []
    warnings, more = list(summary.warnings(corpus.text)), {}
    print(f"{tokenizer.name}, {tokenizer.vocab_size:,} ids; windows of {corpus.seq_len:,}", end="")
    print(f"; a budget of {budget:,} tokens" if budget else "")
    for source in sources:
        print(printable("\n" + "\n  ".join(_lines(source))))
    if isinstance(corpus, Chat):
        warnings, more = list(corpus.warnings()), {"conversations": _chat_facts(corpus)}
        passes = f"\nthe budget is {budget / corpus.seq_len / (corpus.train_windows or 1):.3g} passes" if budget else ""
        print(f"\n{corpus.summary()}{passes}\n\nThe first conversation. The scored tokens are between [[ and ]]:\n")
        print(printable(more["conversations"]["sample"]))
    for warning in warnings:
        print(printable(f"\nWarning: {warning}"))
    if config.output:
        facts = {"tokenizer": tokenizer.name, "vocab_size": tokenizer.vocab_size, "budget_tokens": budget}
        facts |= more
        storage.write_text(
            config.output, json.dumps(facts | {"sources": sources, "warnings": warnings}, indent=2) + "\n"
        )


def training_corpus(config: Namespace) -> Corpus:
    """The corpus as `fit` would read it."""
    corpus = building.build_corpus(config)
    if config.get("model"):
        building.share_tokenizer(config, corpus)
    corpus.check("fit")
    return corpus


def budget_tokens(config: Namespace, corpus: Corpus) -> int | None:
    """The tokens that `fit` would train on here, or None if the config does not fix them."""
    if all(config[name] == unset for name, unset in options.BUDGETS.items() if name != "max_seconds"):
        return None
    plan = building.build_plan(config, corpus)
    return plan.steps * plan.step_tokens


def _chat_facts(corpus: Chat) -> dict[str, Any]:
    """The counts of each split, and the first conversation as the model reads it, with its scored tokens marked."""
    columns = corpus.prepared.columns
    facts: dict[str, Any] = {"sample": "", "notes": corpus.prepared.notes}
    facts["columns"] = {"read": sorted(columns.read), "not_read": sorted(columns.ignored - columns.read)}
    ids, is_scored = corpus.conversations("train")[0]
    for scored, run in groupby(zip(ids.tolist(), is_scored, strict=True), key=lambda pair: pair[1]):
        text = corpus.template.text([token for token, _ in run])
        facts["sample"] += f"[[{text}]]" if scored else text
    for name, split in corpus.prepared.splits.items():
        facts[name] = {
            "conversations": split.conversations,
            "tokens": len(split.ids),
            "scored_tokens": int(split.is_scored.sum()),
            "left_out": split.left_out,
            "left_out_records": split.left_out_records,
        }
    return facts


def _lines(source: dict[str, Any]) -> Iterator[str]:
    def size(counts: dict[str, Any]) -> str:
        return "{documents:,} documents, {bytes:,} bytes, {tokens:,} tokens".format(**counts)

    yield f"{source['name']}: {source['share']:.0%} of the tokens, from {source['path']}"
    yield "files       " + ", ".join(f"{count:,} {split}" for split, count in source["files"].items() if count)
    if source["column"]:
        yield f"column      {source['column']}"
    yield f"{'sampled' if source['sampled'] else 'in all':<12}{size(source)}"
    yield f"validation  {size(source['validation'])} ({source['validation']['text']})"
    if source["passes"]:
        yield f"passes      {source['passes']:,.3g} for the budget"
    for reason, count in source["dropped"].items():
        yield f"dropped     {count:,}: {reason}"
    passed_over = defaultdict(list)
    for entry in source["passed_over"]:
        passed_over[entry["reason"]].append(entry["path"])
    for reason, paths in passed_over.items():
        more = ", ... (--output names them all)" if len(paths) > NAMED_FILES else ""
        yield f"passed over {len(paths):,}, {reason}: {', '.join(paths[:NAMED_FILES])}{more}"
    for sample in source["samples"]:
        yield f"sample      {sample[:SAMPLE_CHARS]!r}"
