"""The real W&B client, online against a loopback server."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.request import urlopen

import lightning as L
import pytest
import wandb
import yaml

from lm_lightning import storage
from lm_lightning.errors import UserError
from lm_lightning.training.loggers import WandbLogger, wandb_session
from lm_lightning.training.loggers.csv import read_metrics
from lm_lightning.training.run.folder import RunFolder
from tests.runs import ROOT, Job, run, tiny
from tests.training.loggers.wandb_client import online

PROMPT = "=<script>"
OVERLAY = ["--config", "configs/logger/wandb.yaml"]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Interrupt(L.Callback):
    """Sends this process a signal after a step, or as its validation starts. Without a signal, it raises."""

    def __init__(self, step: int, name: str | None = None, validating: bool = False):
        self.step, self.name, self.validating = step, name, validating

    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_step, trainer.validating) != (self.step, self.validating):
            return
        if not self.name:
            raise ZeroDivisionError
        if self.name == "SIGKILL":
            wait_until(self.server_has_the_step)
        self.step = None
        signal.raise_signal(signal.Signals[self.name])

    on_validation_batch_start = on_train_batch_start

    def server_has_the_step(self):
        with urlopen(os.environ["WANDB_BASE_URL"] + "/runs") as reply:
            rows = [row for each in json.load(reply).values() for row in each["lines"].values()]
        return any(row["step"] >= self.step - 1 for row in rows)


def interrupt(**arguments):
    return "--trainer.callbacks+=" + json.dumps(
        {"class_path": "tests.training.loggers.test_wandb.Interrupt", "init_args": arguments}
    )


def in_csv(folder, key):
    return [(step, row[key]) for step, row in read_metrics(folder / "metrics.csv").items() if key in row]


def shell(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    environment.pop("WANDB_SERVICE", None)  # as in a new terminal
    done = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def sync_as_told(caplog):
    shell("wandb sync " + caplog.text.rpartition("wandb sync ")[2].splitlines()[0])


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, story):
    """A run that was saved at step 5, killed at 7, crashed at 8, stopped in the validation of 10 and then finished."""
    base = tmp_path_factory.mktemp("resumed")
    options = [*OVERLAY, "--val_every", 5, "--sample_prompt", PROMPT]
    fit = tiny(base / "first", story, *options)
    with online(base) as server:
        killed = Job([*fit, interrupt(step=7, name="SIGKILL")])
        assert killed.wait() == [-signal.SIGKILL], killed.output
        with pytest.raises(ZeroDivisionError):
            run(*fit, interrupt(step=8))
        with pytest.raises(SystemExit):
            run(*fit, interrupt(step=10, name="SIGTERM", validating=True))
        assert [step for step, _ in in_csv(base / "first", "val/bpb")] == [5]
        run(*fit, "--trainer.logger.checkpoints", "all", "--trainer.logger.tags", "[a, b]")
    assert [*server.runs] == [RunFolder(base / "first").run_id]
    return base / "first", *server.runs.values(), killed.output


def test_a_killed_and_a_stopped_run_resume_as_one_with_no_lost_or_doubled_step(resumed):
    folder, logged, _ = resumed
    assert [step for step, _ in logged.series("train/loss")] == list(range(1, 13))
    assert [step for step, _ in logged.series("val/bpb")] == [5, 10, 12]
    for key in ("train/loss", "train/bpb", "val/bpb", "val/ppl", "lr", "grad_norm"):
        assert logged.series(key) == in_csv(folder, key)
    assert [step for step, _ in logged.series("perf/tokens_per_s")] == list(range(1, 13))
    own_steps = [row["_step"] for row in logged.rows]
    assert own_steps == sorted(set(own_steps))
    assert logged.exit_code == 0


def test_tokens_are_the_x_axis(resumed):
    _, logged, _ = resumed
    axes = logged.config["_wandb"]["m"]  # the fields are numbered: 1 is a name, 2 a pattern, 5 the place of its axis
    # wandb 0.30 replaces the pattern "*" with an entry for each metric.
    for_loss = [axis for axis in axes if axis.get("2") == "*" or axis.get("1") == "train/loss"]
    assert {axes[axis["5"] - 1]["1"] for axis in for_loss} == {"train/tokens"}
    assert all(row["train/tokens"] == 128 * row["step"] for row in logged.rows)


def test_the_run_holds_the_config_and_the_best_scores(resumed):
    folder, logged, _ = resumed
    assert logged.config.keys() >= storage.flatten(yaml.safe_load((folder / "config.yaml").read_text())).keys()
    assert (logged.config["model.width"], logged.config["model.optim.name"]) == (16, "muon")
    assert logged.summary["best/val/bpb"] == min(bpb for _, bpb in in_csv(folder, "val/bpb"))
    assert [logged.about[key] for key in ("project", "displayName", "tags")] == ["lm-lightning", "first", ["a", "b"]]


def test_the_tables_hold_every_sample_and_the_loss_by_position(resumed):
    folder, logged, _ = resumed
    assert [row[:3] for row in logged.table("samples")] == [[step, 128 * step, PROMPT] for step in (5, 10, 12)]
    expected = [[n, in_csv(folder, f"val/position/{n}")[-1][1]] for n in (1, 2, 4, 8, 16, 32)]
    assert logged.table("val/by_position_table") == expected


def test_checkpoints_become_artifacts_only_on_request(resumed):
    models = [artifact for artifact in resumed[1].artifacts if artifact["artifactTypeName"] == "model"]
    assert [json.loads(model["metadata"])["step"] for model in models] == [10, 12]  # only the last start asked


def test_wandb_adds_one_line_to_the_output(resumed):
    lines = [line for line in resumed[2].splitlines() if "wandb" in line.lower() or "127.0.0.1" in line]
    assert len(lines) == 1 and f"/me/lm-lightning/runs/{resumed[1].about['name']}" in lines[0]


def test_validate_logs_its_scores_in_a_run_of_its_own(resumed, server):
    run("validate", "--ckpt_path", RunFolder(resumed[0]).last, *OVERLAY, "--output", "scores.json")
    (logged,), scores = server.runs.values(), json.loads(Path("scores.json").read_text())
    assert [bpb for _, bpb in logged.series("val/bpb")] == [scores["val/bpb"]] == [logged.summary["val/bpb"]]
    assert logged.about["name"] != resumed[1].about["name"]


def opened(path, step=0, **options):
    folder, logger = RunFolder(path), WandbLogger(**options)
    if not folder.run_id:
        folder.new_id()
    logger.open(folder, step, step)
    return logger


def train(logger, *steps):
    for step in steps:
        logger.log_metrics({"train/loss": 1.0, "train/tokens": step}, step)
        logger.save()
        logger.log_sample("The", " end", step, step)
        logger.save()
    return logger


def steps(server):
    (logged,) = server.runs.values()
    return [step for step, _ in logged.series("train/loss")]


def test_an_offline_run_that_repeated_steps_syncs_with_each_step_once(server, monkeypatch, caplog):
    monkeypatch.delenv("WANDB_API_KEY")
    with monkeypatch.context() as patch:
        patch.setattr("wandb.sdk.lib.wbauth.prompt.prompt_and_save_api_key", lambda **_: pytest.fail("it prompted"))
        train(opened("my run"), 1, 2, 3).close(None)
        time.sleep(1)  # W&B names the folder of each start by the second
        train(opened("my run", step=1), 2, 3, 4).close(None)
    assert "no W&B key" in caplog.text and not server.runs
    monkeypatch.setenv("WANDB_API_KEY", server.env["WANDB_API_KEY"])
    sync_as_told(caplog)
    assert steps(server) == [1, 2, 3, 4]
    assert [row[0] for row in server.runs[RunFolder("my run").run_id].table("samples")] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("failing", "answer"),
    [
        ("", (401, "{}")),
        ("", (200, "<html>Sign in</html>")),
        ("", (200, '{"data": {}}')),
        ("", None),
        ("UpsertBucket", (403, "{}")),
        ("UpsertBucket", (503, "")),
    ],
)
def test_a_server_that_does_not_take_the_run_gives_an_offline_run(server, monkeypatch, caplog, failing, answer):
    monkeypatch.setattr(wandb_session, "CONNECT_SECONDS", 1)
    server.fault = lambda operation: answer if failing in operation else None
    if not answer:
        server.__exit__()
    train(opened("run"), 1, 2).close(None)
    assert "cannot be reached, or refused the run" in caplog.text
    wandb.teardown()  # as at the end of the process: wandb 0.30 may flush the file after `finish` returns
    (file,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert b"train/loss" in file.read_bytes()


def test_training_does_not_wait_for_a_server_that_has_not_answered_yet(server):
    trained = threading.Event()
    server.fault = lambda operation: None if trained.wait(20) else (400, "training waited for this answer")
    logger = train(opened("run"), 1, 2, 3)
    trained.set()
    logger.close({"val/bpb": 2.0})
    assert steps(server) == [1, 2, 3]


def test_a_table_that_hangs_does_not_hold_back_the_metrics(server, monkeypatch):
    monkeypatch.setattr(wandb_session, "UPLOAD_SECONDS", 0.1)
    ended = threading.Event()
    server.fault = lambda operation: ended.wait(300) and None if operation == "ArtifactType" else None
    try:
        train(opened("run"), 1, 2, 3).close(None)
        assert steps(server) == [1, 2, 3]
    finally:
        ended.set()


def test_a_wrong_answer_about_a_table_costs_only_the_table_and_one_warning(server, caplog):
    server.fault = lambda operation: (200, '{"data": {"project": 7}}') if operation == "ArtifactType" else None
    train(opened("run"), 1, 2, 3).close(None)
    assert steps(server) == [1, 2, 3]
    assert caplog.text.count("W&B missed part of the run") == 1


def test_after_the_server_goes_away_the_printed_command_uploads_the_rest(server, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "0.5")
    monkeypatch.setattr(wandb_session, "UPLOAD_SECONDS", 0.5)
    logger = train(opened("run"), 1, 2)
    wait_until(lambda: server.runs and steps(server) == [1, 2])
    server.fault = lambda operation: (503, "")
    train(logger, 3, 4).close(None)
    assert steps(server) == [1, 2]
    server.fault = lambda operation: None
    sync_as_told(caplog)
    (logged,) = server.runs.values()  # it sends the first rows again, under the `_step` by which W&B knows them
    assert {row["_step"]: row["step"] for row in logged.rows if "train/loss" in row} == {2: 1, 4: 2, 6: 3, 8: 4}


def test_disabled_mode_writes_no_run(server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    train(opened("run"), 1).close(None)
    assert not server.runs and not list(Path().rglob("*.wandb"))


def test_the_other_ranks_start_no_run(server, monkeypatch):
    monkeypatch.setattr(L.pytorch.utilities.rank_zero_only, "rank", 1)
    logger = WandbLogger()
    getattr(logger, "experiment", None)  # as Lightning does before `setup`
    logger.log_hyperparams({"a": 1})
    logger.log_metrics({"val/bpb": 2.0}, 1)
    logger.finalize("success")
    assert not server.runs and not list(Path().rglob("*.wandb"))


def test_values_from_other_callbacks_join_the_nearest_open_row(server):
    logger = train(opened("run"), 3)
    logger.log_metrics({"late": 7.0}, 2)  # `self.log` counts steps from 0
    logger.log_metrics({"early": 8.0}, 900)  # and counts validation batches in `validation_step`
    logger.log_metrics({"stepless": 9.0})
    train(logger, 4).log_metrics({"last": 10.0}, 3)
    logger.close(None)
    (logged,) = server.runs.values()
    assert [logged.series(key) for key in ("late", "early", "stepless")] == [[(4, 7.0)], [(4, 8.0)], [(4, 9.0)]]
    assert steps(server) == [3, 4] and logged.summary["last"] == 10.0


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("run_id", "expected"), [("0123456789ab", [8]), ("another", [7, 8])])
def test_a_stored_marker_holds_back_only_its_own_runs_steps(server, version, run_id, expected):
    shutil.copy(ROOT / f"tests/formats/wandb_marker_v{version}.json", "wandb.json")
    Path("run.json").write_text(json.dumps({"format": 1, "id": run_id}))
    train(opened("."), 7, 8).close(None)
    assert steps(server) == expected
    assert [row[0] for row in server.runs[run_id].table("samples")] == ([7, 8] if run_id == "another" else [5, 7, 8])


def test_a_bad_project_name_and_a_damaged_marker_are_named(server):
    with pytest.raises(UserError, match="project name"):
        opened(".", project="a/b")
    Path("wandb.json").write_text("{")
    with pytest.raises(UserError, match=r"wandb\.json is damaged"):
        opened(".")


@pytest.mark.skipif(sys.platform == "win32", reason="the sweep's command needs sh")
def test_a_sweeps_trial_has_its_own_folder_and_stays_in_the_agents_run_when_resumed(server, story):
    sweep = yaml.safe_load((ROOT / "configs/sweep.yaml").read_text())
    words = tiny("unused", story, steps=2)[5:]
    drawn = {flag.removeprefix("--"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    drawn |= {name: space.get("min", 4) for name, space in sweep["parameters"].items()}
    arguments = {name: {"value": value} for name, value in drawn.items()}
    server.trials.append({"type": "run", "run_id": "one", "program": "", "args": arguments})
    shell(f"wandb sweep {shlex.quote(str(ROOT / 'configs/sweep.yaml'))} && wandb agent --count 1 me/tuning/s1")

    logged = server.runs["one"]
    assert (logged.about["sweep"], logged.about["project"], logged.config["model.layers"]) == ("s1", "tuning", 4)
    assert logged.series(sweep["metric"]["name"]) == in_csv(Path("runs/sweep-s1/one"), "val/bpb")
    train(opened("runs/sweep-s1/one", step=2), 3).close(None)
    assert steps(server) == [1, 2, 3] and logged.about["project"] == "tuning"
