import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from lm_lightning import UserError, load
from tests.runs import FLOAT32, ROOT, Job, assert_same_run, column, free_port, result, run, saved, tiny
from tests.training.faults import plant

DDP, FSDP = ["--config", "configs/trainer/ddp.yaml"], ["--config", "configs/trainer/fsdp.yaml"]


def watched(run_dir, story, *extra):
    return tiny(run_dir, story, *plant("Windows", path=f"{run_dir}.windows"), *FLOAT32, *extra)


def windows(run_dir):
    return sorted(map(json.loads, run_dir.with_suffix(".windows").read_text().splitlines()))


def assert_agree(run_dir, reference):
    assert windows(run_dir) == windows(reference)
    for key in ("train/loss", "val/loss", "grad_norm", "train/tokens"):
        assert column(run_dir, key) == pytest.approx(column(reference, key), abs=1e-4)


@pytest.fixture(scope="module")
def reference(tmp_path_factory, story):
    run_dir = tmp_path_factory.mktemp("reference") / "run"
    run(*watched(run_dir, story))
    return run_dir


@pytest.mark.parametrize(
    ("ranks", "extra"),
    [(1, ["--trainer.accumulate_grad_batches", 2]), (2, DDP), (2, FSDP)],
    ids=["1x2x2", "ddp", "fsdp"],
)
def test_one_global_batch_is_one_run_however_it_is_divided(tmp_path, story, reference, ranks, extra):
    assert_agree(Job(watched(tmp_path / "run", story, "--data.batch_size", 2, *extra), ranks).finish(), reference)


def test_sharding_at_bf16_gathers_16_bit_weights_and_keeps_32_bit_ones(tmp_path, story, reference):
    extra = [*FSDP, "--data.batch_size", 2, "--trainer.precision", "bf16-mixed", *plant("WeightTypes")]
    job = Job(tiny(tmp_path / "run", story, *extra, steps=3), 2)
    assert column(job.finish(), "train/loss") == pytest.approx(column(reference, "train/loss")[:3], abs=0.05)
    assert "computes with torch.bfloat16" in job.output and "computes with torch.float32" not in job.output
    assert {weight.dtype for weight in saved(job.run_dir)["state_dict"].values()} == {torch.float32}


def test_compiled_ranks_that_accumulate_give_the_same_run(tmp_path, story, reference):
    extra = [*DDP, "--data.batch_size", 1, "--global_batch_size", 4, "--model.compile", "reduce-overhead"]
    job = Job(watched(tmp_path / "run", story, *extra, *plant("StandInCompiler")), 2)
    assert_agree(job.finish(), reference)
    assert "with CUDA graphs" in job.output and "uncompiled" not in job.output and "pieces" not in job.output


def test_a_run_moves_between_layouts_with_one_command(tmp_path, story, reference):
    arguments = watched(tmp_path / "run", story, "--global_batch_size", 4)
    legs = [(1, ["--data.batch_size", 1], 2), (2, FSDP, 4), (2, [*DDP, "--data.num_workers", 2], 8)]
    for ranks, extra, stop in legs:
        job = Job([*arguments, *extra, *plant("Signal", step=stop)], ranks)
        assert job.wait() == [143] * ranks, job.output
    assert_agree(Job(arguments).finish(), reference)


