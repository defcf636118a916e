"""Any difference is an arm: options, tokenizers, corpora and code."""

import json
import math
import shutil
import sys
from pathlib import Path

import pytest

from lm_lightning import UserError, load
from tests.comparison.folders import result, table, write_config
from tests.data.hub import document, parquet, serve_corpora
from tests.finetune.chats import write_rows
from tests.runs import run, saved

pytestmark = pytest.mark.usefixtures("configs")
FLAGS = ["--data.val_bytes=300", "--sample_tokens=0", "--val_every=999", "--seeds=1", "--output=out"]
TEXT = ["--data.path", "text.txt", *FLAGS]
WATCH_END = "tests.comparison.test_session.Watch.on_fit_end"
MIXER = """from torch import nn
class Mixer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.out = nn.Linear(width, width)
    def forward(self, x):
        return self.out({})
"""


def shown(capsys):
    return " ".join(capsys.readouterr().out.split())


def test_a_grid_trains_each_combination_and_names_what_differs(started, capsys):
    decay, corpus = ["--vary", "model.optim.weight_decay", 0, 0.5], ["--vary", "data.batch_size", 2, 4]
    run("compare", "b.yaml", *decay, *corpus, "--max_tokens", 128, *TEXT)
    assert len(table()) == 4 and {row["train/tokens"] for row in table().values()} == {"128.0"}
    checkpoint = saved("out/runs/b,weight_decay=0.5,batch_size=4-seed0")
    assert (checkpoint["hyper_parameters"]["optim"]["weight_decay"], checkpoint["global_step"]) == (0.5, 2)
    plan, report = shown(capsys).split("To do: 4 runs")
    for text in plan, report:
        assert "b,weight_decay=0,batch_size=2 has model.optim.weight_decay 0.0, data.batch_size 2." in text


def test_arms_with_different_tokenizers_read_equal_bytes(started, capsys):
    tokenizers = ["--vary", "data.tokenizer", "bpe:400", "bytes"]
    run("compare", "b.yaml", *tokenizers, "--data.batch_size", 16, "--max_tokens", 2500, *TEXT, "--with", "watch.yaml")
    windows = [json.loads(line) for line in Path("windows-GPT-0").read_text().splitlines()]
    steps = [result(name)["step"] for name in started]
    tokenizer = load(Path("out/runs", started[0])).tokenizer
    read = sum(len(tokenizer.decode(window).encode()) for window in windows[: 16 * steps[0]])
    assert steps[0] == 10 and steps[1] > 15 and steps[1] * 256 == pytest.approx(read, abs=128 + 0.02 * read)
    assert "bytes of text, which are b,tokenizer=bpe:400's 2,560 tokens" in shown(capsys)


def test_different_corpora_are_ranked_on_the_named_sets(started):
    for name, module in {"other": shutil, "one": json, "two": json.decoder}.items():
        Path(f"{name}.txt").write_text(Path(module.__file__).read_text("utf-8")[-3000:], "utf-8")
    command = ["compare", "b.yaml", "--vary", "data.path", "text.txt", "other.txt", "--max_tokens", 64, *FLAGS]
    with pytest.raises(UserError, match=r"differ in their text.*--data\.validation_sets"):
        run(*command)
    run(*command, "--data.validation_sets", "{one: one.txt, two: two.txt}")
    for name, row in table().items():
        scores = [result(f"{name}-seed0")[f"val/{each}/bpb"] for each in ("one", "two")]
        assert [float(row[key]) for key in ("val/one/bpb", "val/two/bpb", "bpb")] == [*scores, math.fsum(scores) / 2]
    assert "BPB on one | BPB on two" in Path("out/table.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("b.yaml --vary model.dropout 0.1 0.10", "are identical"),
        ("b.yaml --vary data.path text.txt copy.txt", "are identical"),
        ("b.yaml wide.yaml --model.width 8", "b and wide are identical"),
        ("a.yaml wide.yaml --with narrow.yaml", "narrow.yaml would erase the configs' difference in model.width"),
        ("b.yaml --vary model.optim.lr 0.1 0.2 --tune", "differ only in their rates"),
        ("b.yaml --vary data.batch_size 1 2 --trainer.limit_val_batches 1", "on different text"),
        ("b.yaml --trainer.limit_val_batches 0", "no score to rank"),
        ("b.yaml --vary trainer.precision 32-true 16-true", "training diverges"),
        ("b.yaml --vary trainer.precision 32-true 16-mixed --trainer.accelerator cpu", "would replace the precision"),
    ],
)
def test_a_comparison_that_could_show_nothing_true_is_refused(words, message):
    data = {"tokenizer": "bytes", "seq_len": 16, "batch_size": 2}
    write_config("wide", "GPT", {"width": 32}, data)
    Path("narrow.yaml").write_text("model: {init_args: {width: 8}}")
    shutil.copy("text.txt", "copy.txt")
    with pytest.raises(UserError, match=message):
        run("compare", *words.split(), "--max_tokens", 64, *(FLAGS if "copy" in words else TEXT))
    assert not Path("out").exists()


