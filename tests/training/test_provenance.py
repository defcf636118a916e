"""A run records the code that trained it."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest

from lm_lightning.storage import RUN
from lm_lightning.training.run import source
from lm_lightning.training.run.source import source_digests
from tests.runs import result, run, saved, tiny, write_corpus

PACKAGE = Path(source.__file__).parents[2]
OWN = {
    "net.py": "from lm_lightning.models import GCLM\nfrom parts import scale\n"
    "class Net(GCLM):\n"
    "    def hidden(self, ids, cache=None):\n"
    "        from late import SHIFT\n"
    "        return scale(super().hidden(ids, cache)) + SHIFT\n",
    "late.py": "SHIFT = 0\n",
    "parts/__init__.py": "from .scaling import scale\nfrom .unused import other\n",
    "parts/scaling.py": "from . import constants\ndef scale(x):\n    return x * constants.GAIN\n",
    "parts/constants.py": "GAIN = 1\n",
    "parts/unused.py": "other = 1\n",
    "mixing.py": "from torch import nn\nclass mixer(nn.Module): ...\n",
    "option.py": "class Activation: ...\n",
}


def config(model, **arguments):
    return {
        "model": {"class_path": model, "init_args": arguments},
        "objective": {"class_path": "lm_lightning.objectives.NextToken"},
        "data": {"class_path": "lm_lightning.data.LocalText"},
    }


CONFIGS = {
    "gpt": config("lm_lightning.models.GPT"),
    "gclm": config("lm_lightning.models.GCLM"),
    "hybrid": config("lm_lightning.models.Hybrid", mixers=["attention", "mixing.mixer"]),
    "own": config("net.Net", activation="option.Activation"),
}


@pytest.fixture
def own(tmp_path, monkeypatch):
    for name, text in OWN.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in list(sys.modules):
        if name.partition(".")[0] in ("net", "late", "parts", "mixing"):
            del sys.modules[name]


def test_an_edit_changes_the_digests_of_just_what_uses_it(own, monkeypatch):
    after = {name: source_digests(each) for name, each in CONFIGS.items()}

    def changed_by(path, line="EDITED = 1\n"):
        before = dict(after)
        if path.is_relative_to(PACKAGE):
            monkeypatch.setitem(source.AT_START, str(path), path.read_bytes() + line.encode())
        else:
            path.write_text(path.read_text() + line)
        after.update({name: source_digests(each) for name, each in CONFIGS.items()})
        return {(name, key) for name in CONFIGS for key in after[name] if after[name][key] != before[name][key]}

    def models(*names):
        return {(name, "code/model") for name in names}

    assert changed_by(PACKAGE / "models/gpt.py") == models("gpt")
    assert changed_by(PACKAGE / "models/layers.py") == models("gpt", "hybrid")
    assert changed_by(PACKAGE / "objectives/next_token.py") == {(name, "code/objective") for name in CONFIGS}
    assert changed_by(PACKAGE / "data/text/order.py") == {(name, "code/corpus") for name in CONFIGS}
    assert changed_by(PACKAGE / "models/hybrid/attention.py") == models("hybrid")
    assert changed_by(PACKAGE / "models/gclm.py") == models("gclm", "own")  # this Hybrid has no gclm mixer
    assert changed_by(own / "mixing.py") == models("hybrid")
    for name in ("net.py", "late.py", "parts/constants.py", "option.py"):
        assert changed_by(own / name) == models("own"), name
    assert not changed_by(own / "parts/unused.py")
    assert not changed_by(own / "net.py", '\n\n# a comment\n"""A docstring."""\n')


@pytest.mark.parametrize("section", ["optimizer", "lr_scheduler"])
def test_an_edit_to_ones_own_optimiser_or_scheduler_changes_the_models_digest(own, section):
    mine = CONFIGS["gpt"] | {section: {"class_path": "option.Activation"}}
    stock = CONFIGS["gpt"] | {section: {"class_path": "torch.optim.SGD"}}
    before = source_digests(mine)
    (own / "option.py").write_text("class Activation:\n    momentum = 0.5\n")
    assert source_digests(mine)["code/model"] != before["code/model"]
    assert source_digests(stock) == source_digests(CONFIGS["gpt"])


def test_a_run_resumed_across_an_edit_says_so_and_records_both(own, caplog):
    def git(*words):
        command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", *words]
        return subprocess.run(command, cwd=own, capture_output=True, text=True, check=True).stdout.strip()

    def fit(steps):
        caplog.clear()
        command = tiny(own / "run", text, "--sample_tokens", 0, "--trainer.logger", "false", steps=steps)
        run(*command[:3], "--model", "net.Net", *command[3:])
        return result(own / "run")

    text = write_corpus(own)
    git("init")
    git("add", ".")
    git("commit", "-m", "First")
    fit(1)
    first = fit(2)
    old = source_digests(config("net.Net"))
    assert first.items() >= (old | {"git/commit": git("rev-parse", "HEAD"), "git/dirty": False}).items()
    assert first["version/torch"] == importlib.metadata.version("torch")
    assert "source has changed" not in caplog.text

    (own / "parts/constants.py").write_text("GAIN = 2\n")
    new = source_digests(config("net.Net"))["code/model"]
    assert fit(2)["code/model"] == old["code/model"]  # no step was taken with the new code
    mixed = fit(3)
    assert f"since step 2 (code/model was {old['code/model']} and is {new})" in caplog.text
    assert mixed["code/model"] == f"{old['code/model']} then {new}" and mixed["code/corpus"] == old["code/corpus"]
    history = saved(own / "run")[RUN]["code"]
    assert {step: record["code/model"] for step, record in history.items()} == {0: old["code/model"], 2: new}
