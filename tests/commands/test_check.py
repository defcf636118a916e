"""The page on adding an architecture, run as a reader would: from a folder of their own."""

import json
import math
import re
import shlex
import sys
from pathlib import Path

import pytest

from lm_lightning import UserError
from lm_lightning.__main__ import run

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL))
CHECK, FIT, GENERATE = (shlex.split(line)[1:] for line in BLOCKS["sh"].splitlines())


@pytest.fixture
def example(tmp_path, monkeypatch):
    (tmp_path / "window.py").write_text(BLOCKS["python"])
    (tmp_path / "window.yaml").write_text(BLOCKS["yaml"])
    (tmp_path / "text.txt").write_text("".join(f"The square of {n} is {n * n}.\n" for n in range(1000)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "window.py"
    sys.modules.pop("window", None)


def test_the_example_passes_check_trains_and_generates(example, capsys):
    run(CHECK)
    rows = capsys.readouterr().out.splitlines()[1:]
    assert len(rows) == 9 and all(row.startswith("pass") and f"| {row[6:37].strip()} |" in PAGE for row in rows)

    run([*FIT, "--data.path", "text.txt", "--trainer.max_steps", "20"])
    assert json.loads(Path("runs/window/result.json").read_text())["val/loss"] < math.log(257) / 2
    capsys.readouterr()
    run([*GENERATE, "--temperature", "0"])
    assert len(capsys.readouterr().out) > 20
    with pytest.raises(UserError, match="--model"):
        run([word for word in GENERATE if word not in ("--model", "window.Window")])


@pytest.mark.parametrize(
    ("sound", "faulty", "check", "where"),
    [
        ("(0, 0, past, 0)", "(0, 0, past - 1, 1)", "no leak from the future", "blocks.0"),
        (
            "return self.norm(x)",
            "return F.layer_norm(x, x.shape[-1:])",
            "every parameter has a gradient",
            "norm.weight",
        ),
    ],
)
def test_check_fails_a_planted_fault_and_says_where(example, capsys, sound, faulty, check, where):
    example.write_text(BLOCKS["python"].replace(sound, faulty))
    with pytest.raises(UserError, match=check):
        run(CHECK)
    assert re.search(f"^FAIL +{check} .*{where}", capsys.readouterr().out, re.MULTILINE)