def test_a_corpus_that_counts_no_bytes_is_refused_before_it_is_trained_on():
    with pytest.raises(UserError, match="the windows of Counting count no bytes"):
        run("compare", "b.yaml", "--data", "tests.data.test_batches.Counting", "--max_tokens", 64, "--output=out")
    assert not Path("out").exists()


def test_tokenizers_are_ranked_on_conversations_only_if_the_same_ones_fit():
    rows = [{"question": f"Say {number}.", "answer": "ab " * (number % 2 * 60 + 1)} for number in range(200)]
    chats = ["--with", "configs/data/chat.yaml", "--data.path", write_rows(Path("chats.jsonl"), rows)]
    command = ["compare", "b.yaml", *chats, "--vary", "data.tokenizer", "bytes", "gpt2", "--max_tokens", 999]
    run(*command, "--data.seq_len", 400, "--output=out", "--dry_run")
    with pytest.raises(UserError, match="differ in their text"):
        run(*command, "--data.seq_len", 150, "--output=out", "--dry_run")


def test_the_report_marks_the_arm_that_trained_on_a_validation_set(started):
    text = Path(shutil.__file__).read_text("utf-8")
    Path("other.txt").write_text(text[:20_000], "utf-8")
    Path("set.txt").write_text(text[1000:4000], "utf-8")
    arms = ["--vary", "data.path", "text.txt", "other.txt", "--data.validation_sets", "{one: set.txt}"]
    run("compare", "b.yaml", *arms, "--allow_trained_text=true", "--max_tokens", 64, *FLAGS)
    report = Path("out/table.md").read_text("utf-8")
    assert "other.txt on one: This is not a held-out score" in report and report.count("not a held-out") == 1


