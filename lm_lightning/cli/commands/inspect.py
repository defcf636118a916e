"""`inspect` shows what a config will train on, and `prepare` tokenises it ahead of training."""

import json

from jsonargparse import Namespace

from lm_lightning import storage
from lm_lightning.cli import building, options
from lm_lightning.cli.outputs import check_output, local_files
from lm_lightning.data import Corpus
from lm_lightning.data.facts import Facts, render
from lm_lightning.errors import printable, require_positive


def inspect(argv: list[str]) -> None:
    parser = options.run_parser("inspect")
    parser.add_argument("--output", type=str | None, help="A JSON file for the whole report.")
    config = options.parse(parser, argv)
    corpus = building.training_corpus(config)
    check_output(config.output, "report", local_files(corpus))
    budget, tokenizer = _budget_tokens(config, corpus), corpus.tokenizer

    report: Facts = {"tokenizer": tokenizer.name, "vocab_size": tokenizer.vocab_size, "budget_tokens": budget}
    report |= corpus.facts(in_full=True) | {"warnings": list(corpus.warnings())}
    parts = [report["conversations"]] if "conversations" in report else report["sources"]
    for part, tokens in zip(parts, corpus.text.tokens_of_each(budget or 0), strict=False):  # a probe has no parts
        part["passes"] = tokens / part["pass_tokens"] if budget and part["pass_tokens"] else None

    heading = f"{tokenizer.name}, {tokenizer.vocab_size:,} ids; windows of {corpus.seq_len:,}"
    if budget:
        heading += f"; a budget of {budget:,} tokens"
    print(f"{printable(heading)}\n\n{render(report)}")
    for warning in report["warnings"]:
        print(printable(f"\nWarning: {warning}"))
    if config.output:
        storage.write_text(config.output, json.dumps(report, indent=2) + "\n")


def prepare(argv: list[str]) -> None:
    parser = options.run_parser("prepare")
    parser.add_argument(
        "--tokens",
        type=int | float | None,
        help="Prepare for this many training tokens. By default all of a finite corpus, or a stream's budget.",
    )
    config = options.parse(parser, argv)
    require_positive(**{"--tokens": config.tokens})
    corpus = building.training_corpus(config)
    tokens = config.tokens or (None if corpus.text.is_finite else _budget_tokens(config, corpus))
    ready = corpus.text.prepare(tokens)
    print(corpus.summary())  # this also caches what the header of `fit` needs, so that `fit` can run offline
    for name, count in ready.items():
        print(f"{name}: {count:,} tokens are ready in {corpus.cache.folder}")


def _budget_tokens(config: Namespace, corpus: Corpus) -> int | None:
    """The tokens that `fit` would train on here, or None if the config does not fix them."""
    if all(config[name] == unset for name, unset in options.BUDGETS.items() if name != "max_seconds"):
        return None
    plan = building.build_plan(config, corpus)
    return plan.steps * plan.step_tokens
