"""Our models, corpora and callbacks in a plain `Trainer`, with no command line."""

import math
import re
import signal

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoTokenizer

from lm_lightning import UserError, checkpoint, load
from lm_lightning.data import LocalText
from lm_lightning.models import GCLM, Pretrained
from lm_lightning.optim import OptimSettings
from lm_lightning.training import callbacks
from tests.models.tiny import LLAMA
from tests.runs import ROOT
from tests.training.faults import NotFinite, Signal, SmallMemory


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def make(story):
    def make(batch_size=4, dropout=0.1):
        L.seed_everything(0, verbose=False)
        corpus = LocalText(path=str(story), tokenizer="bytes", seq_len=16, batch_size=batch_size)
        model = GCLM(corpus.tokenizer.vocab_size, 16, width=8, layers=1, dropout=dropout, optim=OptimSettings(lr=0.01))
        return model, corpus

    return make


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    quiet["enable_checkpointing"] = any(isinstance(each, L.pytorch.callbacks.Checkpoint) for each in callbacks)
    return L.Trainer(accelerator="cpu", callbacks=list(callbacks), **quiet | options)


def fit(made, *callbacks, ckpt_path=None, **options):
    trainer(*callbacks, **{"max_steps": 6} | options).fit(made[0], made[1], ckpt_path=ckpt_path)
    return made[0]


def assert_same_weights(ours, theirs, tolerance=0):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=tolerance)


def test_the_manuals_script_has_correct_metrics_and_resumes_exactly(tmp_path, story, monkeypatch):
    (script,) = re.findall(r"```python\n(import lightning.*?)```", (ROOT / "docs/lightning.md").read_text(), re.DOTALL)
    assert len([line for line in script.splitlines() if line]) <= 15
    script = script.replace("notes/", str(story)).replace("100", "4").replace("300", "12")
    script = script.replace("width=256", "width=8, layers=1").replace("seq_len=256", "seq_len=16")

    def run_script(folder):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        exec(script, names := {})
        return names["model"], names["corpus"]

    whole, corpus = run_script("whole")
    step = GCLM.training_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            GCLM, "training_step", lambda self, batch, index: 1 / 0 if index == 10 else step(self, batch, index)
        )
        run_script("broken")
    resumed, _ = run_script("broken")
    assert_same_weights(resumed, whole)
    assert resumed.results == whole.results

    nats = sum(
        torch.nn.functional.cross_entropy(whole.eval()(batch["inputs"]).mT, batch["targets"], reduction="sum").item()
        for batch in corpus.val_dataloader()
    )
    assert whole.results["val/bpb"] == pytest.approx(nats / math.log(2) / len("".join(corpus.held_out_text()).encode()))


class Loop(L.Callback):
    """Records what Lightning's loop does, and at which step Lightning's own logging believes it to be."""

    def __init__(self):
        self.events = []

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.events.append(("batch", batch_idx, trainer.global_step))
        self.log("mark", float(trainer.global_step))

    def on_validation_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.events.append(("validation", batch_idx, trainer.global_step))


class Steps(CSVLogger):
    def log_metrics(self, metrics, step=None):
        if "mark" in metrics:
            self.offsets = getattr(self, "offsets", set()) | {metrics["mark"] - step}


class SaveAt(L.Callback):
    """Saves at every moment at which a callback could."""

    def __init__(self, loop):
        self.loop, self.saves = loop, []

    def save(self, trainer, *_):
        self.saves.append((f"{len(self.saves)}.ckpt", trainer.global_step, trainer.validating))
        trainer.save_checkpoint(self.saves[-1][0])

    on_train_batch_start = on_train_batch_end = on_validation_batch_end = on_validation_end = save


