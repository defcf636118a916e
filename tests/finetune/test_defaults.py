"""configs/finetune.yaml reads a whole file of any size, and its checkpoints stay small."""

import json
import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from lm_lightning import UserError, storage
from lm_lightning.cli import building, options
from lm_lightning.cli.building import training_corpus
from tests.finetune.chats import exchange, tune, write_colours, write_rows
from tests.runs import FLOAT32, assert_same_run, column, result, run, saved
from tests.training.faults import plant

STEADY = ["--model.optim.schedule=constant", "--model.optim.warmup=0"]


def defaults(base, path):
    return ["--config", "configs/finetune.yaml", "--model.name", str(base), "--data.path", path, "--data.seq_len=128"]


def plan(base, path, *flags):
    """The plan, and the windows in one pass."""
    config = options.parse(options.run_parser("fit", ""), [*defaults(base, path), *flags])
    corpus = training_corpus(config)
    return building.build_plan(config, corpus), corpus.train_windows


def test_a_large_file_gets_two_passes_and_four_validations(tmp_path, base):
    found, windows = plan(base, write_colours(tmp_path / "many.jsonl", 1000))
    assert found.steps == 2 * windows > 500 and math.ceil(found.steps / found.val_every) == 4


def test_a_small_file_gets_the_least_steps_and_the_run_says_what_it_does(tmp_path, base, capsys):
    path = write_colours(tmp_path / "few.jsonl", 9)
    run("fit", *defaults(base, path), "--run_dir", tmp_path / "run", "--sample_tokens", 0, "--trainer.devices", 1)
    found, shown = result(tmp_path / "run"), capsys.readouterr().out
    assert found["step"] == 20 and len(column(tmp_path / "run", "val/loss")) == 4
    assert f"20 steps of 1 x 128 tokens: 2.56k tokens, {20 / plan(base, path)[1]:.3g} passes" in shown
    assert found["val/loss"] < found["before/val/loss"] and "did not improve" not in shown


def test_a_later_budget_replaces_the_passes_and_the_least_steps(tmp_path, base):
    path = write_colours(tmp_path / "few.jsonl", 9)
    (tmp_path / "once.yaml").write_text("trainer: {max_epochs: 1}")
    windows = plan(base, path)[1]
    for flags, steps in {
        "--trainer.max_steps 2": 2,
        "--max_tokens 384": 3,
        "--trainer.max_epochs 1": windows,
        f"--config {tmp_path}/once.yaml": windows,
        "--least_steps 50": 50,
        "--least_steps null": 2 * windows,
        "--trainer.max_epochs 1 --least_steps 11": 11,
    }.items():
        assert plan(base, path, *flags.split())[0].steps == steps, flags
    with pytest.raises(UserError, match="whole number of steps, or a fraction"):
        plan(base, path, "--val_every", "2.5")


def test_the_window_shrinks_to_the_longest_conversation_and_the_run_resumes(tmp_path, base):
    path = write_rows(tmp_path / "rows.jsonl", [{"messages": exchange("?" * n, "yes")} for n in range(1, 21)])
    flags = [*defaults(base, path), "--data.min_seq_len", "16"]
    corpus = training_corpus(options.parse(options.run_parser("fit", ""), flags))
    lengths = [length for split in ("train", "validation") for length in corpus.conversations(split).lengths]
    assert len(lengths) == 20 and corpus.seq_len == max(lengths) < 100
    assert [plan(base, path, "--data.min_seq_len", least)[0].seq_len for least in ("100", "512")] == [100, 128]

    extra = ["--data.min_seq_len", 16, "--sample_tokens", 0]
    run(*tune(tmp_path / "whole", base, path, *extra, steps=3))
    with pytest.raises(SystemExit):
        run(*tune(tmp_path / "run", base, path, *extra, *plant("Signal", step=1), steps=3))
    run("fit", "--config", tmp_path / "run/config.yaml", "--trainer.callbacks", "null")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_run_whose_window_shrank_to_fit_the_model_is_validated_in_that_window(tmp_path, base, colours, capsys):
    run(*tune(tmp_path / "run", base, colours, "--data.seq_len", 2048, "--data.min_seq_len", 100, steps=1))
    run("validate", "--ckpt_path", tmp_path / "run")
    assert "window 100" in capsys.readouterr().out


