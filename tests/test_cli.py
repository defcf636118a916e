import json
import math
import subprocess
import sys

import pytest
import torch

from lm_lightning import UserError, load
from lm_lightning.cli import building, options
from lm_lightning.training.hardware import peak_flops
from tests.runs import FLOAT32, ROOT, Job, column, result, rows, run, saved, tiny

RUN_CONFIGS = sorted(path for path in (ROOT / "configs").glob("*.yaml") if "\nmodel:" in "\n" + path.read_text())
KEYS = "train/loss train/ppl train/bpb train/tokens val/loss val/ppl val/bpb val/tokens val/bytes lr grad_norm"
KEYS += " perf/tokens_per_s perf/train_seconds perf/data_wait"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, story):
    run_dir = tmp_path_factory.mktemp("trained")
    run(*tiny(run_dir, story, *FLOAT32))
    return run_dir / "checkpoints/last.ckpt"


def scores(tmp_path, *argv):
    run(*argv, "--output", tmp_path / "scores.json")
    return json.loads((tmp_path / "scores.json").read_text())


def test_help_does_not_import_torch():
    output = subprocess.run([sys.executable, "-X", "importtime", "-m", "lm_lightning", "--help"], capture_output=True)
    assert b"generate" in output.stdout and b"lm_lightning" in output.stderr and b"torch" not in output.stderr


