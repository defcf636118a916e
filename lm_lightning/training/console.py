"""The header and the summary that `fit`, `validate` and `test` print."""

import textwrap
from collections.abc import Mapping
from typing import Any

import lightning as L

from lm_lightning.errors import printable
from lm_lightning.models import LanguageModel
from lm_lightning.training import hardware

SCORES = {  # the label and the decimals of each
    "loss": ("loss", 4),
    "ppl": ("PPL", 2),
    "bpb": ("BPB", 4),
    "xz_bpb": ("xz gets", 2),
    "accuracy": ("accuracy", 3),
    "chance": ("chance", 3),
    "dpo_loss": ("DPO loss", 4),
    "preference_accuracy": ("preference accuracy", 3),
}


def short(number: float) -> str:
    """A count in three digits and a unit, such as 1.25M."""
    for limit, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= limit * 0.9995:
            return f"{number / limit:.3g}{unit}"
    return f"{number:.0f}"


def labelled(rows: dict[str, str]) -> str:
    """Each text beside its label."""
    return "\n".join(f"{label:<9} {textwrap.indent(text, ' ' * 10).strip()}" for label, text in rows.items())


def show(**rows: str) -> None:
    print(printable(labelled(rows)), flush=True)


def describe_model(model: LanguageModel) -> str:
    counts = model.parameter_counts()
    active = f", {short(counts['active'])} active" if counts["active"] != counts["total"] else ""
    sizes = f"{short(counts['total'])} parameters ({short(counts['non_embedding'])} non-embedding{active})"
    return f"{type(model).__name__}, {sizes}, {short(model.flops_per_token())} FLOPs a token"


def describe_devices(trainer: L.Trainer) -> str:
    count = f"{trainer.world_size} x " if trainer.world_size > 1 else ""
    return f"{count}{hardware.device_name(trainer.strategy.root_device)}, precision {trainer.precision}"


def score_text(value: float, decimals: int) -> str:
    """A score with this many decimals. One of a diverged model, such as a PPL of 1e59, gets an exponent instead."""
    return f"{value:.{decimals}f}" if value < 1e6 else f"{value:.2e}"


def describe_scores(results: Mapping[str, Any], prefix: str) -> str:
    labels = dict(SCORES)
    for name in results:
        if name.startswith(f"{prefix}/accuracy_"):  # a probe's accuracy at another length, such as val/accuracy_2x
            factor = name.rpartition("_")[2]
            labels[f"accuracy_{factor}"] = (f"at {factor} the length", 3)
    scores = ", ".join(
        f"{label} {score_text(results[f'{prefix}/{name}'], decimals)}"
        for name, (label, decimals) in labels.items()
        if results.get(f"{prefix}/{name}") is not None
    )
    return scores + (" (partial: only a part of the split was scored)" if results.get(f"{prefix}/partial") else "")