@pytest.fixture
def edit(monkeypatch):
    """Writes the body of the mixer in mine.yaml, as a user would between two commands."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_config("mine", "Hybrid", {"mixers": ["edited_mixer.Mixer"]}, None)

    def write(body):
        Path("edited_mixer.py").write_text(MIXER.format(body))
        sys.modules.pop("edited_mixer", None)

    yield write
    sys.modules.pop("edited_mixer", None)


def test_an_edit_retrains_only_its_arm_and_keeps_the_old_results(edit, started, capsys):
    command = ["compare", "a.yaml", "mine.yaml", "--max_tokens", 128, *TEXT]
    edit("x")
    run(*command)
    before = table()["mine"]["val/bpb"]
    edit("x.cumsum(1).tanh()")
    run(*command)
    assert started == ["a-seed0", "mine-seed0", "mine-seed0"]
    assert float(table()["mine"]["val/bpb"]) == result("mine-seed0")["val/bpb"] != float(before)
    assert f"Before the edit, mine scored {float(before):.4f}" in shown(capsys)
    edit("x")
    run(*command)
    assert len(started) == 3 and table()["mine"]["val/bpb"] == before


def test_the_score_before_an_edit_is_that_of_the_ranked_rate_and_seeds(edit, started, capsys):
    command = ["compare", "a.yaml", "mine.yaml", "--max_tokens", 64, *TEXT]
    edit("x")
    run(*command)
    for other in ("rate-x2/mine-seed0", "mine-seed1"):  # as --tune and --seeds leave them
        scores = Path(shutil.copytree("out/runs/mine-seed0", f"out/runs/{other}"), "result.json")
        scores.write_text(json.dumps(result("mine-seed0") | {"val/bpb": 1.0}))
    edit("1.0 * x")
    run(*command)
    assert f"Before the edit, mine scored {result('mine-seed0')['val/bpb']:.4f} (seeds: 1)" in shown(capsys)


def test_a_run_whose_code_changed_meanwhile_is_not_ranked(edit, started, monkeypatch):
    edit("x")
    monkeypatch.setattr(WATCH_END, lambda *_: edit("x.tanh()"))
    with pytest.raises(UserError, match=r"mine-seed0 failed .*its code changed"):
        run("compare", "a.yaml", "mine.yaml", "--max_tokens", 32, "--with", "watch.yaml", *TEXT)
    assert [*table()] == ["a"]


def test_a_run_whose_text_changed_meanwhile_is_not_ranked_and_is_trained_again(started, monkeypatch):
    text, command = Path("text.txt").read_bytes(), ["compare", "a.yaml", "b.yaml", "--max_tokens", 32, *TEXT]
    with monkeypatch.context() as patch:
        patch.setattr(WATCH_END, lambda *_: Path("text.txt").write_bytes(text + b"More text."))
        with pytest.raises(UserError, match=r"b-seed0 failed .*or its text"):
            run(*command, "--with", "watch.yaml")
    assert [*table()] == ["a"]
    Path("text.txt").write_bytes(text)
    run(*command, "--with", "watch.yaml")
    assert started == ["a-seed0", "b-seed0", "b-seed0"] and len(table()) == 2


def test_starting_weights_that_change_meanwhile_give_no_report(started, monkeypatch):
    parent = ["fit", "-c", "b.yaml", "--data.path", "text.txt", "--data.val_bytes=300", "--trainer.max_steps"]
    run(*parent, 1, "--run_dir", "one")
    run(*parent, 2, "--run_dir", "two")
    monkeypatch.setattr(WATCH_END, lambda *_: shutil.copy("two/checkpoints/last.ckpt", "start.ckpt"))
    shutil.copy("one/checkpoints/last.ckpt", "start.ckpt")
    with pytest.raises(UserError, match="the checkpoint that b starts from changed"):
        run("compare", "b.yaml", "--model.init_from", "start.ckpt", "--max_tokens", 32, "--with", "watch.yaml", *TEXT)
    assert not Path("out/table.csv").exists()


def test_a_default_that_is_edited_meanwhile_is_not_averaged_across(edit, started, monkeypatch):
    def write(weight):
        lines = ["from lm_lightning.objectives import Objective", "class Mine(Objective):"]
        Path("edited_mixer.py").write_text("\n".join([*lines, f"    def __init__(self, weight: int = {weight}): ..."]))
        sys.modules.pop("edited_mixer", None)

    command = ["compare", "b.yaml", "--objective=edited_mixer.Mine", "--max_tokens", 32, "--with", "watch.yaml"]
    write(1)
    monkeypatch.setattr(WATCH_END, lambda *_: write(2))
    with pytest.raises(UserError, match="its code changed"):
        run(*command, *TEXT, "--seeds=2")
    run(*command, *TEXT, "--seeds=2")
    assert all("weight: 2" in Path(f"out/runs/b-seed{seed}/config.yaml").read_text() for seed in (0, 1))


def test_a_comparison_goes_on_at_its_own_commit_after_the_hubs_branch_has_moved(started):
    rows = [{"text": document("web", number)} for number in range(60)]
    command = ["compare", "b.yaml", "--data=FineWeb", "--data.path=me/web", "--max_tokens", 32, *FLAGS]
    with serve_corpora() as hub, hub.in_process():
        commit = hub.publish("me/web", {"train.parquet": parquet(rows)})
        run(*command)
        hub.publish("me/web", {"train.parquet": parquet(rows[1:])})
        with pytest.raises(UserError, match="the text's version"):
            run(*command)
        run(*command, "--data.revision", commit, "--seeds=2")
    assert started == ["b-seed0", "b-seed1"]


def test_preference_pairs_are_not_ranked_by_bpb():
    rows = [{"prompt": f"Say {number}.", "chosen": str(number), "rejected": "No."} for number in range(40)]
    pairs = ["--objective=DPO", "--data=Pairs", "--data.path", write_rows(Path("pairs.jsonl"), rows)]
    with pytest.raises(UserError, match="compare their val/preference_accuracy"):
        run("compare", "b.yaml", *pairs, "--data.seq_len=256", "--max_tokens", 256, "--output=out")


def test_a_model_that_reads_later_tokens_is_refused_unless_the_checks_were_deleted(edit, monkeypatch, caplog):
    edit("x.roll(-1, 1)")
    command = ["compare", "a.yaml", "mine.yaml", "--max_tokens", 128, *TEXT]
    with pytest.raises(UserError, match=r"mine\.yaml: the model reads later tokens"):
        run(*command)
    monkeypatch.setitem(sys.modules, "lm_lightning.checks", None)
    run(*command, "--dry_run")
    assert "checks has been removed" in caplog.text and not Path("out").exists()


def test_a_distilled_arm_counts_its_teacher_and_follows_it(started):
    teach = ["fit", "-c", "b.yaml", "--data.path", "text.txt", "--data.val_bytes=300", "--run_dir", "teacher"]
    run(*teach, "--trainer.max_steps", 1)
    objectives = ["NextToken", "{class_path: Distillation, init_args: {teacher: teacher}}"]
    command = ["compare", "b.yaml", "--vary", "objective", *objectives, "--max_tokens", 64, *TEXT]
    run(*command)
    plain, taught = (result(name)["perf/flops"] for name in started)
    assert taught == pytest.approx(4 / 3 * plain) and started[1].startswith("b,objective=Distillation-")
    run(*teach, "--trainer.max_steps", 2)
    run(*command)
    assert started[2:] == [started[1]]