def test_the_built_in_corpus_trains_in_an_empty_folder_with_no_network(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was used"))
    arguments = tiny("unused", None, "--data.val_bytes", 2000)
    run(*arguments[:3], *arguments[5:])
    run_dir, output = tmp_path / "runs/gclm-pydoc", capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert all(math.isfinite(result(run_dir)[key]) for key in KEYS.split()) and "perf/mfu" not in result(run_dir)
    assert [row["step"] for row in rows(run_dir) if "val/bpb" in row] == ["6", "12"]
    for part in (
        "GCLM",
        "pydoc",
        "CPU",
        "fresh",
        "Sample",
        "generate --ckpt_path runs/gclm-pydoc/checkpoints/last.ckpt",
    ):
        assert part in output


@pytest.mark.parametrize(
    ("budget", "steps"),
    [
        (["--max_tokens", "1e3"], 8),
        (["--max_tokens", 1000, "--trainer.max_steps", 3], 3),
        (["--trainer.max_epochs", 2, "--trainer.limit_train_batches", 2], 4),
        (["--max_tokens", 1000, "--global_batch_size", 12], 3),
        (["--trainer.max_time", "00:00:00:00", "--trainer.accumulate_grad_batches", 3], 1),
    ],
)
def test_a_budget_on_the_command_line_replaces_the_configs(tmp_path, story, budget, steps):
    run(*tiny(tmp_path, story, *budget, steps=None))
    assert result(tmp_path)["step"] == saved(tmp_path)["global_step"] == steps
    assert "val/bpb" in rows(tmp_path)[-1]


def test_the_last_place_that_gives_a_budget_replaces_the_others(tmp_path):
    (tmp_path / "tokens.yaml").write_text("max_tokens: 5")

    def budget(*words):
        config = options.parse(options.run_parser("fit"), ["-c", "configs/finetune.yaml", *map(str, words)])
        return config.trainer.max_epochs, config.least_steps, config.max_tokens, config.trainer.max_steps

    assert budget("--max_tokens", "null") == (2, 20, None, -1)
    assert budget(f"--config={tmp_path / 'tokens.yaml'}") == (None, None, 5, -1)
    assert budget("-c", tmp_path / "tokens.yaml", "--trainer", "{max_steps: 3}") == (None, None, None, 3)


def test_an_epoch_is_one_pass_over_the_text(tmp_path, story):
    run(*tiny(tmp_path, story, "--trainer.max_epochs", 2, "--data.batch_size", 32, steps=None))
    assert result(tmp_path)["train/tokens"] == pytest.approx(2 * 0.9 * story.stat().st_size, abs=32 * 32 + 64)


def test_under_a_budget_of_seconds_the_rate_decays_with_the_clock(tmp_path, story, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(
        "lm_lightning.training.callbacks.speed.time", type("Clock", (), {"perf_counter": lambda: next(ticks)})
    )
    run(*tiny(tmp_path, story, "--max_seconds", 60, "--val_every", 1000, steps=None))
    rates = column(tmp_path, "lr")
    assert result(tmp_path)["perf/train_seconds"] == pytest.approx(60, abs=3) and rates[-1] < 0.2 * max(rates)


def test_the_debug_overlay_keeps_nothing(tmp_path, story, capsys):
    run(*tiny(tmp_path / "run", story, "--config", "configs/trainer/debug.yaml"))
    assert "5 steps" in capsys.readouterr().out and not (tmp_path / "run").exists()


def test_validate_gives_the_runs_own_score_at_any_batch_size_and_writes_nothing_else(tmp_path, trained, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for batch_size in (1, 7):
        found = scores(tmp_path, "validate", "--ckpt_path", trained, "--data.batch_size", batch_size)
        assert found["val/bpb"] == pytest.approx(result(trained.parents[1])["val/bpb"], rel=1e-6)
    assert [path.name for path in tmp_path.iterdir()] == ["scores.json"]


@pytest.mark.parametrize(("command", "prefix", "name"), [("validate", "val", "valid"), ("test", "test", "test")])
def test_a_reduced_vocabulary_scores_every_byte_of_foreign_text(tmp_path, trained, capsys, command, prefix, name):
    text = f" У лукоморья дуб зелёный, the {name} cat\n"
    (tmp_path / f"wiki.{name}.raw").write_text(text, encoding="utf-8")
    wikitext = ["--config", "configs/data/wikitext.yaml", "--data.path", tmp_path]
    found = scores(tmp_path, command, "--ckpt_path", trained, *wikitext)
    model = load(trained)
    ids = torch.tensor([model.tokenizer.eos_id, *model.tokenizer.encode(text)])
    windows = zip(ids[:-1].split(32), ids[1:].split(32), strict=True)
    nats = sum(torch.nn.functional.cross_entropy(model(x[None])[0], y, reduction="sum").item() for x, y in windows)
    assert found[f"{prefix}/bytes"] == len(text.encode())
    assert found[f"{prefix}/bpb"] == pytest.approx(nats / math.log(2) / len(text.encode()))
    assert "protocol full, window 32, stride 32" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "model", "protocol", "nats"),
    [
        ("validate", "distilbert/distilgpt2", "full", 3529.276 + 3969.103),
        ("test", "openai-community/gpt2", "huggingface", 2883.570 + 3663.772),
    ],
)
def test_pretrained_models_score_the_reference_on_wikitexts_first_windows(
    tmp_path, shared, command, model, protocol, nats
):
    prefix = "val" if command == "validate" else "test"
    arguments = ["--config", "configs/pretrained.yaml", "--config", "configs/data/wikitext.yaml", "--model.name", model]
    arguments += ["--data.path", shared / "data/wikitext-2-raw", "--data.protocol", protocol]
    found = scores(tmp_path, command, *arguments, "--data.batch_size", 2, f"--trainer.limit_{prefix}_batches", 1)
    assert found[f"{prefix}/loss"] * found[f"{prefix}/tokens"] == pytest.approx(nats, abs=0.05)


def test_init_from_takes_the_weights_sizes_and_tokenizer_and_resumes_without_the_file(tmp_path, story, trained):
    source = tmp_path / "source.ckpt"
    source.write_bytes(trained.read_bytes())
    arguments = ["fit", "--config", "configs/gclm.yaml", "--model.init_from", source, "--run_dir", tmp_path / "run"]
    arguments += ["--data.path", story, "--data.seq_len", 32, "--model.optim.name", "adamw", "--model.optim.lr", 1e-9]
    arguments += FLOAT32
    run(*arguments, "--trainer.max_steps", 1)
    source.unlink()
    run(*arguments, "--trainer.max_steps", 2)
    assert result(tmp_path / "run")["val/bpb"] == pytest.approx(result(trained.parents[1])["val/bpb"], abs=1e-4)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--data.path", "missing.txt"], "missing.txt"),
        (["--data.path", "empty.txt"], "empty"),
        (["--data.path", "short.txt"], "window"),
        (["--model.widht", 8], "widht is not an option.*did you mean.*width"),
        (["--model.optim.lrr", 8], "lrr is not an option"),
        (["--data.seqlen", 8], "seqlen is not an option.*did you mean.*seq_len"),
        (["--trainer.max_step", 8], "max_step"),
        (["--val_evry", 8], "did you mean --val_every"),
        (["--model.width", "wide"], "^--model.width takes int, not 'wide'$"),
        (["--model.optim.name", "sgd"], "^--model.optim.name takes .'adamw', .*, not 'sgd'$"),
        (["--model.optim.clip", "no way"], "^--model.optim.clip takes float, not 'no way'$"),
        (["--model.fft_size", 6], "fft_size"),
        (["--model.optim.lr", -1], "lr must be above 0"),
        (["--model.optim.lr_multipliers", '{"nose": 2}'], "no parameter group 'nose'"),
        (["--model.positions", 8], "longer than this model's 8 positions"),
        (["--model", "no.such.Net"], "no.such"),
        (["--data.batch_size", 0], "batch_size"),
        (["--trainer.max_steps", 0], "max_steps"),
        (["--trainer.accelerator", "tpu"], "trainer's options"),
        (["--trainer.val_check_interval", 3, "--trainer.accumulate_grad_batches", 2], "micro-batches"),
        (["--config", "configs/nothing.yaml"], "no config file"),
        (["--config", "broken.yaml"], "broken.yaml"),
        (["--ckpt_path", "missing.ckpt"], "no checkpoint file"),
        (["--trainer.max_time", "5m"], "DD:HH:MM:SS"),
        (["--trainer.gradient_clip_val", -1], "cannot be negative"),
        (["--trainer.precision", "16-true"], "16-mixed"),
        (["--model.width", 10**6], "does not fit in this machine's memory"),
        (["--seed_everything", 10**30], "from 0 to 4294967295"),
        (["--config", "latin.yaml"], "latin.yaml is not UTF-8"),
    ],
)
def test_a_mistake_in_fit_gets_a_short_error_and_leaves_nothing(tmp_path, story, monkeypatch, extra, message):
    monkeypatch.chdir(tmp_path)
    for name, text in {"empty.txt": "", "short.txt": "Twenty bytes, about.", "broken.yaml": "model: [\n"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "latin.yaml").write_text("sample_prompt: über", encoding="cp1252")
    with pytest.raises(UserError, match=message) as caught:
        run(*tiny("run", story, *extra))
    assert len(str(caught.value).splitlines()) <= 2 and len(str(caught.value)) < 320
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_in_any_unicode_encoding_and_may_name_a_file_beside_it(tmp_path, encoding):
    (tmp_path / "data.yaml").write_text("class_path: FineWeb")
    (tmp_path / "mine.yaml").write_text("sample_prompt: 世界\r\ndata: data.yaml\r\n", encoding=encoding)
    config = options.parse(options.run_parser("fit", ""), ["-c", str(tmp_path / "mine.yaml")])
    assert config.sample_prompt == "世界" and config.data.class_path.endswith("FineWeb")


