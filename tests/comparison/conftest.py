import csv
import json
import shlex
import shutil
from pathlib import Path

import pytest

from lm_lightning import UserError
from lm_lightning.comparison import process, scores
from lm_lightning.comparison.terms import Entrant
from lm_lightning.training.run.folder import RunFolder
from tests.comparison.folders import write_config
from tests.runs import ROOT, run


@pytest.fixture
def configs(tmp_path, monkeypatch):
    """Two configs that disagree about everything that must be equal."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    shutil.copy(shlex.__file__, "text.txt")
    first = {"tokenizer": "bytes", "seq_len": 16, "batch_size": 2}
    write_config("a", "GCLM", {"global_kernel": 8}, first, trainer={"max_steps": 1})
    other = {"tokenizer": "bpe:300", "seq_len": 8, "batch_size": 3, "insert_separator": "before"}
    write_config("b", "GPT", {}, other, trainer={"max_epochs": 9}, global_batch_size=6, seed_everything=7)
    Path("watch.yaml").write_text("trainer: {callbacks: [{class_path: tests.comparison.test_session.Watch}]}")


@pytest.fixture
def started(monkeypatch):
    """The runs that were started, which stay in this process."""
    names = []

    def fit_here(arguments, log, slot, on_exit):
        names.append(log.parent.relative_to("out/runs").as_posix())
        try:
            run("fit", *arguments)
            on_exit(None)
        except UserError as error:
            on_exit(str(error))
        return lambda: None

    monkeypatch.setattr(process, "launch", fit_here)
    return names


@pytest.fixture
def ranked(tmp_path):
    """Standings from made-up runs, given as {name: [final BPB of each seed, or None if it did not finish]}."""

    def folder(path, bpb, more):
        run = RunFolder(path)
        path.mkdir()
        if bpb is not None:
            sizes = {"parameters/total": 2000, "perf/tokens_per_s": 500.0, "perf/memory_gb": 0.5}
            run.result.write_text(json.dumps({"val/bpb": bpb} | sizes | more))
            with run.metrics.open("w", newline="") as file:
                csv.writer(file).writerows(
                    [
                        ["step", "train/tokens", "perf/flops", "perf/train_seconds", "train/bpb", "val/bpb"],
                        [1, 100, 1e6, 1.0, bpb + 2, ""],
                        [2, 200, "", "", "", bpb + 1],
                        [4, 400, 4e6, 7.0, bpb, bpb],
                    ]
                )
        return run

    def rank(finals, more=None):
        return scores.rank(
            [
                (
                    Entrant(name, "", {"sample_tokens": 0}, False, "bytes", True),
                    [folder(tmp_path / f"{place}-{seed}", bpb, more or {}) for seed, bpb in enumerate(values)],
                )
                for place, (name, values) in enumerate(finals.items())
            ]
        )

    return rank
