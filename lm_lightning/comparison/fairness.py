"""Names what differs between arms and what is held equal, and refuses a comparison that could show nothing true."""

import itertools
import json
from typing import Any

from lm_lightning.cli import options
from lm_lightning.comparison.arms import Arm
from lm_lightning.data.cache import digest
from lm_lightning.errors import first_few, require
from lm_lightning.training.run.plan import BUDGETS

# Prefixes of the options that only change what a run shows or saves.
COSMETIC: tuple[str, ...] = ("trainer.logger", "trainer.enable_progress_bar", "trainer.log_every_n_steps", "val_every")
COSMETIC += ("save_", "keep_checkpoints", "sample_", "layer_stats")
NAMING = ("data.path", "data.validation_path", "data.validation_sets", "data.sources", "data.tokenizer")
RATES = ("model.optim.lr", "model.optim.muon_lr", "optimizer.lr")


def differences(arms: list[Arm], varied: set[str]) -> list[dict[str, Any]]:
    """Each arm's values of the options that differ. An option that only one architecture has goes with its class."""
    settings = [arm.settings for arm in arms]
    has_one_class = len({each["model.class_path"] for each in settings}) == 1
    names = []
    for name in dict.fromkeys(itertools.chain(*settings)):
        values = [each[name] for each in settings if name in each]
        is_missing = len(values) < len(arms) and (has_one_class or not name.startswith("model."))
        is_ignored = name.startswith((*COSMETIC, *BUDGETS)) and name not in varied
        if not is_ignored and (is_missing or any(value != values[0] for value in values)):
            names.append(name)
    return [{name: each[name] for name in names if name in each} for each in settings]


def require_fair(arms: list[Arm], varied: set[str], tune: bool) -> None:
    for (one, ours), (other, theirs) in itertools.combinations(zip(arms, differences(arms, varied), strict=True), 2):
        pair = f"{one.name} and {other.name}"
        # A copy of a text, or another name for a tokenizer, is no difference. The identities say what is one.
        differing = {name for name in {*ours, *theirs} - set(NAMING) if ours.get(name) != theirs.get(name)}
        if one.identity == other.identity and one.tokens == other.tokens:
            remedy = "remove one, or the overlay, flag, size or probe that replaces their difference"
            require(differing, f"{pair} are identical once every option is applied: {remedy}")
            is_undone = tune and differing <= set(RATES)
            require(not is_undone, f"{pair} differ only in their rates, which --tune would replace: leave it out")

        sets = one.identity.get("validation_sets")
        remedy = "name the text to rank every arm on, as in --data.validation_sets '{target: PATH}'"
        require(sets == other.identity.get("validation_sets"), f"{pair} have different validation sets: {remedy}")
        if not sets:
            require(_have_one_text(one, other), f"{pair} differ in their text, so val/bpb cannot rank them: {remedy}")
            limits = [arm.settings["trainer.limit_val_batches"] for arm in (one, other)]
            is_same_part = limits[0] == limits[1] and (one.identity, one.plan) == (other.identity, other.plan)
            require(
                is_same_part or set(limits) == {None},
                f"--trainer.limit_val_batches would score {pair} on different text: use --data.val_bytes instead",
            )


def _have_one_text(one: Arm, other: Arm) -> bool:
    def text(arm: Arm) -> list[Any]:
        sources = [(source["revision"], source.get("held_out")) for source in arm.identity["sources"]]
        facts = [sources, arm.identity.get("shares"), arm.identity.get("content")]
        if one.identity["tokenizer"] == other.identity["tokenizer"]:  # a tokenizer's template shapes a conversation
            facts.append(digest(*arm.corpus.held_out_text()))
        return facts

    return one.identity == other.identity or text(one) == text(other)


def overridden(arms: list[Arm], overlays: list[str], flags: list[str]) -> list[str]:
    """Say where an overlay or a flag replaces a difference between the configs. An overlay may not, for the recipe."""
    configs = [options.options_in(file) for file in {arm.entry.file for arm in arms}]
    setters = {name: f"--with {file}" for file in overlays for name in options.options_in(file)}
    setters |= dict.fromkeys(options.CommandLine(flags).flags, "a flag")
    erased = []
    for name, setter in setters.items():
        section = name.partition(".")[0]
        values = [each.get(name) for each in configs if section != "data" or "data.class_path" in each]
        if any(value != values[0] for value in values) and not name.startswith((*COSMETIC, *BUDGETS)):
            require(
                setter == "a flag" or section not in ("model", "objective", "optimizer", "lr_scheduler"),
                f"{setter} would erase the configs' difference in {name}: take it out, or pass --{name} if you mean to",
            )
            erased.append(name)
    return [f"An overlay or a flag overrides the configs' different {first_few(erased, 20)}."] if erased else []


def describe(arms: list[Arm], varied: set[str]) -> list[str]:
    first, tokenizers = arms[0], {arm.identity["tokenizer"] for arm in arms}
    is_in_bytes = len(tokenizers) > 1 and len({arm.config["max_tokens"] for arm in arms}) > 1
    amounts = [(arm.tokens or 0) * (arm.bytes_per_token if is_in_bytes else 1) for arm in arms]
    equal = []
    if varied.isdisjoint({"size", *BUDGETS}):
        if first.tokens:
            unit = f"bytes of text, which are {first.name}'s {first.tokens:,} tokens" if is_in_bytes else "tokens"
            equal.append(f"{amounts[0]:,.0f} {unit}")
        if first.config["max_seconds"]:
            equal.append(f"{'at most ' if first.tokens else ''}{first.config['max_seconds']:g} seconds of training")
    if all(arm.identity == first.identity for arm in arms):
        equal.append("the windows and their order")
    if len({(arm.plan.global_batch, arm.plan.seq_len) for arm in arms}) == 1:
        equal.append(f"steps of {first.plan.global_batch} x {first.plan.seq_len} tokens")
    sets = ", ".join(first.corpus.validation_sets)
    equal.append(f"the text that is ranked on ({sets})" if sets else "the validation text")

    lines = [f"Held equal: {'; '.join(equal)}."]
    if varied.isdisjoint({"size", *BUDGETS}) and max(amounts) > 1.02 * min(amounts):
        spread = max(amounts) / min(amounts) - 1
        lines.append(f"Whole steps give one arm {spread:.0%} more text than another: raise the budget.")
    lines.append(f"Corpus of {first.name}: {'; '.join(first.corpus.summary().splitlines())}.")
    for arm, own in zip(arms, differences(arms, varied), strict=True):
        if len(tokenizers) > 1:
            own["data.tokenizer"] = arm.corpus.tokenizer.name  # it may come with the weights
        shown = {name: value if isinstance(value, str) else json.dumps(value) for name, value in own.items()}
        if shown:
            lines.append(f"{arm.name} has {', '.join(f'{name} {value}' for name, value in shown.items())}.")
    return lines
