"""Checkpoints written by the first release still give the logits that they gave then."""

import json
from pathlib import Path

import pytest
import torch

from lm_lightning import load

FOLDER = Path(__file__).parents[1] / "formats" / "models_v1"
OURS = ["GCLM", "GPT", "RWKV", "RWKV7", "SpikeWhale"]


@pytest.mark.parametrize("name", [*OURS, "Pretrained"])
def test_a_stored_model_opens(name):
    expected = json.loads((FOLDER / "logits.json").read_text())[name]
    logits = load(FOLDER / f"{name}.ckpt")(torch.tensor([[3, 1, 4, 1, 5]]))[0, -1]
    assert logits.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", OURS)
def test_parameters_keep_the_order_and_groups_that_stored_optimiser_state_relies_on(name):
    model, stored = load(FOLDER / f"{name}.ckpt"), torch.load(FOLDER / f"{name}.ckpt")["state_dict"]
    assert [path for path, _ in model.named_parameters(remove_duplicate=False)] == list(stored)
    groups = json.loads((FOLDER / "groups.json").read_text())[name]
    assert [model.parameter_group(*named) for named in model.named_parameters()] == groups.split()
