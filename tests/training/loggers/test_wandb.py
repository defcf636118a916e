import csv
import json
import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import wandb
import yaml
from wandb import wandb_agent

from lm_lightning.__main__ import run
from lm_lightning.errors import UserError
from lm_lightning.training.folder import RunFolder
from lm_lightning.training.loggers import WandbLogger
from tests.training.loggers.offline_wandb import OfflineRun, confined

ROOT = Path(__file__).parents[3]
PROMPT = "=<script>"
TINY = {
    "model.width": 16,
    "model.layers": 1,
    "model.global_kernel": 8,
    "data.path": str(Path(shlex.__file__)),
    "data.tokenizer": "bytes",
    "data.seq_len": 16,
    "data.batch_size": 2,
    "data.val_bytes": 300,
    "trainer.max_steps": 12,
    "trainer.log_every_n_steps": 1,
    "val_every": 5,
    "sample_tokens": 4,
    "sample_prompt": PROMPT,
}
FIT = ["fit", "-c", "configs/gclm.yaml", "-c", "configs/logger/wandb.yaml", "--run_dir", "run"]
FIT += [f"--{name}={value}" for name, value in TINY.items()]


class Fault(L.Callback):
    """A signal as a validation starts or after a step; without a name, an exception."""

    def __init__(self, step: int, name: str | None = None, validating: bool = False):
        self.step, self.signum, self.validating = step, name and signal.Signals[name], validating

    def on_validation_start(self, trainer, _):
        if self.validating and trainer.global_step == self.step:
            os.kill(os.getpid(), self.signum)

    def on_train_batch_start(self, trainer, *_):
        if not self.validating and trainer.global_step == self.step:
            if not self.signum:
                raise ZeroDivisionError
            os.kill(os.getpid(), self.signum)


def fault(**arguments):
    spec = {"class_path": "tests.training.loggers.test_wandb.Fault", "init_args": arguments}
    return f"--trainer.callbacks+={json.dumps(spec)}"


def in_csv(folder, key):
    with (folder / "metrics.csv").open() as file:
        return [(int(row["step"]), float(row[key])) for row in csv.DictReader(file) if row[key]]


