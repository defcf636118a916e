"""Faults and moves between devices, on a real GPU. `test_every_architecture.py` has each model's runs."""

import json

import lightning as L
import pytest
import torch

from lm_lightning import models
from tests.models.tiny import TINY
from tests.runs import Job, column, result, run, saved, tiny
from tests.training.faults import plant

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = ["--config", "configs/trainer/gpu.yaml"]
SPREAD = ["ddp", "fsdp"]


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory, story):
    run_dir = tmp_path_factory.mktemp("cpu")
    run(*tiny(run_dir, story))
    return run_dir


def assert_follows(run_dir, reference):
    assert column(run_dir, "train/loss") == pytest.approx(column(reference, "train/loss"), abs=0.05)


def test_a_run_moves_from_the_cpu_to_a_gpu_and_back(tmp_path, story, on_cpu):
    arguments = tiny(tmp_path / "run", story)
    for extra, stop in [([], 2), (GPU, 8)]:
        job = Job([*arguments, *extra, *plant("Signal", step=stop)])
        assert job.wait() == [143], job.output
    assert_follows(Job(arguments, env={"CUDA_VISIBLE_DEVICES": ""}).finish(), on_cpu)


def test_out_of_gpu_memory_halves_the_micro_batch(tmp_path, story, on_cpu):
    job = Job(tiny(tmp_path / "run", story, *GPU, *plant("SmallMemory", fits=2, step=3)))
    assert_follows(job.finish(), on_cpu)
    assert "out of memory" in job.output.lower()


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "adamw8bit"])
def test_a_step_that_is_not_finite_leaves_the_weights(tmp_path, story, optimizer):
    extra = [*GPU, "--model.optim.name", optimizer, "--save_every", 1, *plant("NotFinite", first=4, last=4)]
    extra += ["--model.width", 64]  # smaller tensors keep 32-bit state
    run_dir = Job(tiny(tmp_path / "run", story, *extra, steps=4)).finish()
    assert column(run_dir, "train/skipped_steps") == [0, 0, 0, 1]
    before, after = (saved(run_dir, name)["state_dict"] for name in ("step-0000003", "last"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "extra",
    [[], ["--model.activation_checkpointing", "true"], *(["--config", f"configs/trainer/{n}.yaml"] for n in SPREAD)],
    ids=["alone", "recomputed", *SPREAD],
)
def test_cuda_graphs_give_the_same_run_with_accumulation(tmp_path, story, on_cpu, extra):
    graphs = ["--data.batch_size", 2, "--global_batch_size", 4, "--model.compile", "reduce-overhead"]
    run_dir = Job(tiny(tmp_path / "run", story, *GPU, *graphs, *extra)).finish()
    assert_follows(run_dir, on_cpu)
    assert column(run_dir, "grad_norm") == pytest.approx(column(on_cpu, "grad_norm"), rel=0.05)


@pytest.mark.parametrize("name", ["gclm", "gpt", "hybrid", "rwkv4", "rwkv7", "spikewhale"])
def test_by_default_a_long_run_stays_compiled(story, name):
    words = ["fit", "--config", f"configs/{name}.yaml", *GPU, "--model.layers", 2, "--data.path", story, "--dry_run"]
    words += ["--data.tokenizer", "bytes", "--data.seq_len", 64, "--trainer.max_steps", 10**6]
    job = Job([*words, "--run_dir", story.parent / name])
    job.finish()
    assert "with CUDA graphs" in job.output and "uncompiled" not in job.output and "pieces" not in job.output


def test_the_checks_and_the_steps_replay_one_backward_graph():
    from torch._inductor.cudagraph_trees import get_manager

    class CountRecordings(L.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            self.counts = [1 + root.num_descendants() for root in get_manager(model.device.index).get_roots()]

    ids = torch.randint(257, (12, 2, 17))
    batches = [{"inputs": each[:, :-1].clone(), "targets": each[:, 1:].clone()} for each in ids]
    model, recordings = models.GPT(257, 16, **TINY["GPT"], compile="reduce-overhead"), CountRecordings()
    options = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0, "accumulate_grad_batches": 2}
    trainer = L.Trainer(accelerator="cuda", devices=1, max_steps=5, callbacks=[recordings], **options)
    trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
    assert recordings.counts == [2], "one forward graph, with one backward graph after it"


def test_a_gpu_validates_as_the_cpu_does_and_generates(tmp_path, on_cpu, capsys):
    checkpoint = on_cpu / "checkpoints/last.ckpt"
    run("validate", "--ckpt_path", checkpoint, *GPU, "--output", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["val/bpb"] == pytest.approx(
        result(on_cpu)["val/bpb"], rel=1e-4
    )
    assert torch.cuda.get_device_name() in capsys.readouterr().out
    run("generate", "--ckpt_path", checkpoint, "--prompt", "the cat", "--temperature", 0, "--max_new_tokens", 5)
    assert len(capsys.readouterr().out) > len("the cat\n")
