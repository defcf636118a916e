"""A whole training step through the compiler: what it covers, what it computes, and when it gives way."""

import itertools
import logging
import os
import time
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.testing import assert_close

from lm_lightning import UserError, models
from lm_lightning.step import acceleration
from lm_lightning.step.accounting import Costs
from lm_lightning.training import callbacks, hardware
from tests.models.test_pretrained import OLMOE
from tests.models.tiny import TINY
from tests.runs import column, result, run, saved, tiny
from tests.training.compilers import Compiler, OutsideOperations
from tests.training.faults import plant

IDS = torch.randint(257, (24, 2, 17), generator=torch.Generator().manual_seed(0))
BATCHES = [{"inputs": ids[:, :-1].clone(), "targets": ids[:, 1:].clone()} for ids in IDS]
OPTIM = {"name": "muon", "lr": 0.01, "warmup": 2, "eps": 1e-3}  # a large epsilon keeps Adam from magnifying rounding
GRAPHS = "reduce-overhead"


@pytest.fixture
def compiler(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "lm_lightning")
    return Compiler(monkeypatch)


def fit(name="GPT", *extra, cls=None, batches=BATCHES, steps=5, accumulation=2, precision="32-true", **settings):
    torch.manual_seed(0)
    sizes = TINY[name] | ({"layers": 1} if name == "GPT" else {})
    model = (cls or getattr(models, name))(257, 16, **sizes | {"optim": OPTIM} | settings)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"accumulate_grad_batches": accumulation, "precision": precision, "limit_val_batches": 0}
    trainer = L.Trainer(accelerator="cpu", max_steps=steps, callbacks=list(extra), **options, **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
    return model


def assert_same(model, other, tolerance=1e-3):
    assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=tolerance)
    shared = {name: value for name, value in model.results.items() if not name.startswith("perf/")}
    assert shared == pytest.approx({name: other.results[name] for name in shared}, rel=tolerance)


class CountLastStep(L.Callback):
    def __init__(self, compiler):
        self.outside = OutsideOperations(compiler)

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        if index == 7:  # step 5 of 6 follows the checks, and is not logged
            self.graphs_before = self.outside.compiler.graphs
            self.outside.__enter__()
        if index == 9:
            self.outside.__exit__(None, None, None)
            if torch.__version__ < "2.10":  # torch 2.9 recompiles every call made under a TorchDispatchMode
                del self.outside.compiler.names[self.graphs_before :]


@pytest.mark.parametrize("name", TINY)
def test_a_step_is_four_graphs_with_few_operations_outside_and_equals_the_plain_step(name, compiler, caplog):
    settings = {} if name == "Pretrained" else {"dropout": 0.1}
    model = fit(name, count := CountLastStep(compiler), compile=GRAPHS, steps=6, **settings)
    assert "uncompiled" not in caplog.text and "pieces" not in caplog.text
    assert compiler.names == ["_micro_batch", "scale_and_clip", "count_step", "muon_update"], "as the rate changes"
    assert 5 < len(count.outside.names) <= 33, count.outside.names
    assert len(set(compiler.held)) == 1, "the checks and the steps must share one backward graph"
    assert_same(model, fit(name, compile=False, steps=6, **settings))


def test_it_compiles_under_autocast_with_recomputation_which_rules_out_cuda_graphs(compiler, caplog):
    model = fit(compile=GRAPHS, activation_checkpointing=True, precision="bf16-mixed", steps=2)
    assert compiler.graphs == 4 and not compiler.options[0]["triton.cudagraphs"]
    assert "CUDA graphs cannot" in caplog.text and "uncompiled" not in caplog.text
    assert_same(model, fit(compile=False, precision="bf16-mixed", steps=2), 0.02)


class Branching(models.GPT):
    def hidden(self, ids, cache=None):
        return super().hidden(ids, cache) * (1 if ids.sum().item() > 0 else 2)


@torch.compiler.disable
def kernel(x):
    return x.tanh()


class WithKernel(models.GPT):
    def hidden(self, ids, cache=None):
        return kernel(super().hidden(ids, cache))


class Counting(models.GPT):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.register_buffer("calls", torch.zeros(()))

    def hidden(self, ids, cache=None):
        self.calls += 1
        return super().hidden(ids, cache)


