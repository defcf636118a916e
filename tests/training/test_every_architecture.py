"""Each architecture through the strategies, precisions and devices of a real `fit`."""

import json

import pytest
import torch

from lm_lightning import load
from lm_lightning.inference.generation import generate
from tests.models.tiny import TINY
from tests.runs import FLOAT32, Job, assert_same_run, column, result, run
from tests.training.faults import plant

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
GRAPHS = ["--model.compile", "reduce-overhead"]
HALF = ["--trainer.plugins", "tests.training.faults.ScaledHalf", "--trainer.plugins.device", "cuda"]
pytestmark = pytest.mark.parametrize("name", TINY)


def fit(run_dir, story, name, *extra):
    model = {"class_path": name, "init_args": TINY[name] | {"optim": {"name": "muon", "lr": 0.01, "warmup": 0}}}
    data = {"path": str(story), "tokenizer": "bytes", "seq_len": 32, "batch_size": 2, "val_bytes": 200}
    arguments = [
        "fit",
        "--model",
        json.dumps(model),
        "--data",
        json.dumps({"class_path": "LocalText", "init_args": data}),
    ]
    arguments += ["--trainer.max_steps", 3, "--trainer.log_every_n_steps", 1, "--global_batch_size", 4]
    return [*arguments, "--sample_tokens", 2, "--run_dir", run_dir, "--trainer.accelerator", "cpu", *extra]


def overlay(name):
    return ["--config", f"configs/trainer/{name}.yaml"]


@pytest.fixture(scope="module")
def losses(tmp_path_factory, story):
    """Of one process, in float32."""
    known = {}

    def of(name):
        if name not in known:
            run_dir = tmp_path_factory.mktemp(name)
            run(*fit(run_dir, story, name, *overlay("cpu"), *FLOAT32))
            known[name] = column(run_dir, "train/loss") + column(run_dir, "val/loss")
        return known[name]

    return of


def assert_follows(run_dir, wanted, tolerance):
    assert column(run_dir, "train/loss") + column(run_dir, "val/loss") == pytest.approx(wanted, abs=tolerance)
    assert result(run_dir)["train/skipped_steps"] == 0


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_follow_one(tmp_path, story, losses, name, strategy):
    arguments = fit(
        tmp_path / "run", story, name, *overlay(strategy), *FLOAT32, "--model.activation_checkpointing", "true"
    )
    assert_follows(Job(arguments, 2).finish(), losses(name), 1e-3)
    assert type(load(tmp_path / "run/checkpoints/last.ckpt")).__name__ == name


@pytest.mark.parametrize(
    "precision",
    [["--trainer.precision", "bf16-mixed"], ["--trainer.plugins", "tests.training.faults.ScaledHalf"]],
    ids=["bf16", "fp16"],
)
def test_mixed_precision_follows_float32(tmp_path, story, losses, name, precision):
    run(*fit(tmp_path, story, name, *precision))
    assert_follows(tmp_path, losses(name), 0.05)


def test_bfloat16_weights_follow_float32(tmp_path, story, losses, name):
    run(*fit(tmp_path, story, name, "--trainer.precision", "bf16-true"))
    assert_follows(tmp_path, losses(name), 0.2)


def test_the_generate_command_gives_the_text_of_the_function(tmp_path, story, name, capsys):
    run(*fit(tmp_path, story, name))
    checkpoint, _ = tmp_path / "checkpoints/last.ckpt", capsys.readouterr()
    run("generate", "--ckpt_path", checkpoint, "--prompt", "the", "--seed", 1, "--max_new_tokens", 40)
    model = load(checkpoint).to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    text = "".join(generate(model, "the", seed=1, max_new_tokens=40))
    assert text and capsys.readouterr().out == f"the{text}\n"


@pytest.mark.parametrize(
    "extra",
    [
        pytest.param(overlay("gpu"), marks=needs_cuda, id="cuda"),
        pytest.param([*overlay("gpu"), *HALF], marks=needs_cuda, id="cuda fp16"),
        pytest.param([*overlay("gpu"), "--model.compile", "true"], marks=needs_cuda, id="cuda compiled"),
        pytest.param([*overlay("gpu"), *GRAPHS], marks=needs_cuda, id="cuda graphs"),
        pytest.param([*overlay("gpu"), *GRAPHS, *HALF], marks=needs_cuda, id="fp16 graphs"),
        pytest.param([*overlay("gpu"), *overlay("ddp")], marks=needs_cuda, id="cuda ddp"),
        pytest.param([*overlay("gpu"), *overlay("fsdp")], marks=needs_cuda, id="cuda fsdp"),
        pytest.param(overlay("mps"), marks=needs_mps, id="mps"),
    ],
)
def test_a_gpu_follows_the_cpu(tmp_path, story, losses, name, extra):
    assert_follows(Job(fit(tmp_path / "run", story, name, *extra)).finish(), losses(name), 0.05)


@needs_two
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_gpus_follow_the_cpu(tmp_path, story, losses, name, strategy):
    arguments = fit(tmp_path / "run", story, name, *overlay(strategy), "--trainer.accelerator", "cuda")
    assert_follows(Job(arguments, 2).finish(), losses(name), 0.05)


@needs_cuda
def test_a_deterministic_gpu_run_resumes_exactly(tmp_path, story, name):
    extra = [*overlay("gpu"), "--trainer.deterministic", "true", "--trainer.max_steps", 6]
    extra += [] if name == "Pretrained" else ["--model.dropout", 0.1]
    whole, arguments = Job(fit(tmp_path / "whole", story, name, *extra)), fit(tmp_path / "run", story, name, *extra)
    stopped = Job([*arguments, *plant("Signal", step=2)])
    assert stopped.wait() == [143], stopped.output
    assert_same_run(Job(arguments).finish(), whole.finish())


@needs_cuda
def test_a_gpu_step_never_waits_for_the_host(tmp_path, story, name):
    if name == "Pretrained":
        pytest.skip("transformers builds its masks on the host")
    if name == "SpikeWhale" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("torch has no grouped product for this GPU")
    quiet = ["--trainer.log_every_n_steps", 10, "--trainer.max_steps", 5]
    Job(fit(tmp_path / "run", story, name, *overlay("gpu"), *quiet, *plant("NoWaiting"))).finish()
