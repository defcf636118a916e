import json
import math
from pathlib import Path

import pytest

from lm_lightning.__main__ import run
from lm_lightning.data.text.shards import ShardStore
from lm_lightning.errors import UserError
from tests.data.corpora import write_records
from tests.data.hub import document, wikitext_rows

TINY = "--model.width 16 --model.layers 1 --data.tokenizer bytes --data.seq_len 64 --data.batch_size 4"


@pytest.fixture(autouse=True)
def scratch(small_parts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(name, overlay, more=""):
    configs = ["--config", "configs/gclm.yaml", "--config", f"configs/data/{overlay}.yaml"]
    run([name, *configs, *TINY.split(), "--trainer.accelerator", "cpu", *more.split()])


def read(path):
    return json.loads(Path(path).read_text())


def test_inspect_counts_all_of_local_text_and_names_what_is_left_out(capsys):
    texts = [document("doc", number) for number in range(50)]
    write_records(Path("notes/a.jsonl"), [*texts, " ", "short", "\x1b[2J" * 3])
    Path("notes/photo.png").write_bytes(b"\x89PNG")
    command("inspect", "local", "--data.path notes --data.min_chars 20 --trainer.max_steps 100 --output out.json")
    (source,) = read("out.json")["sources"]
    size = len("".join(texts).encode())
    assert (source["name"], source["share"], source["column"]) == ("notes", 1.0, "text")
    assert (source["documents"], source["bytes"]) == (50, size)
    assert source["dropped"] == {"no text": 1, "shorter than 20 characters": 2}
    trained = source["tokens"] - source["validation"]["tokens"] + 50 - source["validation"]["documents"]
    assert source["passes"] == pytest.approx(100 * 4 * 64 / trained)
    assert len(source["samples"]) == 3 and all(any(t[:50] == s[:50] for t in texts) for s in source["samples"])
    assert "photo.png" in capsys.readouterr().out


def test_inspect_counts_a_text_once_though_its_end_is_held_out():
    Path("book.txt").write_text("word " * 1000)
    command("inspect", "local", "--data.path book.txt --output out.json")
    (source,) = read("out.json")["sources"]
    assert [source[key] for key in ("documents", "bytes", "tokens")] == [1, 5000, 5000]


def test_inspect_names_the_rows_and_columns_of_a_chat_that_go_unused_and_gives_the_budget_of_fit(capsys):
    rows = [{"id": n, "prompt": f"Gate {n}?", "completion": "open" * (99 if n == 4 else 1)} for n in range(30)]
    Path("gates.json").write_text(json.dumps(rows))
    flags = "--data.path gates.json --data.validation_path held.json --trainer.max_epochs 2"
    Path("held.json").write_text(json.dumps([{"prompt": "Door?", "completion": "shut"}]))
    command("inspect", "chat", f"{flags} --output out.json")
    shown, report = capsys.readouterr().out, read("out.json")
    assert report["conversations"]["columns"] == {"read": ["completion", "prompt"], "not_read": ["id"]}
    assert list(report["conversations"]["train"]["left_out_records"].values()) == [{"gates.json": [5]}]
    assert "record 5" in shown and "not read: id" in shown
    command("fit", "chat", f"{flags} --run_dir run --sample_tokens 0")
    assert report["budget_tokens"] == read("run/result.json")["step"] * 4 * 64


def test_inspect_samples_each_stream_of_a_mixture(hub, monkeypatch):
    monkeypatch.setattr("lm_lightning.data.sources.hub.LARGE_PARTS", 10)  # a shard is then a row group of 20 rows
    command("inspect", "mixed", "--output out.json")
    dclm, phrases = read("out.json")["sources"]
    assert (dclm["share"], phrases["share"], phrases["column"]) == (0.75, 0.25, "rollout_results.0.text")
    assert 0 < phrases["documents"] <= 40 and phrases["dropped"]["no text"] == 4
    assert all(sample.startswith("<rewrite") for sample in phrases["samples"])


def test_prepare_refuses_more_of_a_stream_than_the_cache_keeps(hub):
    with pytest.raises(UserError, match=r"--data\.cache_gb"):
        command("prepare", "fineweb", "--tokens 1e11")


@pytest.mark.parametrize("overlay", ["fineweb", "mixed"])
def test_fit_streams_from_the_hub_and_its_checkpoint_scores_wikitext(hub, overlay):
    command("fit", overlay, "--trainer.max_steps 3 --run_dir run --data.val_bytes 2000 --sample_tokens 0")
    result = read("run/result.json")
    assert result["train/tokens"] == 3 * 4 * 64 and math.isfinite(result["val/bpb"])
    assert 1500 < result["val/bytes"] / (1 + (overlay == "mixed")) <= 2000
    assert overlay == "fineweb" or all(any(name in key for key in result) for name in ("dclm-edu", "finephrase"))

    scoring = "--config configs/data/wikitext.yaml --ckpt_path run/checkpoints/last.ckpt --trainer.accelerator cpu"
    run(["validate", *scoring.split(), "--output", "wikitext.json"])
    size = len("".join(wikitext_rows("validation")).encode())
    assert (read("wikitext.json")["val/bytes"], read("wikitext.json")["val/tokens"]) == (size, size)


def test_fit_builds_no_shard_after_prepare_on_sources_from_the_command_line(monkeypatch):
    for name in "ab":
        write_records(Path(f"{name}.jsonl"), [document(name, number) for number in range(40)])
    sources = '--data.sources [{"path":"a.jsonl","weight":3},{"path":"b.jsonl","weight":1}]'
    command("prepare", "mixed", sources)
    monkeypatch.delattr(ShardStore, "_build")
    command("fit", "mixed", f"{sources} --trainer.max_steps 2 --run_dir run --sample_tokens 0")
    assert read("run/result.json")["train/tokens"] == 2 * 4 * 64
