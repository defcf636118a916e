import json
import math
from pathlib import Path

import pytest
import torch

from lm_lightning import load
from lm_lightning.data import LocalText, MixedStream
from lm_lightning.data.leaks import check_held_out
from lm_lightning.errors import UserError
from tests.data.corpora import one_pass, prose, write, write_records
from tests.runs import FLOAT32, column, result, run, saved, tiny

SETTINGS = {"tokenizer": "bytes", "seq_len": 32}


@pytest.fixture(autouse=True)
def in_tmp_path(small_parts, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def plain_bpb(model, text):
    ids = torch.tensor([model.tokenizer.eos_id, *model.tokenizer.encode(text)])
    nats = 0.0
    for start in range(0, len(ids) - 1, 32):
        window = ids[start : start + 33]
        nats += torch.nn.functional.cross_entropy(model(window[None, :-1])[0], window[1:], reduction="sum").item()
    return nats / math.log(2) / len(text.encode())


def test_sets_are_scored_whole_in_fit_and_validate_and_change_nothing_else(capsys):
    text, wiki, code = write("text.txt", prose(0)), prose(1, 9), "x = 1\n" * 20
    sets = ["--data.validation_sets", f"{{wiki: {write('wiki.txt', wiki)}, code: {write('code.txt', code)}}}"]
    limits = [*FLOAT32, "--data.val_bytes", 100, "--trainer.limit_val_batches", 1]
    run(*tiny("plain", text, *limits, steps=7))
    run(*tiny("run", text, *limits, *sets, steps=7))
    assert "also scored: wiki, 540 bytes; code, 120 bytes" in capsys.readouterr().out
    torch.testing.assert_close(saved("run")["state_dict"], saved("plain")["state_dict"], rtol=0, atol=0)
    assert column("run", "val/bpb") == column("plain", "val/bpb") and len(column("run", "val/wiki/bpb")) == 2

    run("validate", "--ckpt_path", "plain", *sets, "--output", "scores.json")
    assert "wiki: loss" in capsys.readouterr().out
    model = load("run")
    for scores in result("run"), json.loads(Path("scores.json").read_text()):
        assert scores["val/wiki/bytes"] == 540
        assert scores["val/wiki/bpb"] == pytest.approx(plain_bpb(model, wiki), rel=1e-5)
        assert scores["val/code/bpb"] == pytest.approx(plain_bpb(model, code), rel=1e-5)

    with pytest.raises(UserError, match="100% of the validation set seen is also training text"):
        run("validate", "--ckpt_path", "plain", "--data.validation_sets.seen", write("seen.txt", prose(0)[:3000]))
    with pytest.raises(UserError, match="would overwrite"):
        run("validate", "--ckpt_path", "run", "--output", "wiki.txt")
    assert Path("wiki.txt").read_text() == wiki


def test_a_set_inside_the_training_folder_and_copies_of_its_documents_are_not_trained_on():
    book, documents = prose(1), [prose(seed, 3) for seed in range(10, 50)]
    write("notes/book.txt", book)
    write_records(Path("notes/rows.jsonl"), documents)
    sets = {"book": "notes/book.txt", "rows": write_records(Path("some.jsonl"), documents[:10])}
    corpus = LocalText("notes", validation_sets=sets, **SETTINGS)
    trained, scored = one_pass(corpus), "".join(corpus.held_out_text())
    assert not any(line in trained for text in [book, *documents[:10]] for line in text.splitlines())
    assert all(text in trained + scored for text in documents[10:]) and book[-100:] not in scored
    assert check_held_out(corpus, "validation", corpus.bookmark.trained_text) == 0


def test_a_set_that_is_a_part_of_a_training_text_is_refused_or_marked(caplog):
    write("text.txt", prose(0))
    corpus = LocalText("text.txt", validation_sets={"part": write("part.txt", prose(0)[500:2500])}, **SETTINGS)
    with pytest.raises(UserError, match="of the validation set part is also training text"):
        check_held_out(corpus, "validation", corpus.bookmark.trained_text)
    check_held_out(corpus, "validation", corpus.bookmark.trained_text, allow=True)
    assert "val/part/bpb is not a held-out score" in caplog.text


def test_a_set_is_known_by_its_text_alone():
    for name, seed in {"a": 0, "b": 1, "wiki": 2, "copy": 2, "other": 3}.items():
        write(f"{name}.txt", prose(seed))
    corpus = LocalText("a.txt", validation_sets={"wiki": "wiki.txt"}, **SETTINGS)
    mixed = MixedStream([{"path": "b.txt"}], validation_sets={"wiki": {"path": "copy.txt"}}, val_bytes=99, **SETTINGS)
    assert corpus.identity()["validation_sets"] == mixed.identity()["validation_sets"]

    state = corpus.state_dict()
    LocalText("a.txt", validation_sets={"wiki": "copy.txt"}, **SETTINGS).load_state_dict(state)
    without = LocalText("a.txt", **SETTINGS)
    other = LocalText("a.txt", validation_sets={"wiki": "other.txt"}, **SETTINGS)
    for resumed, start in (other, state), (without, state), (corpus, without.state_dict()):
        with pytest.raises(UserError, match=r"validation_sets is not what the run was started with.* branch"):
            resumed.load_state_dict(start)


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({"a/b": "c.txt"}, "cannot name a set"),
        ({"position": "c.txt"}, "cannot name a set"),
        ({"c": None}, "has no path"),
        ({"c": {"file": "c.txt"}}, "is not a source"),
        ({"c": "missing.txt"}, "missing.txt"),
        ({"c": "empty.txt"}, "empty.txt"),
        ({"a": "c.txt"}, "both a source and a validation set"),
        ({"c": "a.txt"}, "All of a.txt is in the validation set c"),
    ],
)
def test_a_bad_set_is_refused(sets, message):
    for name, text in {"a": prose(0), "b": prose(1), "c": prose(2), "empty": ""}.items():
        write(f"{name}.txt", text)
    with pytest.raises(UserError, match=message):
        MixedStream([{"path": "a.txt"}, {"path": "b.txt"}], validation_sets=sets, **SETTINGS).check("fit")


def test_sets_are_scored_as_running_text_before_and_after_tuning_on_preference_pairs():
    wiki = prose(1, 9)
    pairs = [{"prompt": f"Is {n} odd?", "chosen": str(n % 2 == 1), "rejected": "Maybe"} for n in range(40)]
    write("pairs.jsonl", "\n".join(map(json.dumps, pairs)))
    flags = ["--model", "GPT", "--model.width", 16, "--model.layers", 1, "--trainer.max_steps", 2, *FLOAT32]
    flags += ["--sample_tokens", 0]
    data = ["--data.seq_len", 160, "--data.validation_sets.wiki", write("wiki.txt", wiki)]
    text = ["--data", "LocalText", "--data.path", write("text.txt", prose(0)), "--data.tokenizer", "bytes"]
    run("fit", *flags, *text, *data, "--run_dir", "base")
    tuning = ["--model.init_from", "base", "--objective", "DPO", "--data", "Pairs", "--data.path", "pairs.jsonl"]
    run("fit", *flags, *tuning, *data, "--run_dir", "tuned")
    scores = result("tuned")
    assert scores["before/val/wiki/bpb"] == pytest.approx(result("base")["val/wiki/bpb"]) != scores["val/wiki/bpb"]
    assert scores["val/wiki/bytes"] == len(wiki) and "val/dpo_loss" in scores
