"""A loss means what its author wrote, whether it is an objective, a hook or a step of one's own."""

import copy
import json
import re
import shlex
import sys

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close

from lm_lightning import UserError, load
from lm_lightning.models import GCLM, GPT
from lm_lightning.objectives import IGNORE, Loss, Objective
from tests.models.lively import lively
from tests.models.tiny import TINY
from tests.objectives.own import PerRow
from tests.runs import ROOT, Job, assert_same_run, column, result, run, saved, tiny
from tests.training.faults import plant

IDS = torch.randint(257, (4, 13), generator=torch.Generator().manual_seed(0))
INPUTS, TARGETS = IDS[:, :-1], IDS[:, 1:].masked_fill(torch.arange(12) >= torch.tensor([[12], [1], [5], [0]]), IGNORE)
OWN = ["--objective", "tests.objectives.own.PerRow", "--objective.power", 2, "--trainer.precision", "32-true"]


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return L.Trainer(accelerator="cpu", enable_model_summary=False, **quiet | options)


def applied_gradients(model, micro_batch):
    seen = {}

    class Watch(L.Callback):
        def on_train_batch_end(self, *_):
            seen.update({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})

    batches = iter(zip(INPUTS.split(micro_batch), TARGETS.split(micro_batch), strict=True))
    trainer(max_steps=1, accumulate_grad_batches=4 // micro_batch, callbacks=[Watch()]).fit(model, batches)
    return seen


@pytest.mark.parametrize("micro_batch", [1, 4])
@pytest.mark.parametrize("name", TINY)
def test_the_gradient_is_that_of_the_objectives_own_mean(name, micro_batch):
    model = lively(name, optim={"clip": None})
    if name == "SpikeWhale":  # its auxiliary losses are tested below
        model.mtp_weight = model.balance_weight = 0
    plain, model.objective = copy.deepcopy(model), PerRow(power=2)
    rows = [F.cross_entropy(logits, wanted) for logits, wanted in zip(plain(INPUTS[:3]), TARGETS, strict=False)]
    loss = torch.stack(rows).square().mean()
    loss.backward()
    wanted = {name: p.grad for name, p in plain.named_parameters() if p.grad is not None}
    found = applied_gradients(model, micro_batch)
    assert_close({name: found[name] for name in wanted}, wanted, rtol=2e-3, atol=2e-3)
    assert model.results["train/likelihood"] == pytest.approx(-loss.item(), rel=1e-4)
    assert model.results["train/loss"] == pytest.approx(F.cross_entropy(plain(INPUTS).mT, TARGETS).item(), rel=1e-4)


def test_an_architectures_auxiliary_losses_train_under_any_objective():
    model = lively("SpikeWhale")
    model.objective = PerRow()
    assert applied_gradients(model, 4)["mtp.0.weight"].any()
    assert {"train/mtp_loss", "train/balance_loss"} <= model.results.keys()


@pytest.mark.parametrize("micro_batch", [1, 4])
def test_a_term_added_to_training_step_has_the_weight_that_it_was_given(micro_batch):
    class Penalised(GPT):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + 3 * self.extra

    model = Penalised(257, 16, width=8, layers=1, heads=2, optim={"clip": None})
    model.extra = nn.Parameter(torch.zeros(()))
    assert applied_gradients(model, micro_batch)["extra"].item() == pytest.approx(3)


def test_a_term_made_from_each_tokens_nats_has_their_gradient():
    model = lively("GPT")
    found = model.score(model.states({"inputs": INPUTS}), TARGETS).nats
    wanted = F.cross_entropy(model(INPUTS).mT, TARGETS, reduction="none")
    assert_close(*(torch.autograd.grad(nats.square().sum(), list(model.parameters())) for nats in (found, wanted)))


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.parametrize("was_loaded", [False, True])
def test_a_frozen_part_stays_in_eval_mode_while_the_rest_trains(lora, was_loaded):
    modes = []

    class Student(GCLM):
        def extra_losses(self, hidden, targets):
            modes.append((self.blocks[0].dropout.training, self.teacher.training))
            return {}

    model = Student(257, 16, width=8, layers=1, lora=lora).train(not was_loaded)
    model.teacher = nn.Linear(2, 2).requires_grad_(False).eval()
    applied_gradients(model, 4)
    assert modes == [(True, False)]


def test_a_method_named_objective_is_refused_and_not_ignored():
    class Old(GPT):
        def objective(self, inputs, targets):
            raise AssertionError

    with pytest.raises(UserError, match="never be called"):
        Old(257, 16, width=8, layers=1, heads=2)


def test_each_validation_loader_gets_a_score_of_its_own():
    model, loaders = lively("GPT"), [[(INPUTS[n : n + 1], TARGETS[n : n + 1])] for n in (0, 2)]
    trainer().validate(model, [torch.utils.data.DataLoader(each, None) for each in loaders], verbose=False)
    wanted = [F.cross_entropy(model(INPUTS)[n], TARGETS[n]).item() for n in (0, 2)]
    assert [model.results["val/loss"], model.results["val/loss/dataloader_idx_1"]] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"total": torch.ones(4)}, "one number"),
        ({"nats": torch.ones(4)}, "shape"),
        ({"means": {"bpb": 1}}, "another name"),
    ],
)
def test_a_loss_of_the_wrong_form_is_refused(change, message):
    class Wrong(Objective):
        def __call__(self, model, batch, hidden):
            return Loss(**super().__call__(model, batch, hidden)._asdict() | change)

    model = lively("GPT")
    model.objective = Wrong()
    with pytest.raises(UserError, match=message):
        applied_gradients(model, 4)