@pytest.fixture
def long_run(monkeypatch):
    monkeypatch.setattr(Costs, "compile_seconds", lambda model: 0)


def test_auto_runs_a_model_that_cannot_be_captured_the_plain_way_and_says_why(compiler, long_run, caplog):
    model = fit(cls=Branching)
    records = [record for record in caplog.records if not record.name.startswith("torch.")]
    (line,) = (record.message for record in records if record.levelname == "WARNING")
    assert line.startswith("The training step runs uncompiled: ") and "in hidden" in line and "\n" not in line
    assert model.acceleration.choice is False
    assert_same(model, fit(cls=Branching, compile=False), 0)


@pytest.mark.parametrize(("cls", "compile"), [(Branching, True), (WithKernel, "auto")])
def test_a_graph_break_that_was_asked_for_compiles_in_pieces(compiler, long_run, caplog, cls, compile):
    model = fit(cls=cls, compile=compile, steps=2, optim=OPTIM | {"name": "adamw"})
    assert "compiled in pieces" in caplog.text and "uncompiled" not in caplog.text
    assert_same(model, fit(cls=cls, compile=False, steps=2, optim=OPTIM | {"name": "adamw"}))


@pytest.mark.parametrize(
    ("function", "line"),
    [("_micro_batch", "The training step runs uncompiled: its compiled gradient"), ("scale_and_clip", "Clipping runs")],
)
def test_a_compiler_that_miscomputes_is_caught_and_leaves_no_trace(compiler, caplog, function, line):
    def spoil(name, outputs):
        tables = [x for x in outputs if torch.is_tensor(x) and x.shape == (257, TINY["GPT"]["width"])]
        is_backward = len(tables) == 2  # the gradients of the embedding and the head
        if name == function and (is_backward or name != "_micro_batch"):
            (tables if is_backward and name == "_micro_batch" else outputs)[-1].mul_(2)

    compiler.spoil = spoil
    model = fit(cls=Counting, compile=True, steps=2)
    assert line in caplog.text and model.calls == 4
    assert_same(model, fit(cls=Counting, compile=False, steps=2))


@pytest.fixture
def fail_in(compiler, monkeypatch):
    """Make one call fail, in its forward pass or at the end of its backward pass. Calls 1 and 2 are the first check."""

    def fail(*_):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def plan(number, direction):
        calls = itertools.count(1)

        def plant_failure(embedding, ids, output):
            output.register_hook(fail)

        def micro_batch(model, *args):
            if next(calls) != number:
                return model._micro_batch(*args)
            with model.embedding.register_forward_hook(plant_failure):
                result = model._micro_batch(*args)
            return fail() if direction == "forward" else result

        monkeypatch.setattr(torch, "compile", lambda f, **_: micro_batch if f.__name__ == "_micro_batch" else f)

    return plan


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("call", [2, 3, 4], ids=["in the check", "first micro-batch", "second micro-batch"])
def test_a_failed_recording_gives_way_to_the_plain_step_with_the_same_gradient(fail_in, caplog, call, direction):
    settings = {"cls": Counting if direction == "backward" else None, "steps": 2, "dropout": 0.1}
    fail_in(call, direction)
    model = fit(compile=GRAPHS, **settings)
    assert caplog.text.count("The training step runs uncompiled: CUDA error") == 1
    assert_same(model, fit(compile=False, **settings), 1e-5)


class Penalised(models.GPT):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.head.weight.square().sum()


def test_a_failed_backward_graph_never_drops_a_term_of_the_users_own_step(fail_in):
    fail_in(3, "backward")
    with pytest.raises(UserError, match=r"CUDA error.*--model\.compile true"):
        fit(cls=Penalised, compile=GRAPHS)


def test_a_transformers_mixture_compiles_to_the_same_run(compiler):
    settings = {"config": OLMOE, "steps": 2, "optim": OPTIM | {"name": "adamw"}}
    model = fit("Pretrained", compile=True, **settings)
    assert compiler.graphs and "train/router_loss" in model.results
    assert_same(model, fit("Pretrained", compile=False, **settings))


@pytest.mark.skipif(acceleration.missing_compiler(torch.device("cpu")) is not None, reason="no C++ compiler")
def test_inductor_itself_passes_the_checks_and_equals_the_plain_run(monkeypatch, caplog):
    settings = {"activation_checkpointing": True, "dropout": 0.1, "bigram_rows": 0}
    model = fit(compile=True, **settings)
    assert "uncompiled" not in caplog.text
    assert_same(model, fit(compile=False, **settings))


