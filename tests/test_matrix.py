"""Every kind of corpus through every command that takes one, since faults hide where two features meet."""

import json
import random
import shutil

import pytest
import yaml

from lm_lightning import load
from tests.runs import FLOAT32, WORDS, assert_same_run, result, run, write_corpus

MODEL = {"class_path": "GPT", "init_args": {"width": 16, "layers": 1, "heads": 2, "optim": {"schedule": "constant"}}}


def sentences(count, seed):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS[:12], k=6)) for _ in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def prose(folder):
    return "LocalText", {"path": str(write_corpus(folder)), "tokenizer": "bytes"}


def records(folder):
    rows = [{"text": text} for text in sentences(200, 1)]
    return "LocalText", {"path": write_rows(folder / "rows.jsonl", rows), "tokenizer": "bpe:270"}


def mixture(folder):
    sources = [{"path": source(folder)[1]["path"], "weight": weight} for source, weight in ((prose, 3), (records, 1))]
    return "MixedStream", {"sources": sources, "tokenizer": "bytes", "min_chars": 0}


def wikitext(folder):
    for seed, split in enumerate(("train", "valid", "test")):
        write_corpus(folder, words=400, seed=seed).rename(folder / f"wiki.{split}.raw")
    return "WikiText", {"path": str(folder), "tokenizer": "bytes"}


def chats(folder):
    rows = [{"prompt": asked, "response": said} for asked, said in zip(sentences(60, 2), sentences(60, 3), strict=True)]
    return "Chat", {"path": write_rows(folder / "chats.jsonl", rows), "tokenizer": "bytes", "seq_len": 192}


def probe(folder):
    return "Recall", {"pairs": 4}


@pytest.mark.parametrize("corpus", [prose, records, mixture, wikitext, chats, probe])
def test_a_corpus_goes_through_every_command(corpus, tmp_path, capsys):
    (tmp_path / "text").mkdir()
    name, arguments = corpus(tmp_path / "text")
    data = {"class_path": f"lm_lightning.data.{name}", "init_args": {"seq_len": 32, "batch_size": 2} | arguments}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"model": MODEL, "data": data}))
    config = ["--config", tmp_path / "run.yaml"]
    whole, parts, further = (tmp_path / name for name in ("whole", "parts", "further"))
    fit = ["fit", *config, *FLOAT32, "--model.optim.warmup", 0, "--val_every", 2, "--sample_tokens", 2]
    fit += ["--trainer.log_every_n_steps", 1, "--trainer.accelerator", "cpu"]

    for command in ("inspect", "prepare"):
        run(command, *config)
        assert capsys.readouterr().out.strip()

    run(*fit, "--run_dir", whole, "--trainer.max_steps", 4)
    run(*fit, "--run_dir", parts, "--trainer.max_steps", 2)
    run("fit", "--config", parts / "config.yaml", "--trainer.max_steps", 4)
    assert_same_run(parts, whole)
    score = result(whole)["val/loss"]

    shutil.rmtree(parts)
    run("validate", "--ckpt_path", whole, "--output", parts / "result.json")
    assert result(parts)["val/loss"] == pytest.approx(score, rel=1e-5)

    run(*fit, "--run_dir", further, "--trainer.max_steps", 2, "--model.init_from", whole)
    assert result(further)["before/val/loss"] == pytest.approx(score, rel=1e-5)

    capsys.readouterr()
    run("generate", "--ckpt_path", further, "--prompt", "", "--max_new_tokens", 3)
    assert capsys.readouterr().out

    run("export", "--ckpt_path", further, "--output", tmp_path / "exported")
    exported = json.loads((tmp_path / "exported/config.json").read_text())
    assert exported["vocab_size"] == load(further).vocab_size