def test_a_timed_run_validates_on_the_way(base, colours):
    assert plan(base, colours, "--max_seconds", "60")[0].val_every == 25


def test_with_weight_averaging_the_frozen_weights_are_stored_once_and_unchanged(tmp_path, base, colours):
    averaging = json.dumps({"class_path": "EMAWeightAveraging", "init_args": {"decay": 0.7}})
    extra = ["--model.lora.base", "bfloat16", "--sample_tokens", 0, "--trainer.callbacks+", averaging]
    run(*tune(tmp_path / "whole", base, colours, *extra))
    with pytest.raises(SystemExit):
        run(*tune(tmp_path / "run", base, colours, *extra, *plant("Signal", step=3)))
    run(*tune(tmp_path / "run", base, colours, *extra))
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    (base_file,) = tmp_path.glob("run/checkpoints/base-*")
    frozen, checkpoint = torch.load(base_file)["weights"], saved(tmp_path / "run")
    assert frozen.keys().isdisjoint([*checkpoint["state_dict"], *checkpoint["current_model_state"]])


@pytest.mark.parametrize("published_in", [torch.float32, torch.bfloat16])
def test_the_config_never_rounds_a_base_and_halves_one_that_it_can(tmp_path, base, published_in):
    source = shutil.copytree(base, tmp_path / "base")
    network = AutoModelForCausalLM.from_pretrained(base).to(published_in)
    network.save_pretrained(source)
    flags = [*defaults(source, write_colours(tmp_path / "a.jsonl")), "--sample_tokens=0", "--val_every=1", *STEADY]
    for name, steps in ("whole", 2), ("broken", 1), ("broken", 2):
        run("fit", *flags, "--trainer.devices=1", "--trainer.max_steps", steps, "--run_dir", tmp_path / name)
    whole, broken = (storage.read_checkpoint(tmp_path / name)["state_dict"] for name in ("whole", "broken"))
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)
    stored = whole["network.model.layers.0.mlp.up_proj.base_layer.weight"]
    torch.testing.assert_close(stored, network.model.layers[0].mlp.up_proj.weight, rtol=0, atol=0)


def test_training_all_the_weights_of_a_lora_run_starts_from_its_merged_model(tmp_path, base):
    path = write_colours(tmp_path / "a.jsonl")
    run(*tune(tmp_path / "lora", base, path, *FLOAT32, steps=3))
    flags = ["--config=configs/finetune.yaml", "--model.init_from", tmp_path / "lora", "--model.lora=null", *FLOAT32]
    flags += ["--data.path", path, "--data.seq_len=128", "--sample_tokens=0", "--trainer.devices=1"]
    for steps in 1, 2:
        run("fit", *flags, "--trainer.max_steps", steps, "--run_dir", tmp_path / "full")
    before = result(tmp_path / "full")["before/val/loss"]
    assert before == pytest.approx(result(tmp_path / "lora")["val/loss"], rel=1e-4)
    run("fit", "--config", tmp_path / "full/config.yaml", "--run_dir", tmp_path / "again")  # it says `lora: null`
    for name in "full", "again":
        assert not any("lora" in key for key in saved(tmp_path / name)["state_dict"])


def test_training_all_of_a_16_bit_models_weights_warns_of_the_rounding(tmp_path, base, colours, caplog):
    run(*tune(tmp_path / "run", base, colours, "--model.lora=null", "--model.dtype=bfloat16", steps=1))
    assert "rounded away in 16-bit weights" in caplog.text


def test_a_column_template_that_looks_like_yaml_or_a_path_stays_text(tmp_path, base):
    path = write_rows(tmp_path / "a.jsonl", [{"q": f"Is {n} even?", "a": str(n % 2)} for n in range(30)])
    columns = ["--data.prompt_column", "Yes/no: {q}", "--data.response_column", "a"]
    run(*tune(tmp_path / "run", base, path, *columns, steps=1))
    run("fit", "--config", tmp_path / "run/config.yaml", "--trainer.max_steps", 2)
    run("validate", "--ckpt_path", tmp_path / "run")
    run("export", "--ckpt_path", tmp_path / "run", "--output", tmp_path / "out")
    assert "Yes/no: {q}" in (tmp_path / "out/README.md").read_text("utf-8")