@pytest.fixture
def env(tmp_path, caplog):
    caplog.set_level(logging.INFO, "lm_lightning")
    with confined(tmp_path) as patch:
        yield patch


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Saved at step 5, killed at 7, crashed at 8, stopped inside the validation of step 10, and then finished."""
    base = tmp_path_factory.mktemp("resumed")
    with confined(base) as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        command = [sys.executable, "-m", "lm_lightning", *FIT, fault(step=7, name="SIGKILL")]
        killed = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        with pytest.raises(ZeroDivisionError):
            run([*FIT, fault(step=8)])
        with pytest.raises(SystemExit):
            run([*FIT, fault(step=10, name="SIGTERM", validating=True)])
        assert [step for step, _ in in_csv(base / "run", "val/bpb")] == [5]
        run([*FIT, "--trainer.logger.checkpoints", "all", "--trainer.logger.tags", "[a, b]"])
    return base / "run", OfflineRun(base / "run"), killed


def test_a_killed_and_a_stopped_run_go_on_as_one_with_no_lost_or_doubled_step(resumed):
    folder, logged, _ = resumed
    assert len(logged.files) == 4
    assert {start.run_id for start in logged.starts} == {RunFolder(folder).run_id}
    assert [step for step, _ in logged.series("train/loss")] == list(range(1, 13))
    assert [step for step, _ in logged.series("val/bpb")] == [5, 10, 12]
    for key in ("train/loss", "train/bpb", "val/bpb", "val/ppl", "lr", "grad_norm"):
        assert logged.series(key) == in_csv(folder, key)
    assert [step for step, _ in logged.series("perf/tokens_per_s")] == list(range(1, 13))
    own_steps = [row["_step"] for row in logged.rows]
    assert own_steps == sorted(set(own_steps))  # the server drops a row that does not advance


def test_tokens_are_the_x_axis(resumed):
    _, logged, _ = resumed
    assert {axis.step_metric for axis in logged.axes if axis.glob_name == "*"} == {"train/tokens"}
    assert all(row["train/tokens"] == 32 * row["step"] for row in logged.rows)


def test_the_run_holds_the_config_and_the_best_scores(resumed):
    folder, logged, _ = resumed
    assert logged.config.keys() >= yaml.safe_load((folder / "config.yaml").read_text()).keys()
    assert (logged.config["model"]["width"], logged.config["model"]["optim"]["name"]) == (16, "muon")
    assert logged.summary["best/val/bpb"] == min(bpb for _, bpb in in_csv(folder, "val/bpb"))
    start = logged.starts[-1]
    assert (start.project, start.display_name, start.tags) == ("lm-lightning", "run", ["a", "b"])


def test_the_tables_hold_every_sample_and_the_loss_by_position(resumed):
    folder, logged, _ = resumed
    assert [row[:3] for row in logged.table("samples")] == [[step, 32 * step, PROMPT] for step in (5, 10, 12)]
    expected = [[n, in_csv(folder, f"val/position/{n}")[-1][1]] for n in (1, 2, 4, 8, 16)]
    assert logged.table("val/by_position_table") == expected


def test_checkpoints_become_artifacts_only_on_request(resumed):
    models = [artifact for artifact in resumed[1].artifacts if artifact.type == "model"]
    assert [json.loads(model.metadata)["step"] for model in models] == [10, 12]  # of the last start only
    assert Path(models[-1].manifest.contents[0].local_path).read_bytes() == RunFolder(resumed[0]).last.read_bytes()


def test_wandb_adds_one_line_to_the_output(resumed):
    lines = [line for line in (resumed[2].stdout + resumed[2].stderr).splitlines() if "wandb" in line.lower()]
    assert len(lines) == 1 and "wandb sync" in lines[0]


def test_validate_logs_its_scores_in_a_run_of_its_own(resumed, env, tmp_path):
    checkpoint = str(RunFolder(resumed[0]).last)
    run(["validate", "--ckpt_path", checkpoint, "-c", "configs/logger/wandb.yaml", "--output", "scores.json"])
    logged, scores = OfflineRun(tmp_path), json.loads(Path("scores.json").read_text())
    assert [bpb for _, bpb in logged.series("val/bpb")] == [scores["val/bpb"]] == [logged.summary["val/bpb"]]
    assert logged.starts[0].run_id != resumed[1].starts[0].run_id


def opened(path, **options):
    folder, logger = RunFolder(path), WandbLogger(**options)
    if not folder.run_id:
        folder.new_id()
    logger.open(folder, 0, 0)
    return logger


def log_steps(logger, *steps):
    for step in steps:
        logger.log_metrics({"train/loss": 1.0, "train/tokens": step}, step)
    logger.close(None)


@pytest.mark.parametrize(("key", "reason"), [("", "no W&B key"), ("0" * 40, "cannot be reached")])
def test_no_key_or_no_network_gives_an_offline_run_and_the_way_to_sync_it(env, tmp_path, caplog, key, reason):
    env.setenv("WANDB_MODE", "online")
    env.setenv("WANDB_HTTP_TIMEOUT", "1")
    if key:
        env.setenv("WANDB_API_KEY", key)
    env.setattr("wandb.sdk.lib.wbauth.prompt.prompt_and_save_api_key", lambda **_: pytest.fail("it prompted"))
    log_steps(opened(tmp_path / "my run"), 1)
    logged = OfflineRun(tmp_path / "my run")
    assert logged.series("train/loss") == [(1, 1.0)]
    assert reason in caplog.text
    pattern = Path(shlex.split(caplog.text.partition("wandb sync ")[2])[0])
    assert list(pattern.parent.glob(pattern.name)) == [logged.files[0].parent]


def test_disabled_mode_writes_no_run(env, tmp_path):
    env.setenv("WANDB_MODE", "disabled")
    log_steps(opened(tmp_path / "run"), 1)
    assert not OfflineRun(tmp_path / "run").files


def test_the_other_ranks_start_no_run(env, tmp_path):
    env.setattr(L.pytorch.utilities.rank_zero_only, "rank", 1)
    logger = WandbLogger()
    getattr(logger, "experiment", None)  # as Lightning does before `setup`
    logger.log_hyperparams({"a": 1})
    logger.log_metrics({"val/bpb": 2.0}, 1)
    logger.finalize("success")
    assert not OfflineRun(tmp_path).files


def test_a_value_that_comes_late_for_its_row_is_not_dropped(env, tmp_path):
    logger = opened(tmp_path)
    logger.log_metrics({"val/bpb": 2.0}, 3)
    logger.save()
    logger.log_metrics({"mine": 7.0}, 2)  # Lightning's `self.log` counts steps from 0
    log_steps(logger, 4)
    assert OfflineRun(tmp_path).series("mine") == [(4, 7.0)]


@pytest.mark.parametrize(("run_id", "steps"), [("0123456789ab", [8]), ("another", [7, 8])])
def test_a_marker_of_format_1_holds_back_only_its_own_runs_steps(env, tmp_path, run_id, steps):
    shutil.copy(ROOT / "tests/formats/wandb_marker_v1.json", tmp_path / "wandb.json")
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "id": run_id}))
    log_steps(opened(tmp_path), 7, 8)
    assert [row["step"] for row in OfflineRun(tmp_path).rows] == steps


def test_a_file_cut_short_by_a_kill_is_continued_from_its_last_whole_row(env, tmp_path):
    log_steps(opened(tmp_path), *range(1, 1001))
    (tmp_path / "wandb.json").unlink()  # only a clean end writes what was sent
    file = OfflineRun(tmp_path).files[0]
    assert file.stat().st_size > 70_000  # records run across blocks
    os.truncate(file, 70_000)
    assert 0 < len(OfflineRun(tmp_path).rows) < 1000
    log_steps(opened(tmp_path), *range(1, 1001))
    assert [row["step"] for row in OfflineRun(tmp_path).rows] == list(range(1, 1001))


def test_a_bad_project_name_and_a_damaged_marker_are_named(env, tmp_path):
    with pytest.raises(UserError, match="project name"):
        opened(tmp_path, project="a/b")
    (tmp_path / "wandb.json").write_text("{")
    with pytest.raises(UserError, match=r"wandb\.json is damaged"):
        opened(tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="the sweep's command needs sh")
def test_each_trial_of_the_sweep_gets_its_own_folder_and_logs_into_the_agents_run(env, tmp_path):
    sweep = yaml.safe_load((ROOT / "configs/sweep.yaml").read_text())
    python = tmp_path / "bin" / "python"  # shows its arguments, so that the trial can run in this process
    python.parent.mkdir()
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    env.setenv("PATH", f"{python.parent}{os.pathsep}{os.environ['PATH']}")
    for name, value in {"SWEEP_ID": "s1", "PROJECT": "tuning", "RUN_ID": "", "SWEEP_PARAM_PATH": ""}.items():
        env.setenv(f"WANDB_{name}", value)
    started = []
    env.setattr(wandb_agent, "AgentProcess", lambda command, **_: started.append(command) or SimpleNamespace())
    agent = wandb_agent.Agent.__new__(wandb_agent.Agent)
    vars(agent).update(_sweep_command=sweep["command"], _run_processes={})
    vars(agent).update(dict.fromkeys(["_in_jupyter", "_function", "_forward_signals"]))

    for trial, layers in (("one", 2), ("two", 4)):
        drawn = {name: space.get("min", layers) for name, space in sweep["parameters"].items()}
        arguments = {name: {"value": value} for name, value in (TINY | {"trainer.max_steps": 1} | drawn).items()}
        agent._command_run({"run_id": trial, "program": "", "args": arguments})
        words = subprocess.run(started[-1], capture_output=True, text=True, check=True).stdout.splitlines()
        assert words[:2] == ["-m", "lm_lightning"]
        run(words[2:])
        wandb.teardown()
        logged = OfflineRun(tmp_path / "runs" / "sweep-s1" / trial)
        assert [(start.run_id, start.sweep_id, start.project) for start in logged.starts] == [(trial, "s1", "tuning")]
        assert logged.config["model"]["layers"] == layers
        assert logged.series(sweep["metric"]["name"])
