import shlex
import shutil
from pathlib import Path

import pytest

from lm_lightning import UserError
from lm_lightning.comparison import process
from tests.comparison.folders import write_config
from tests.runs import ROOT, run


@pytest.fixture
def configs(tmp_path, monkeypatch):
    """Two architectures, with budgets and a seed that a comparison must ignore."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    shutil.copy(shlex.__file__, "text.txt")
    first = {"tokenizer": "bytes", "seq_len": 16, "batch_size": 2}
    write_config("a", "GCLM", {"global_kernel": 8}, first, trainer={"max_steps": 1})
    write_config("b", "GPT", {}, first, trainer={"max_epochs": 9}, seed_everything=7)
    Path("watch.yaml").write_text("trainer: {callbacks: [{class_path: tests.comparison.test_session.Watch}]}")


@pytest.fixture
def started(monkeypatch):
    """The runs that were started, which stay in this process."""
    names = []

    def fit_here(argv, log, slot):
        names.append(log.parent.relative_to("out/runs").as_posix())
        try:
            run(*argv)
        except UserError as error:
            log.write_text(f"error: {error}")
            return process.Child(lambda: 1, lambda: None)
        log.touch()
        return process.Child(lambda: 0, lambda: None)

    monkeypatch.setattr(process, "launch", fit_here)
    return names
