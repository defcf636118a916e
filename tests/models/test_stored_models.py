"""Checkpoints written by the first release still give the logits that they gave then."""

import json
from pathlib import Path

import pytest
import torch

from lm_lightning import load

FOLDER = Path(__file__).parents[1] / "formats" / "models_v1"


@pytest.mark.parametrize("name", ["GPT", "Pretrained"])
def test_a_stored_model_opens(name):
    expected = json.loads((FOLDER / "logits.json").read_text())[name]
    logits = load(FOLDER / f"{name}.ckpt")(torch.tensor([[3, 1, 4, 1, 5]]))[0, -1]
    assert logits.tolist() == pytest.approx(expected, abs=1e-4)