def test_exact_resume_continues_lightnings_loop_from_a_save_at_any_moment(make):
    """This fails if a release of Lightning reads the `loops` entry of a checkpoint differently."""
    options = {"max_steps": 3, "accumulate_grad_batches": 2, "val_check_interval": 4, "limit_val_batches": 2}
    options["log_every_n_steps"] = 1
    saver = SaveAt(whole := Loop())
    ours = (callbacks.ExactResume, callbacks.ClosingValidation)
    reference = fit(make(), whole, *(each() for each in ours), saver, **options)
    assert [event[2] for event in whole.events if event[0] == "validation"] == [2, 2, 3, 3]
    for number, (path, step, _) in enumerate(saver.saves):
        loop, logger = Loop(), Steps(".")
        model = fit(make(), loop, *(each() for each in ours), ckpt_path=path, logger=logger, **options)
        assert_same_weights(model, reference)
        assert model.results == reference.results, number
        was_validated = torch.load(path)["lm_lightning_run"]["validated_step"] == step
        expected = [
            (kind, index, at)
            for kind, index, at in whole.events
            if (index >= 2 * step if kind == "batch" else at >= step + was_validated)
        ]
        assert loop.events == expected and getattr(logger, "offsets", {1}) == {1}, number


def test_exact_resume_takes_another_accumulation(make):
    whole = fit(make(dropout=0), ModelCheckpoint(".", "third", every_n_train_steps=3, save_top_k=-1))
    resumed = fit(make(1, dropout=0), callbacks.ExactResume(), ckpt_path="third.ckpt", accumulate_grad_batches=4)
    assert_same_weights(resumed, whole, 1e-5)


def test_safe_signals_alone_saves_at_the_end_of_the_step(make):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as stop:
        fit(make(dropout=0), callbacks.SafeSignals("stop.ckpt"), Signal(step=2), accumulate_grad_batches=2)
    assert stop.value.code == 143 and torch.load("stop.ckpt")["global_step"] == 3
    assert signal.getsignal(signal.SIGTERM) == before


def test_the_atomic_plugin_alone_keeps_the_earlier_file_when_a_write_fails(make, tmp_path, monkeypatch):
    fitter = trainer(max_steps=1, plugins=[callbacks.AtomicCheckpointIO()])
    fitter.fit(*make())
    fitter.save_checkpoint("one.ckpt")
    before = (tmp_path / "one.ckpt").read_bytes()

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(UserError, match="No space left"):
        fitter.save_checkpoint("one.ckpt")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_the_out_of_memory_retry_alone_keeps_each_steps_windows(make, tmp_path):
    model, corpus = make(dropout=0)
    callbacks.OutOfMemoryRetry().fit(trainer(SmallMemory(fits=1, step=2), max_steps=6), model, corpus)
    assert corpus.batch_size == 1 and not list(tmp_path.iterdir())
    assert_same_weights(model, fit(make(dropout=0)), 1e-5)


def test_samples_speed_checkpoints_and_divergence_each_work_alone(make, tmp_path):
    fit(make(), samples := callbacks.Samples("the", 5), val_check_interval=6)
    assert samples.latest[0] == "the" and samples.latest[1]
    model = fit(make(), speed := callbacks.Speed())
    assert model.results["perf/tokens_per_s"] > 0 and speed.total.tokens == 6 * 4 * 16
    model = fit(make(), callbacks.Checkpoints("run", every_steps=4))
    names = sorted(path.stem for path in tmp_path.glob("run/checkpoints/*"))
    assert names == ["best", "last", "step-0000004", "step-0000006"]
    assert_same_weights(load("run"), model)
    with pytest.raises(UserError, match="not finite in 4 of its 6 steps"):
        fit(make(), callbacks.StopOnDivergence(), NotFinite(3, 6))