def test_output_survives_a_narrow_encoding_and_never_holds_an_escape_code(tmp_path, story):
    job = Job(tiny(tmp_path / "run", story, "--sample_prompt", "世界\x1b[2J", steps=1), encoding="cp1252")
    job.finish()
    assert "Prompt    \\u4e16\\u754c" in job.output and "\x1b" not in job.output
    job = Job(tiny(tmp_path / "other", "\x1b[2J.txt"))
    assert job.wait() == [1] and "[2J.txt" in job.output and "\x1b" not in job.output


def test_a_partial_score_is_marked_everywhere(tmp_path, story, trained, capsys):
    run(*tiny(tmp_path, story, "--trainer.limit_val_batches", 1, steps=1))
    assert result(tmp_path)["val/partial"] is True and column(tmp_path, "val/partial") == [1]
    assert capsys.readouterr().out.count("(partial") == 2
    for extra, partial in ([], False), (["--trainer.limit_val_batches", 1], True):
        found = scores(tmp_path, "validate", "--ckpt_path", trained, *extra)
        assert found["val/partial"] is partial and ("(partial" in capsys.readouterr().out) is partial
        assert (found["val/xz_bpb"] == result(tmp_path)["val/xz_bpb"]) is partial  # of the text that was scored


def test_a_model_that_cannot_generate_still_trains(tmp_path, story, monkeypatch, caplog):
    monkeypatch.setattr("lm_lightning.training.callbacks.samples.generate", lambda *_, **__: 1 / 0)
    run(*tiny(tmp_path, story, steps=1))
    assert result(tmp_path)["step"] == 1 and "No sample was generated: ZeroDivisionError" in caplog.text


def test_validate_refuses_to_score_without_weights_or_with_other_ones(tmp_path, trained):
    (tmp_path / "cut.ckpt").write_bytes(trained.read_bytes()[:3000])
    for extra, message in [
        ([], "no weights"),
        (["--config", "configs/gclm.yaml"], "no weights"),
        (["--ckpt_path", tmp_path / "cut.ckpt"], "cut.ckpt is truncated"),
        (
            ["--ckpt_path", trained, "--config", "configs/gclm.yaml", "--model.width", 8],
            "cannot change a checkpoint's model",
        ),
        (["--ckpt_path", trained, "--data.seq_len", 64], "--data.seq_len 32 or less"),
        (["--ckpt_path", trained, "--output", trained], "is a checkpoint"),
        (["--ckpt_path", trained, "--trainer.limit_val_batches", 0.01], "limit_val_batches"),
    ]:
        with pytest.raises(UserError, match=message):
            run("validate", *extra)


