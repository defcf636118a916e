import itertools

import lightning as L
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lm_lightning import UserError
from lm_lightning.batch import IGNORE
from lm_lightning.data import Recall, SelectiveCopy, StateTracking
from lm_lightning.models import LanguageModel
from tests.runs import assert_same_run, result, run
from tests.training.faults import plant

NUMBERS = st.integers(0, 10**6)


def drawn(probe, number, length):
    window = probe.window("train", length, 0, number)
    return window["inputs"].tolist(), window["targets"].tolist()


@given(NUMBERS, st.integers(1, 8), st.sampled_from([24, 96]))
def test_recall_asks_once_for_the_value_of_each_key(number, pairs, length):
    inputs, targets = drawn(Recall(pairs, keys=9, seq_len=24), number, length)
    table = dict(zip(inputs[: 2 * pairs : 2], inputs[1 : 2 * pairs : 2], strict=True))
    assert targets == [IGNORE] * 2 * pairs + [table.pop(key) if key else IGNORE for key in inputs[2 * pairs :]]
    assert not table


@given(NUMBERS, st.integers(2, 8))
def test_copying_asks_for_the_items_in_order(number, items):
    inputs, targets = drawn(SelectiveCopy(items, seq_len=20), number, 20)
    assert targets == [IGNORE] * (20 - items) + [item for item in inputs[:-items] if item]
    assert len(set(inputs[-items:])) == 1


@given(NUMBERS, st.integers(2, 4))
def test_state_tracking_asks_for_the_arrangement_so_far(number, elements):
    inputs, targets = drawn(StateTracking(elements, seq_len=16), number, 16)
    orders, state = list(itertools.permutations(range(elements))), torch.arange(elements)
    for move, target in zip(inputs, targets, strict=True):
        state = state[list(orders[move])]
        assert tuple(state.tolist()) == orders[target]


def test_held_out_sequences_are_never_trained_on_even_when_there_are_few():
    probe = StateTracking(seq_len=8)  # 256 sequences in all
    held_out = [{each["inputs"].tobytes() for each in probe.scoring_windows(split)} for split in ("validation", "test")]
    trained = {probe.window("train", 8, seed, number)["inputs"].tobytes() for seed in (0, 1) for number in range(1000)}
    assert (
        len(trained) > 200 and all(held_out) and len(trained.union(*held_out)) == len(trained) + sum(map(len, held_out))
    )


def test_a_task_that_does_not_fit_is_refused():
    with pytest.raises(UserError, match=r"--data\.seq_len 96"):
        Recall(32)
    with pytest.raises(UserError, match="too few different sequences"):
        StateTracking(seq_len=1).check("fit")


class Parity(LanguageModel):
    """Right for the first 16 positions, and wrong after them."""

    def __init__(self):
        super().__init__(2)
        self.blocks, self.head = [], nn.Identity()

    def hidden(self, ids, cache=None):
        return nn.functional.one_hot((ids.cumsum(1) + (torch.arange(ids.shape[1]) >= 16)) % 2, 2).float()


def test_accuracy_is_the_share_of_right_answers_at_each_length_in_a_plain_trainer():
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (scores,) = trainer.validate(Parity(), StateTracking(seq_len=16, val_sequences=5, batch_size=3), verbose=False)
    assert [scores[f"val/{name}"] for name in ("accuracy", "accuracy_2x", "accuracy_4x", "chance")] == [
        1,
        0.5,
        0.25,
        0.5,
    ]


def test_a_run_on_a_probe_resumes_exactly_and_skips_lengths_that_the_model_refuses(tmp_path, capsys):
    words = ["fit", "--config", "configs/gclm.yaml", "--config", "configs/data/recall.yaml", "--size", "20k"]
    words += ["--data.val_sequences", 4, "--global_batch_size", 2, "--trainer.max_steps", 4, "--run_dir"]
    run(*words, tmp_path / "whole")
    assert "chance" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        run(*words, tmp_path / "run", *plant("Signal", step=1))
    run(*words, tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert "val/accuracy" in result(tmp_path / "run") and "val/accuracy_2x" not in result(tmp_path / "run")
