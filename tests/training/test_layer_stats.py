"""`--layer_stats`, and the layer that a diverged run names."""

import copy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lm_lightning import UserError
from lm_lightning.batch import IGNORE
from lm_lightning.training.callbacks import LayerStats, StopOnDivergence
from tests.models.tiny import TINY
from tests.models.tiny import tiny as tiny_model
from tests.runs import FLOAT32, Job, column, result, rows, run, saved, tiny
from tests.training.faults import plant

IDS = torch.randint(257, (8, 2, 17), generator=torch.Generator().manual_seed(0))
BATCHES = [{"inputs": ids[:, :-1].clone(), "targets": ids[:, 1:].clone()} for ids in IDS]
BATCHES[3]["targets"][:, :11] = IGNORE
MUON = {"name": "muon", "lr": 0.01, "warmup": 0, "clip": 0.01}


def fit(model, *callbacks, steps=2, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options |= {"accelerator": "cpu", "max_steps": steps, "accumulate_grad_batches": 2, "limit_val_batches": 0}
    L.Trainer(callbacks=list(callbacks), **quiet, **options).fit(model, DataLoader(BATCHES, batch_size=None))
    return model


def test_the_values_are_those_of_the_step_computed_by_hand():
    class Before(L.Callback):
        def on_train_batch_start(self, trainer, model, batch, index):
            if index == 2:
                self.weights = copy.deepcopy(model.state_dict())

    before, plain = Before(), tiny_model("GCLM")
    model = fit(tiny_model("GCLM", optim=MUON, activation_checkpointing=True), LayerStats(2), before)
    plain.load_state_dict(before.weights)
    inputs, targets = (torch.cat([batch[key] for batch in BATCHES[2:4]]) for key in ("inputs", "targets"))
    outputs = []
    for block in plain.blocks:
        block.register_forward_hook(lambda module, arguments, output: outputs.append(output.detach()))
    F.cross_entropy(plain(inputs).flatten(0, 1), targets.flatten(), ignore_index=IGNORE).backward()

    for index, (old, new) in enumerate(zip(plain.blocks, model.blocks, strict=True)):
        gradient = torch.cat([weight.grad.flatten() for weight in old.parameters()])
        was, now = (torch.cat([w.detach().flatten() for w in b.parameters() if w.dim() > 1]) for b in (old, new))
        expected = [outputs[index].square().mean().sqrt(), gradient.norm(), (now - was).norm() / was.norm()]
        logged = [model.results[f"layers/{index}/{name}"] for name in ("output_rms", "grad_norm", "update_ratio")]
        assert logged == pytest.approx([float(value) for value in expected], rel=1e-4) and all(logged)


@pytest.mark.parametrize(
    ("name", "settings", "precision"),
    [
        *((name, {}, "32-true") for name in TINY),
        ("GPT", {"dropout": 0.2, "activation_checkpointing": True}, "bf16-mixed"),
        ("Pretrained", {"lora": {"rank": 2, "dropout": 0.2}}, "bf16-mixed"),
    ],
)
def test_measuring_changes_no_weight(name, settings, precision):
    plain, measured = (
        fit(tiny_model(name, optim=MUON, **settings), *extra, precision=precision) for extra in ([], [LayerStats(1)])
    )
    torch.testing.assert_close(measured.state_dict(), plain.state_dict(), rtol=0, atol=0)
    values = [value for key, value in measured.results.items() if key.startswith("layers/")]
    assert len(values) == 3 * len(measured.blocks) and all(0 < value < 1e3 for value in values)


def test_a_resumed_run_logs_each_value_once_and_ranks_agree_with_it(tmp_path, story):
    def command(name, *extra):
        return tiny(tmp_path / name, story, *FLOAT32, "--layer_stats", 2, "--sample_tokens", 0, *extra, steps=4)

    with pytest.raises(SystemExit):
        run(*command("run", *plant("Signal", step=1)))
    run(*command("run"))
    assert [row["step"] for row in rows(tmp_path / "run") if "layers/0/grad_norm" in row] == ["2", "4"]
    assert not any(name.startswith("layers/") for name in result(tmp_path / "run"))

    sharded = Job(command("fsdp", "--config", "configs/trainer/fsdp.yaml", "--data.batch_size", 2), 2).finish()
    assert saved(sharded)["global_step"] == 4
    for name in ("layers/0/output_rms", "layers/1/grad_norm", "layers/1/update_ratio"):
        assert column(sharded, name) == pytest.approx(column(tmp_path / "run", name), rel=1e-3)


class Fault(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function, self.zero = layer, function, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.function(self.layer(x), self.zero)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x, zero: x / zero, r"first output that is not finite is that of blocks\.1\.up\.$"),
        (lambda x, zero: x + zero.sqrt(), r"first gradient that is not finite .* of blocks\.1\.up\.zero\.$"),
        (lambda x, zero: x + (0 * x).sqrt() + zero, r"first gradient .* of blocks\.1\.up\.layer\.(weight|bias)\.$"),
    ],
)
def test_a_run_that_diverges_names_the_first_layer(function, named):
    model = tiny_model("GCLM", layers=3, activation_checkpointing=True)
    model.blocks[1].up = Fault(model.blocks[1].up, function)
    with pytest.raises(UserError, match=named):
        fit(model, StopOnDivergence())


def test_a_loss_that_blows_up_names_the_first_layer_that_does():
    class Magnify(L.Callback):
        def on_train_batch_start(self, trainer, model, batch, index):
            if index == 2:
                for weight in (model.blocks[1].up.weight, model.blocks[2].up.weight, model.norm.weight):
                    weight.data *= 1e5

    with pytest.raises(UserError, match=r"training loss is .* blow up at blocks\.1, to an RMS of"):
        fit(tiny_model("GCLM", layers=3), StopOnDivergence(), Magnify())


@pytest.mark.parametrize("overlay", ["ddp", "fsdp"])
def test_a_fault_on_another_rank_is_named(tmp_path, story, overlay):
    extra = ["--config", f"configs/trainer/{overlay}.yaml", "--max_skipped_steps", 2]
    job = Job(tiny(tmp_path / "run", story, *extra, *plant("SteepLayer", name="blocks.1.up", rank=1)), 2)
    assert job.wait() == [1, 1]
    assert "backward pass is that of blocks.1.up." in (tmp_path / "run/diverged.txt").read_text(), job.output