def test_batches_of_another_shape_run_uncompiled_with_one_line(compiler, caplog):
    batches = [{name: ids[:, : 16 - index % 3] for name, ids in batch.items()} for index, batch in enumerate(BATCHES)]
    model = fit(compile=GRAPHS, batches=batches)
    assert compiler.graphs == 4 and caplog.text.count("Others run uncompiled") == 1
    assert_same(model, fit(compile=False, batches=batches))


def test_without_a_compiler_the_model_says_so_and_trains_uncompiled(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_same(fit(compile=True), fit(), 0)
    assert "no-such-compiler" in caplog.text and "uncompiled" in caplog.text


def test_auto_leaves_a_cpu_and_a_short_run_uncompiled(compiler, monkeypatch, caplog):
    assert fit().acceleration.choice is False and "too short to repay" in caplog.text
    monkeypatch.setattr(acceleration, "GPUS", ("cuda",))
    monkeypatch.setattr(Costs, "compile_seconds", lambda model: 0)
    assert fit().acceleration.choice is None and compiler.graphs == 0


def test_compiling_is_reported_apart_from_training(compiler):
    start = time.perf_counter()
    fit("GPT", speed := callbacks.Speed(), compile=True, steps=2, optim=OPTIM | {"name": "adamw"})
    found = speed.metrics()
    assert 0 < found["perf/train_seconds"] < found["perf/compile_seconds"]
    assert found["perf/train_seconds"] + found["perf/compile_seconds"] < time.perf_counter() - start


def test_a_compiled_run_skips_a_bad_step_and_resumes_exactly_with_its_choices(tmp_path, story, compiler, monkeypatch):
    extra = ["--model.layers", 1, "--model.dropout", 0.1, "--data.batch_size", 1, "--global_batch_size", 4]
    extra += [*plant("NotFinite", first=5, last=5), "--save_every", 4, "--keep_checkpoints", 3]
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    with monkeypatch.context() as patch:
        patch.setattr(Costs, "compile_seconds", lambda model: 0)
        patch.setattr(Costs, "micro_batches_to_merge", lambda *_: 2)
        monkeypatch.setattr(hardware, "gpu_memory", lambda device: 2**34)
        run(*tiny(tmp_path / "whole", story, *extra, steps=6))
    assert compiler.graphs == 4 and column(tmp_path / "whole", "train/skipped_steps") == [0, 0, 0, 0, 1, 1]
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(Path(os.environ["LM_LIGHTNING_CACHE"], "compiler"))

    # By the estimates, this run is now too short to compile, and would merge all four micro-batches.
    branch = ["--ckpt_path", tmp_path / "whole/checkpoints/step-0000004.ckpt"]
    run(*tiny(tmp_path / "run", story, *extra, *branch, steps=6))
    assert compiler.graphs == 8 and result(tmp_path / "run")["perf/compile_seconds"] > 0
    assert_close(saved(tmp_path / "run")["state_dict"], saved(tmp_path / "whole")["state_dict"], rtol=0, atol=0)


def test_tiny_micro_batches_are_merged_as_far_as_memory_allows():
    with torch.device("meta"):
        long, large = models.GCLM(11_709, 8192), models.GPT(50_257, 1024, width=768, layers=12, heads=12)
    assert [long.costs().micro_batches_to_merge(8192, 8, gb * 2**30) for gb in (80, 24, 8, 1)] == [8, 8, 2, 1]
    assert large.costs().micro_batches_to_merge(16 * 1024, 32, 80 * 2**30) == 1
    assert large.costs().eager_seconds(16 * 1024) == pytest.approx(0.084, rel=0.5)  # measured on an H200


def test_a_dry_run_prints_the_cost_and_keeps_nothing(tmp_path, story, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saving = ["--trainer.callbacks+", "ModelCheckpoint", "--config", "configs/logger/wandb.yaml"]
    run(*tiny("run", story, "--dry_run", *saving, steps=100_000))
    shown = capsys.readouterr().out
    assert "100,000 steps of 4 x 32" in shown and "the median of 5 steps" in shown and "GB at the peak" in shown
    assert "for 100,000 steps" in shown and list(tmp_path.iterdir()) == []
