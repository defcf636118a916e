"""The round trip through an exported folder."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import lm_lightning.hf


def reloaded(model, folder, **options):
    lm_lightning.hf.export(model, folder)
    return AutoModelForCausalLM.from_pretrained(folder, **options), AutoTokenizer.from_pretrained(folder)