def test_a_sharded_run_resumes_exactly_and_its_checkpoint_works_in_one_process(tmp_path, story, capsys):
    extra = [
        *FSDP,
        *FLOAT32,
        "--model.dropout",
        0.1,
        "--trainer.accumulate_grad_batches",
        2,
    ]
    arguments = tiny(tmp_path / "run", story, *extra)
    assert Job([*arguments, *plant("Signal", step=3)], 2).wait() == [143, 143]
    assert_same_run(Job(arguments, 2).finish(), Job(tiny(tmp_path / "whole", story, *extra), 2).finish())

    checkpoint = tmp_path / "run/checkpoints/last.ckpt"
    run("validate", "--ckpt_path", checkpoint, "--output", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["val/bpb"] == pytest.approx(
        result(tmp_path / "run")["val/bpb"]
    )
    capsys.readouterr()
    run("generate", "--ckpt_path", checkpoint, "--prompt", "the cat", "--temperature", 0, "--max_new_tokens", 5)
    assert len(capsys.readouterr().out) > len("the cat\n")


@pytest.mark.parametrize("size", [40, 150], ids=["2 windows", "5 windows"])
def test_validation_totals_are_the_same_on_any_ranks(tmp_path, reference, size):
    (tmp_path / "held.txt").write_text(("the cat sat on a mat " * 10)[:size])
    scores = []
    for ranks, batch in [(1, 3), (2, 1), (3, 2)]:
        arguments = ["validate", "--ckpt_path", reference / "checkpoints/last.ckpt", "--run_dir", tmp_path / "unused"]
        arguments += ["--data.validation_path", tmp_path / "held.txt", "--data.batch_size", batch]
        Job([*arguments, "--output", tmp_path / "out.json", "--trainer.accelerator", "cpu"], ranks).finish()
        scores.append(json.loads((tmp_path / "out.json").read_text()))
    for score in scores:
        assert score["val/bytes"] == score["val/tokens"] == size
        assert score["val/loss"] == pytest.approx(scores[0]["val/loss"], rel=1e-6)


def test_a_step_that_is_not_finite_on_one_rank_is_skipped_on_all(tmp_path, story):
    arguments = tiny(tmp_path / "run", story, "--save_every", 1, "--keep_checkpoints", 9, steps=4)
    run_dir = Job([*arguments, *plant("NotFinite", first=4, last=4, rank=1)], 2).finish()
    assert column(run_dir, "train/skipped_steps") == [0, 0, 0, 1]
    torch.testing.assert_close(
        saved(run_dir)["state_dict"], saved(run_dir, "step-0000003")["state_dict"], rtol=0, atol=0
    )


def test_out_of_memory_on_several_ranks_gives_the_flags(tmp_path, story):
    job = Job(tiny(tmp_path / "run", story, *plant("SmallMemory", fits=2)), 2)
    assert job.wait() == [1, 1]
    assert "--data.batch_size 2 --trainer.accumulate_grad_batches 2" in job.output


def test_8_bit_adamw_is_refused_before_sharding(tmp_path, story):
    with pytest.raises(UserError, match="cannot be sharded"):
        run(*tiny(tmp_path / "run", story, *FSDP, "--model.optim.name", "adamw8bit"))
    assert not (tmp_path / "run").exists()


def test_two_torchrun_nodes_with_separate_caches_train_together(tmp_path, story, reference):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--nproc-per-node", "1"]
    launch += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    nodes = []
    for node in "01":
        arguments = watched(
            tmp_path / "run", story, *DDP, "--global_batch_size", 4, "--data.cache_dir", tmp_path / node
        )
        command = [*launch, "--node-rank", node, "-m", "lm_lightning", *arguments]
        nodes.append(subprocess.Popen(command, cwd=ROOT, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}))
    assert [node.wait(400) for node in nodes] == [0, 0]
    assert_agree(tmp_path / "run", reference)
    assert any((tmp_path / "0").iterdir()) and any((tmp_path / "1").iterdir())


def test_ctrl_c_reaches_ranks_that_lightning_started(tmp_path, story):
    arguments = tiny(tmp_path / "run", story, "--trainer.devices", 2, *plant("Slow"), steps=100_000)
    command = [sys.executable, "-m", "lm_lightning", *arguments]
    env = os.environ | {"MASTER_PORT": str(free_port())}
    job = subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True, stderr=subprocess.PIPE, text=True)
    while job.poll() is None and not (tmp_path / "run/checkpoints/last.ckpt").exists():
        time.sleep(0.05)
    os.killpg(job.pid, signal.SIGINT)
    errors = job.communicate(timeout=200)[1]  # returns once every rank has let go of the pipe
    assert job.returncode == 130 and "Traceback" not in errors and "Warning" not in errors, errors
    assert load(tmp_path / "run/checkpoints/last.ckpt").seq_len == 32