def test_the_tuner_finds_a_rate_from_true_losses_and_fit_then_uses_it(make):
    model, corpus = make(dropout=0)
    fitter = trainer(max_steps=6)
    finder = Tuner(fitter).lr_find(model, datamodule=corpus, min_lr=1e-4, max_lr=10, num_training=40)
    first_loss = finder.results["loss"][0] * 1.98  # Lightning's smoothing divides the first value by 1 + 0.98
    assert first_loss == pytest.approx(fit(make(dropout=0), max_steps=1).results["train/loss"])
    assert 1e-3 < finder.suggestion() == model.optim.lr < 1

    fitter.fit(model, corpus)
    plain, plain_corpus = make(dropout=0)
    plain.lr = finder.suggestion()
    assert_same_weights(model, fit((plain, plain_corpus)))


def test_the_tuner_scales_the_batch(make):
    model, corpus = make()
    found = Tuner(trainer(max_steps=6)).scale_batch_size(model, datamodule=corpus, init_val=2, max_trials=2)
    assert corpus.batch_size == found > 2


def test_predict_gives_each_targets_nats_or_the_logits(make):
    model, corpus = make()
    (scores,) = trainer().validate(model, corpus, verbose=False)
    nats = torch.cat(trainer().predict(model, corpus))
    assert nats.sum().item() / scores["val/tokens"] == pytest.approx(scores["val/loss"])
    ids = torch.randint(model.vocab_size, (3, 16))
    torch.testing.assert_close(torch.cat(trainer().predict(model, DataLoader(ids, 2))), model.eval()(ids))


@pytest.mark.parametrize("form", ["dict", "pair"])
def test_a_plain_data_loader_trains_for_max_epochs(form):
    ids = torch.arange(10 * 9).view(10, 9) % 7
    pairs = TensorDataset(ids[:, :-1], ids[:, 1:])
    loader = DataLoader(pairs if form == "pair" else [{"inputs": x, "targets": y} for x, y in pairs], 4)
    model = GCLM(7, 8, width=8, layers=1, optim=OptimSettings(lr=0.05))
    fitter = trainer(callbacks.ExactResume(), callbacks.Speed(), max_epochs=8, accumulate_grad_batches=2)
    fitter.fit(model, loader, loader)
    assert fitter.global_step == 16 and model.results["train/tokens"] == 8 * 80 and model.results["lr"] < 0.005
    loss = torch.nn.functional.cross_entropy(model.eval()(ids[:, :-1]).mT, ids[:, 1:]).item()
    assert model.results["val/loss"] == pytest.approx(loss, rel=1e-5) and loss < 1 and "val/bpb" not in model.results


class Foreign(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(257, 257)

    def training_step(self, batch, batch_idx):
        logits = torch.nn.functional.dropout(self.table(batch["inputs"]))
        return torch.nn.functional.cross_entropy(logits.mT, batch["targets"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def test_a_module_that_is_not_ours_stops_on_a_signal_and_resumes_exactly(make):
    def fit_foreign(*more, ckpt_path=None):
        _, corpus = make()
        ours = callbacks.SafeSignals("stop.ckpt"), callbacks.ExactResume(), callbacks.ClosingValidation()
        callbacks.OutOfMemoryRetry().fit(trainer(*ours, *more, max_steps=4), model := Foreign(), corpus, ckpt_path)
        return model

    with pytest.raises(SystemExit):
        fit_foreign(Signal(step=1))
    assert_same_weights(fit_foreign(ckpt_path="stop.ckpt"), fit_foreign())


def test_a_corpus_needs_max_steps(make):
    with pytest.raises(UserError, match="set the trainer's max_steps"):
        trainer(max_epochs=2).fit(*make())


def test_load_from_checkpoint_needs_no_training_state_and_no_source(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    for part in (tokenizer, Pretrained(name=None, config=LLAMA, vocab_size=len(tokenizer)).network):
        part.save_pretrained("source")
    for model in (GCLM(7, 8, width=8, layers=1), Pretrained(name="source")):
        checkpoint.save(model, "model.ckpt")
        if isinstance(model, Pretrained):
            (tmp_path / "source").rename("gone")
        assert_same_weights(type(model).load_from_checkpoint("model.ckpt"), model)
