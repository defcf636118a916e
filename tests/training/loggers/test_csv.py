import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lm_lightning.errors import UserError
from lm_lightning.training.loggers import CsvLogger
from lm_lightning.training.loggers.csv import read_metrics
from lm_lightning.training.run.folder import RunFolder
from tests.runs import ROOT

CLEAN = "step,train/loss,lr,val/bpb\n1,5.25,1.5e-05,\n2,4.5,0.003,7.125\n"
ROWS = {1: {"train/loss": 5.25, "lr": 1.5e-5}, 2: {"train/loss": 4.5, "lr": 0.003, "val/bpb": 7.125}}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.strip(),
        "train/loss,step,lr,val/bpb\n5.25,1,1.5e-05,\n4.5,2,0.003,7.125\n",
        CLEAN + "\n,,,\n",
        CLEAN + "3,4.",  # cut short by a crash
        "".join(CLEAN.splitlines(keepends=True)[line] for line in (0, 2, 1)),
    ],
)
def test_a_plain_csv_file_is_read_and_resumed(tmp_path, text):
    folder, logger = RunFolder(tmp_path), CsvLogger(tmp_path)
    folder.metrics.write_bytes(text.encode())
    assert list(read_metrics(folder.metrics).items()) == list(ROWS.items())
    logger.open(folder, 2, 0)
    logger.log_metrics({"train/loss": 4.0}, 3)
    assert folder.metrics.read_text() == CLEAN + "3,4.0,,\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "utf-8"),
        (b"My run\n" + CLEAN.encode(), "names no column `step`"),
        (GERMAN.encode(), "names no column `step`"),
        (CLEAN.replace(".", ",").encode(), "line 2 lacks a step, or does not match"),
        (CLEAN.replace("4.5", "45%").encode(), "45%"),
        (CLEAN.encode() + b",4.875,,\n", "line 4 "),
        (CLEAN.encode() + b"2,4.875,,\n", "line 4 repeats step 2"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_set_aside_whole(tmp_path, caplog, content, cause):
    folder = RunFolder(tmp_path)
    for number in 1, 2:
        folder.metrics.write_bytes(content)
        with pytest.raises(UserError, match=cause):
            read_metrics(folder.metrics)
        logger = CsvLogger(tmp_path)
        logger.open(folder, 2, 0)
        logger.log_metrics({"train/loss": 4.0}, 3)
        assert (tmp_path / f"metrics-unreadable-{number}.csv").read_bytes() == content
        assert cause in caplog.messages[-1] and f"metrics-unreadable-{number}.csv" in caplog.messages[-1]
        assert folder.metrics.read_text() == "step,train/loss\n3,4.0\n"


def test_a_stored_runs_file_is_resumed_unchanged(tmp_path):
    stored = ROOT / "tests/formats/run-1/metrics.csv"
    shutil.copy(stored, tmp_path)
    CsvLogger(tmp_path).open(RunFolder(tmp_path), 3, 384)
    assert (tmp_path / "metrics.csv").read_bytes() == stored.read_bytes()


VALUES = st.dictionaries(st.sampled_from(["a", "b", 'c,"d"']), st.integers(0, 9) | st.floats(allow_nan=False))


@given(st.lists(st.tuples(st.none() | st.integers(0, 5), VALUES), min_size=1, max_size=12))
def test_values_in_any_order_end_in_the_row_of_their_step(tmp_path_factory, calls):
    folder = tmp_path_factory.mktemp("csv")
    logger, expected = CsvLogger(folder), {}
    for step, values in calls:
        logger.log_metrics(values, step)
        expected.setdefault(max(expected, default=0) if step is None else step, {}).update(values)
    assert list(read_metrics(folder / "metrics.csv").items()) == sorted(expected.items())


def test_tensors_and_flags_are_written_as_numbers(tmp_path):
    CsvLogger(tmp_path).log_metrics({"mine": torch.tensor(0.5), "val/partial": True}, 1)
    assert (tmp_path / "metrics.csv").read_text() == "step,mine,val/partial\n1,0.5,1\n"
