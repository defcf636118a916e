import sys

import pytest
import torch

from lm_lightning import UserError
from tests.runs import run, saved, tiny


def test_an_error_that_quotes_a_checkpoint_imports_nothing(tmp_path, story, monkeypatch):
    run(*tiny(tmp_path / "run", story, steps=1))
    checkpoint = saved(tmp_path / "run")
    checkpoint["lm_lightning_run"]["config"]["data"]["init_args"]["seq_len"] = "class_path 'canary.Mixer' Option 'x'"
    torch.save(checkpoint, tmp_path / "odd.ckpt")
    (tmp_path / "canary.py").write_text("class Mixer: pass")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError):
        run("validate", "--ckpt_path", tmp_path / "odd.ckpt")
    assert "canary" not in sys.modules
