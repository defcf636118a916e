"""DPO on a corpus of pairs, held against TRL's."""

import json
import math
import shutil

import lightning as L
import pytest
import torch
from torch.testing import assert_close

from lm_lightning import UserError, load
from lm_lightning.batch import IGNORE
from lm_lightning.data import Pairs
from lm_lightning.models import Pretrained
from lm_lightning.objectives import DPO
from tests.finetune.chats import COLOURS, TEMPLATES, exchange, write_chat_model, write_colours, write_rows
from tests.objectives.test_objectives import trainer
from tests.runs import FLOAT32, Job, assert_same_run, column, result, run, saved
from tests.training.faults import plant

ROWS = [
    {"prompt": f"{n}: {thing}", "chosen": f"It is {colour}", "rejected": "It is no" + "!" * (n % 5)}
    for n, (thing, colour) in enumerate(list(COLOURS.items()) * 10)
]
FULL = ["--model.lora", "null", "--model.optim.lr", 0.002]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """TRL also scores what a template writes after the end token. This template writes nothing there."""
    return write_chat_model(tmp_path_factory.mktemp("base"), TEMPLATES["chatml"].replace("<|end|>\n", "<|end|>"))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", ROWS)


def dpo(run_dir, base, path, *extra, steps=4):
    return [
        *("fit", "--config", "configs/dpo.yaml", "--run_dir", run_dir, "--trainer.accelerator", "cpu", *FLOAT32),
        *("--model.name", base, "--model.lora.rank", 4, "--model.lora.base", "null", "--model.optim.lr", 0.01),
        *("--data.path", path, "--data.seq_len", 128, "--data.batch_size", 4, "--trainer.max_steps", steps),
        *("--val_every", 2, "--trainer.log_every_n_steps", 1, "--sample_tokens", 2, *extra),
    ]


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory, base, pairs):
    folder = tmp_path_factory.mktemp("dpo") / "run"
    run(*dpo(folder, base, pairs))
    return folder


@torch.no_grad()
def disturb(network):
    torch.manual_seed(1)
    for parameter in network.parameters():
        parameter += 0.05 * torch.randn_like(parameter)


