"""report.html: a self-contained page without scripts."""

from importlib.resources import files

import jinja2

from lm_lightning.checkpoint import load
from lm_lightning.comparison import chart, tables
from lm_lightning.comparison.scores import AXES, Standing
from lm_lightning.errors import UserError, printable
from lm_lightning.inference.generation import generate

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")  # safe for colour blindness
DASHES = ("none", "6 3", "2 3")
AXIS_TITLES = ("Training tokens", "Training FLOPs", "Seconds of training")
PROMPT = "The"


def render(standings: list[Standing], description: str, notes: list[str]) -> str:
    template = files(__package__).joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    configs = [
        {
            "name": standing.name,
            "cells": tables.cells(standing),
            "colour": COLOURS[place % len(COLOURS)],
            "dashes": DASHES[place // len(COLOURS) % len(DASHES)],
            "sample": _sample(standing),
        }
        for place, standing in enumerate(standings)
    ]
    figures = {"Validation": _charts(standings, "val/bpb", 0), "Training": _charts(standings, "train/bpb", 0.1)}
    return environment.from_string(template).render(
        description=description, notes=notes, configs=configs, figures=figures, tables=tables, frame=chart
    )


def _charts(standings: list[Standing], key: str, ignored: float) -> list[chart.Chart]:
    """A chart for each x axis. The first `ignored` fraction of a run is too steep to set the y scale."""
    groups = [standing.curves(key) for standing in standings]
    tops = [each[key][each[AXES[0]] >= ignored * each[AXES[0]][-1]].max() for group in groups for each in group]
    return [
        chart.Chart([[(curve[axis], curve[key]) for curve in group] for group in groups], title, max(tops))
        for axis, title in zip(AXES, AXIS_TITLES, strict=True)
        if tops
    ]


def _sample(standing: Standing) -> tuple[str, str] | None:
    """A prompt, and its continuation by the first seed's model."""
    settings, folder = standing.entrant.settings, next(iter(standing.folders.values()))
    if not settings["sample_tokens"]:
        return None
    prompt = settings["sample_prompt"] or PROMPT
    try:
        model = load(folder.last, settings["model.class_path"])
        text = "".join(generate(model, prompt, max_new_tokens=settings["sample_tokens"], top_k=40, seed=0))
    except UserError as error:  # the report is still useful without a sample
        prompt, text = "", f"[no sample: {error}]"
    return printable(prompt), printable(text)
