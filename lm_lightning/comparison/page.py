"""report.html: a self-contained page without scripts."""

from importlib.resources import files

import jinja2

from lm_lightning.checkpoint import load
from lm_lightning.comparison import chart
from lm_lightning.comparison.scores import Standing
from lm_lightning.comparison.sections import Section
from lm_lightning.errors import UserError, printable
from lm_lightning.inference.generation import generate

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")  # safe for colour blindness
DASHES = ("none", "6 3", "2 3")
PROMPT = "The"


def render(names: list[str], sections: list[Section], sampled: list[Standing]) -> str:
    template = files(__package__).joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    styles = {
        name: {"colour": COLOURS[place % len(COLOURS)], "dashes": DASHES[place // len(COLOURS) % len(DASHES)]}
        for place, name in enumerate(names)
    }
    samples = {standing.name: sample for standing in sampled if (sample := _sample(standing))}
    return environment.from_string(template).render(styles=styles, sections=sections, samples=samples, frame=chart)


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