@pytest.fixture(scope="module")
def from_trl(tmp_path_factory, base):
    """The loss and gradients of five pairs, for a model that has moved away from its reference."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = [{side: exchange(row["prompt"], row[side]) for side in ("chosen", "rejected")} for row in ROWS[:5]]
    rows[0] = {side: exchange("a", "b") + messages for side, messages in rows[0].items()}
    folder = tmp_path_factory.mktemp("trl")
    settings = trl.DPOConfig(str(folder), beta=0.3, use_cpu=True, bf16=False, report_to=[])
    theirs = trl.DPOTrainer(base, args=settings, train_dataset=datasets.Dataset.from_list(rows))
    disturb(theirs.model)
    loss = theirs.compute_loss(theirs.model, theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in theirs.model.named_parameters()}
    return write_rows(folder / "five.jsonl", rows), loss.item(), gradients


@pytest.mark.parametrize(("pack", "is_one_batch"), [(True, True), (True, False), (False, False)])
def test_the_loss_and_its_gradients_are_trls(tmp_path, base, from_trl, pack, is_one_batch):
    path, loss, gradients = from_trl
    model, seen = Pretrained(name=base, config={"max_position_embeddings": 256}, optim={"clip": None}), {}
    model.objective = DPO(beta=0.3)
    corpus = Pairs(path, validation_path=write_rows(tmp_path / "one.jsonl", ROWS[-1:]), seq_len=256, pack=pack)
    corpus.adopt(model.tokenizer, None)
    windows = corpus.train_windows
    assert windows == (3 if pack else 5)
    corpus.batch_size = windows if is_one_batch else 1

    class Watch(L.Callback):
        def on_train_start(self, *_):
            disturb(model.network)

        def on_train_batch_end(self, *_):
            seen.update({name: p.grad.clone() for name, p in model.network.named_parameters()})

    micro_batches = windows // corpus.batch_size
    trainer(max_steps=1, accumulate_grad_batches=micro_batches, callbacks=[Watch()]).fit(model, corpus)
    assert model.is_compact and model.objective.reference.is_compact
    assert abs(loss - math.log(2)) > 0.01 and model.results["train/dpo_loss"] == pytest.approx(loss, rel=1e-4)
    assert_close(seen, gradients, rtol=1e-3, atol=1e-5)


def test_the_loss_falls_from_ln_2_and_chooses_the_best_checkpoint(lora_run):
    scores, losses = result(lora_run), column(lora_run, "val/dpo_loss")
    assert [scores["before/val/dpo_loss"], column(lora_run, "train/dpo_loss")[0]] == pytest.approx([math.log(2)] * 2)
    assert math.log(2) > losses[0] > losses[1] == pytest.approx(scores["best/val/dpo_loss"])
    assert (scores["before/val/preference_accuracy"], scores["val/preference_accuracy"]) == (0.5, 1)
    assert all("lora" in name for name in saved(lora_run)["objective_state"])  # the frozen weights are not stored again


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_report_what_one_does(tmp_path, base, pairs, lora_run, strategy):
    ranks = ["--config", f"configs/trainer/{strategy}.yaml", "--trainer.accelerator", "cpu", *FLOAT32]
    Job(dpo(tmp_path / "two", base, pairs, *ranks, "--data.batch_size", 1, "--global_batch_size", 4), 2).finish()
    for name in ("train/dpo_loss", "grad_norm", "val/dpo_loss", "val/preference_accuracy", "val/loss"):
        assert column(tmp_path / "two", name) == pytest.approx(column(lora_run, name), rel=2e-3)


@pytest.mark.parametrize("origin", ["full", "lora run"])
def test_a_resumed_run_keeps_its_reference_after_the_origin_is_gone(tmp_path, base, pairs, lora_run, origin):
    start = tmp_path / "start"
    options = FULL if origin == "full" else ["--model.init_from", shutil.copytree(lora_run, start)]
    run(*dpo(tmp_path / "whole", base, pairs, *options))
    scores = result(tmp_path / "whole")
    assert scores["val/dpo_loss"] < scores["before/val/dpo_loss"] == pytest.approx(math.log(2))
    if origin == "lora run":  # the reference is that run, and not its base
        assert scores["before/val/loss"] == pytest.approx(result(lora_run)["val/loss"])

    arguments = dpo(tmp_path / "stopped", base, pairs, *options)
    with pytest.raises(SystemExit):
        run(*arguments, *plant("Signal", step=2))
    shutil.rmtree(start, ignore_errors=True)
    run(*arguments)
    assert_same_run(tmp_path / "stopped", tmp_path / "whole", best="val/dpo_loss")


@pytest.mark.parametrize("name", ["gpt", "gclm"])
def test_a_model_of_ours_starts_at_ln_2_although_it_has_dropout(tmp_path, pairs, name):
    sizes = ["--model.width", 16, "--model.layers", 1, "--model.dropout", 0.5, "--data.tokenizer", "bytes"]
    objective = ["--data", "Pairs", "--objective", "DPO", "--data.path", pairs, "--data.seq_len", 256]
    budget = ["--trainer.max_steps", 3, "--trainer.log_every_n_steps", 1, "--sample_tokens", 0, *FLOAT32]
    run("fit", "--config", f"configs/{name}.yaml", *objective, *sizes, *budget, "--run_dir", tmp_path)
    assert result(tmp_path)["val/dpo_loss"] < column(tmp_path, "train/dpo_loss")[0] == pytest.approx(math.log(2))


def test_validate_has_the_runs_reference_and_the_loss_is_the_chosen_answers(tmp_path, pairs, lora_run):
    output = tmp_path / "scores.json"
    run("validate", "--ckpt_path", lora_run, "--objective", "DPO", "--output", output)
    assert json.loads(output.read_text())["val/dpo_loss"] == pytest.approx(result(lora_run)["val/dpo_loss"], rel=1e-4)
    chosen = ["--data", "Chat", "--data.path", pairs, "--data.response_column", "chosen"]
    run("validate", "--ckpt_path", lora_run, *chosen, "--output", output)
    for name in ("val/loss", "val/bpb", "val/tokens"):
        assert json.loads(output.read_text())[name] == pytest.approx(result(lora_run)[name], rel=1e-4)


def test_no_answer_is_cut_and_pairs_that_do_not_fit_are_counted(tmp_path, lora_run):
    too_long = [{"prompt": f"long {size}", "chosen": "a" * 40, "rejected": "b" * size} for size in (41, 200)]
    corpus = Pairs(write_rows(tmp_path / "pairs.jsonl", ROWS + too_long), seq_len=128)
    corpus.adopt(load(lora_run).tokenizer, None)
    windows = [*map(corpus.training_windows().window, range(corpus.train_windows))]
    windows += corpus.scoring_windows("validation")
    found = []
    for window in windows:
        for pair in range(window["documents"].max() // 2 + 1):
            ids = (window[side][window["documents"] // 2 == pair] for side in ("targets", "rejected"))
            found.append([corpus.template.text(each[each != IGNORE].tolist()) for each in ids])
    assert sorted(found) == sorted([row["chosen"] + "<|end|>", row["rejected"] + "<|end|>"] for row in ROWS)
    assert "2: longer than 128 tokens (records 41, 42)" in corpus.summary()


def test_dpo_and_pairs_need_each_other(tmp_path, base, pairs):
    chats = write_colours(tmp_path / "chats.jsonl")
    with pytest.raises(UserError, match="DPO needs preference pairs"):
        run(*dpo(tmp_path / "run", base, chats, "--data", "Chat"))
    with pytest.raises(UserError, match="--objective DPO"):
        run(*dpo(tmp_path / "run", base, pairs, "--objective", "NextToken"))
    with pytest.raises(UserError, match=r"configs/dpo\.yaml"):
        run(*dpo(tmp_path / "run", base, pairs, "--objective", "NextToken", "--data", "Chat"))