def test_an_objective_that_returns_a_tensor_is_told_what_to_return():
    class Bare(Objective):
        def __call__(self, model, batch, hidden):
            return hidden.sum()

    model = lively("GPT")
    model.objective = Bare()
    with pytest.raises(UserError, match="must return a Loss"):
        applied_gradients(model, 4)


def test_a_model_may_have_attributes_named_states_and_costs():
    model = lively("GPT")
    model.states = model.costs = 8
    applied_gradients(model, 4)
    trainer().validate(model, torch.utils.data.DataLoader([(INPUTS, TARGETS)], None), verbose=False)
    assert model.results["val/loss"] == pytest.approx(F.cross_entropy(model(INPUTS).mT, TARGETS).item(), rel=1e-5)


@pytest.fixture(scope="module")
def whole(tmp_path_factory, story):
    folder = tmp_path_factory.mktemp("objective") / "run"
    run(*tiny(folder, story, *OWN))
    return folder


def test_a_stopped_run_resumes_exactly_and_only_with_its_objective(tmp_path, story, whole):
    arguments = tiny(tmp_path / "run", story, *OWN, "--trainer.log_every_n_steps", 1)
    with pytest.raises(SystemExit):
        run(*arguments, *plant("Signal", step=4))
    with pytest.raises(UserError, match=r"objective.power was 2.0 and is now 3.0"):
        run(*arguments, "--objective.power", 3)
    with pytest.raises(UserError, match=r"objective.class_path was"):
        run(*tiny(tmp_path / "run", story, *OWN[4:]))
    run(*arguments)
    assert_same_run(tmp_path / "run", whole, best="val/likelihood")


def test_two_ranks_report_the_means_of_one(tmp_path, story, whole):
    Job(tiny(tmp_path / "two", story, *OWN, "--data.batch_size", 2, "--config", "configs/trainer/ddp.yaml"), 2).finish()
    for name in ("train/likelihood", "val/likelihood", "val/loss"):
        assert column(tmp_path / "two", name) == pytest.approx(column(whole, name), rel=2e-3)


def test_the_objective_names_the_metric_that_chooses_the_best_checkpoint(tmp_path, story, whole):
    scores = column(whole, "val/likelihood")
    assert scores[0] < scores[1] == pytest.approx(result(whole)["best/val/likelihood"])
    run(*tiny(tmp_path / "worst", story, *OWN, "--objective", "tests.objectives.own.Worst"))
    assert (saved(whole, "best")["global_step"], saved(tmp_path / "worst", "best")["global_step"]) == (12, 6)
    with pytest.raises(UserError, match=r"monitor is val/nothing, .*val/likelihood"):
        run(*tiny(tmp_path / "unknown", story, "--objective", "tests.objectives.own.Unknown", steps=1))


def test_validate_reports_the_objectives_means_with_the_runs_config(tmp_path, whole):
    run("validate", "--ckpt_path", whole, "--config", whole / "config.yaml", "--output", tmp_path / "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["val/likelihood"] == pytest.approx(result(whole)["val/likelihood"])


def test_a_teacher_is_neither_saved_nor_counted_and_teaches_a_lora_student(tmp_path, story, whole):
    start = ["--model.init_from", whole, "--model.lora.rank", 2]
    run(*tiny(tmp_path / "plain", story, *start, steps=2))
    teacher = ["--objective", "tests.objectives.own.Imitation", "--objective.teacher", whole]
    run(*tiny(tmp_path / "taught", story, *start, *teacher, steps=2))
    assert saved(tmp_path / "taught")["state_dict"].keys() == saved(tmp_path / "plain")["state_dict"].keys()
    assert result(tmp_path / "taught")["parameters/total"] == result(tmp_path / "plain")["parameters/total"]
    assert result(tmp_path / "taught")["val/gap"] > 0
    assert result(tmp_path / "taught")["val/loss"] != result(tmp_path / "plain")["val/loss"]


def test_the_z_loss_flag_shrinks_the_log_normaliser(tmp_path, story):
    for name, weight in ("weak", 1e-6), ("strong", 1):
        run(*tiny(tmp_path / name, story, "--objective.z_loss", weight))
    assert result(tmp_path / "strong")["train/z_loss"] < 0.95 * result(tmp_path / "weak")["train/z_loss"]


class OwnStep(GCLM):
    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch["inputs"]).mT, batch["targets"])
        self.log("train/own", loss)
        return loss


def test_a_subclass_with_its_own_step_starts_from_its_parents_weights_and_gets_curves(tmp_path, story, whole):
    own = ["--model", f"{__name__}.OwnStep", "--model.init_from", whole]
    run(*tiny(tmp_path, story, *own, steps=3))
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in events.Scalars("train/own")] == [128, 256, 384]
    assert result(tmp_path)["before/val/loss"] == pytest.approx(result(whole)["val/loss"], rel=0.01)
    assert events.Scalars("val/loss")


def test_the_manuals_example_trains_and_its_checkpoint_loads_without_it(tmp_path, story, monkeypatch):
    page = (ROOT / "docs/objectives.md").read_text(encoding="utf-8")
    (tmp_path / "focal.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    fit, generate = (shlex.split(line) for line in re.findall(r"^lm-lightning (.*)", page, re.MULTILINE))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    small = ["--data.path", story, "--data.tokenizer", "bytes", "--data.seq_len", 32, "--model.width", 16]
    run(*fit, *small, "--trainer.max_steps", 12, "--val_every", 6, "--sample_tokens", 0)
    first, second = column("runs/focal", "val/focal")
    assert second < first
    assert "val/focal" in EventAccumulator("runs/focal").Reload().Tags()["scalars"]
    (tmp_path / "focal.py").unlink()
    del sys.modules["focal"]
    run(*generate, "--max_new_tokens", 2)
    assert type(load("runs/focal").objective) is Objective