@pytest.mark.parametrize("command", ["inspect", "validate", "generate"])
def test_an_output_replaces_only_an_earlier_output_of_its_kind(tmp_path, trained, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = json.dumps([{"text": f"Row {number}"} for number in range(40)])
    files = {"data.json": rows, "notes.txt": "My notes", "result.json": json.dumps(result(trained.parents[1]))}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "link.json").symlink_to("data.json")
    arguments = {
        "inspect": [*tiny("unused", "data.json")[1:]],
        "validate": ["--ckpt_path", trained, "--data.validation_path", "data.json"],
        "generate": [
            "--ckpt_path",
            trained,
            "--prompts",
            "data.json",
            "--prompt_column",
            "text",
            "--max_new_tokens",
            1,
        ],
    }[command]
    for name in (*files, "link.json"):
        with pytest.raises(UserError, match="would overwrite" if name in ("data.json", "link.json") else "exists"):
            run(command, *arguments, "--output", name)
    assert all((tmp_path / name).read_text() == text for name, text in files.items())
    for _ in range(2):
        run(command, *arguments, "--output", "out.json")


@pytest.mark.parametrize("config", RUN_CONFIGS, ids=lambda path: path.stem)
def test_every_run_config_takes_every_data_overlay(config):
    parser = options.run_parser("fit", "")
    kinds = {"fineweb": "FineWeb", "local": "LocalText", "mixed": "MixedStream", "wikitext": "WikiText"}
    kinds |= {"chat": "Chat", "recall": "Recall", "copy": "SelectiveCopy", "state": "StateTracking"}
    for overlay in sorted((ROOT / "configs/data").glob("*.yaml")):
        words = ["--config", str(config), "--data.path", "mine.txt", "--config", str(overlay)]
        parsed = options.parse_unsized(parser, words)
        if overlay.stem == "chat":
            assert parsed.data.init_args.path is None
            parsed.data.init_args.path = "chats.jsonl"
        corpus = building.build_corpus(parsed)
        assert type(corpus).__name__ == kinds[overlay.stem]
        assert overlay.stem == "local" or "mine.txt" not in [source.path for source in corpus.sources()]


@pytest.mark.parametrize("config", [p for p in RUN_CONFIGS if "Pretrained" not in p.read_text()], ids=lambda p: p.stem)
def test_every_run_config_trains(config, tmp_path, story):
    small = ["--data.path", story, "--data.tokenizer", "bytes", "--data.seq_len", 32, "--global_batch_size", 2]
    if config.stem == "gpt_124m":
        small = ["--config", "configs/data/local.yaml", *small, "--model.width", 48]
    run("fit", "--config", config, *small, "--trainer.max_steps", 2, "--sample_tokens", 2, "--run_dir", tmp_path)
    assert result(tmp_path)["step"] == 2 and math.isfinite(result(tmp_path)["val/bpb"])


@pytest.mark.parametrize("flag", [["--model.optim.clip", "null"], ["--model.optim.clip=null"]])
def test_null_switches_clipping_off_and_keeps_the_other_settings(flag):
    config = options.parse(options.run_parser("fit", ""), ["-c", "configs/gclm.yaml", "--model.optim.lr", "7", *flag])
    assert (config.model.init_args.optim.clip, config.model.init_args.optim.lr) == (None, 7)


def test_a_long_scoring_shows_its_progress_in_a_log(trained, monkeypatch, capsys):
    monkeypatch.setattr("lm_lightning.training.callbacks.progress.LINE_SECONDS", -1)
    run("validate", "--ckpt_path", trained, "--trainer.limit_val_batches", 2)
    assert "scoring, batch 1/2\nscoring, batch 2/2\n" in capsys.readouterr().out


def test_the_peak_is_known_only_for_listed_cards_in_16_bits():
    assert peak_flops("NVIDIA A100-SXM4-80GB", "bf16-mixed") == 312e12
    assert peak_flops("NVIDIA H100 PCIe", "bf16-mixed") < peak_flops("NVIDIA H100 80GB HBM3", "bf16-mixed")
    for name, precision in [("NVIDIA A10G", "16-mixed"), ("NVIDIA A100", "32-true"), ("CPU (2 threads)", "bf16-mixed")]:
        assert peak_flops(name, precision) is None
