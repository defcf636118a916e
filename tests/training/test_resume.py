import json
import math
import re
import shutil

import pytest
import torch

from lm_lightning import UserError
from tests.models.tiny import LLAMA
from tests.runs import FLOAT32, assert_same_run, column, result, rows, run, saved, tiny, write_corpus
from tests.training.faults import plant

STEADY = ["--model.optim.schedule", "constant", "--model.dropout", "0.1", "--save_every", "3"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory, story):
    run_dir = tmp_path_factory.mktemp("reference") / "run"
    run(*tiny(run_dir, story, *STEADY))
    return run_dir


@pytest.fixture
def finished(tmp_path, reference):
    return shutil.copytree(reference, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_longer_budget_resumes_from_the_end(tmp_path, story, reference):
    run(*tiny(tmp_path, story, *STEADY, steps=6))
    run(*tiny(tmp_path, story, *STEADY, "--max_tokens", 12 * 4 * 32, steps=None))
    assert_same_run(tmp_path, reference)


def test_a_finished_run_is_left_as_it_is(finished, story, reference, capsys):
    before = contents(finished / "checkpoints")
    run("fit", "--config", finished / "config.yaml", "--run_dir", finished)
    assert "the whole budget" in capsys.readouterr().out
    assert contents(finished / "checkpoints") == before
    assert_same_run(finished, reference)


def test_the_newest_numbered_checkpoints_are_kept(reference):
    names = sorted(path.stem for path in (reference / "checkpoints").iterdir())
    assert names == ["best", "last", "step-0000009", "step-0000012"]


def test_a_step_is_stored_once_under_all_its_names(reference):
    assert (
        len({(reference / f"checkpoints/{name}.ckpt").stat().st_ino for name in ("best", "last", "step-0000012")}) == 1
    )


def test_without_hard_links_the_other_names_are_copies(tmp_path, story, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr("os.link", refuse)
    run(*tiny(tmp_path, story, steps=1))
    assert len(set(contents(tmp_path / "checkpoints").values())) == 1 < len(contents(tmp_path / "checkpoints"))


def run_id(folder):
    return json.loads((folder / "run.json").read_text())["id"]


def test_a_renamed_run_keeps_its_id_and_a_copy_trains_apart_under_a_new_one(tmp_path, story, reference):
    run(*tiny(tmp_path / "run", story, *STEADY, steps=6))
    first_id, renamed = run_id(tmp_path / "run"), (tmp_path / "run").rename(tmp_path / "renamed")
    run("fit", "--config", renamed / "config.yaml", "--trainer.max_steps", 9)
    copy, before = shutil.copytree(renamed, tmp_path / "copy"), contents(renamed)
    run("fit", "--config", copy / "config.yaml", "--trainer.max_steps", 12)
    assert contents(renamed) == before and not (tmp_path / "run").exists()
    assert run_id(renamed) == first_id != run_id(copy)
    assert column(copy, "train/loss") == column(reference, "train/loss")


def test_a_moved_corpus_is_the_same_corpus(tmp_path, story, reference):
    run(*tiny(tmp_path / "run", story, *STEADY, steps=6))
    (tmp_path / "moved").mkdir()
    run(*tiny(tmp_path / "run", shutil.copy(story, tmp_path / "moved"), *STEADY))
    assert_same_run(tmp_path / "run", reference)


def test_a_branch_takes_another_rate_and_decay_and_resumes_with_them(tmp_path, story, reference):
    branch = [*STEADY, "--ckpt_path", reference, "--model.optim.lr", 0.001, "--model.optim.weight_decay", 0.5]
    for steps in (13, 14):
        run(*tiny(tmp_path, story, *branch, steps=steps))
    assert column(tmp_path, "lr") == [0.001, 0.001] and run_id(tmp_path) != run_id(reference)
    groups = {group["name"]: group for group in saved(tmp_path)["optimizer_states"][0]["param_groups"]}
    assert (groups["vector"]["lr"], groups["matrix"]["weight_decay"]) == (0.001, 0.5)
    with pytest.raises(UserError, match=r"model\.width"):
        run(*tiny(tmp_path / "other", story, *branch, "--model.width", 24))


def test_an_option_newer_than_the_run_must_keep_its_default(finished, story):
    checkpoint = saved(finished)
    del checkpoint["lm_lightning_run"]["config"]["model"]["init_args"]["activation_checkpointing"]
    del checkpoint["lm_lightning_run"]["config"]["data"]["init_args"]["stride"]
    torch.save(checkpoint, finished / "checkpoints/last.ckpt")
    with pytest.raises(UserError, match=r"data\.stride was None and is now 8"):
        run(*tiny(finished, story, *STEADY, "--data.stride", 8, steps=13))
    run(*tiny(finished, story, *STEADY, "--model.activation_checkpointing", "true", steps=13))


def test_best_stays_when_later_scores_are_worse(tmp_path, story):
    (tmp_path / "other.txt").write_text("QXZ#" * 50)  # training makes these bytes ever less likely
    extra = ["--data.validation_path", tmp_path / "other.txt", "--data.reduce_vocab", "false", *STEADY]
    for steps in (6, 12):
        run(*tiny(tmp_path / "run", story, *extra, steps=steps))
    first, second = column(tmp_path / "run", "val/bpb")
    assert first < second and result(tmp_path / "run")["best/val/bpb"] == first
    assert saved(tmp_path / "run", "best")["global_step"] == 6


def test_a_resume_that_scores_other_text_keeps_the_earlier_best_and_chooses_anew(tmp_path, story, caplog):
    (tmp_path / "other.txt").write_text("QXZ#" * 99)
    extra = ["--data.validation_path", tmp_path / "other.txt", "--data.reduce_vocab", "false", *STEADY]
    run(*tiny(tmp_path / "run", story, *extra, steps=6))
    run(*tiny(tmp_path / "run", story, *extra, "--trainer.limit_val_batches", 1, steps=18))
    first, second, third = column(tmp_path / "run", "val/bpb")
    assert first < second < third and result(tmp_path / "run")["best/val/bpb"] == second
    assert saved(tmp_path / "run", "best-at-step-6")["global_step"] == 6 and caplog.text.count("starts afresh") == 1


def test_a_named_checkpoint_branches_into_another_folder(tmp_path, story, reference):
    run(*tiny(tmp_path, story, *STEADY, "--ckpt_path", reference / "checkpoints/step-0000009.ckpt"))
    torch.testing.assert_close(saved(tmp_path)["state_dict"], saved(reference)["state_dict"], rtol=0, atol=0)
    assert rows(tmp_path) == rows(reference)[9:]


def test_a_damaged_last_checkpoint_is_named_with_the_way_back(finished, story, reference):
    for name in ("last", "best", "step-0000012"):
        path = finished / f"checkpoints/{name}.ckpt"
        path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"last.ckpt is truncated.*\n.*step 9: add --ckpt_path .*step-0000009.ckpt"):
        run(*tiny(finished, story, *STEADY))
    again = tiny(finished, story, *STEADY, "--ckpt_path", finished / "checkpoints/step-0000009.ckpt")
    run(*again)
    assert_same_run(finished, reference)
    assert (finished / "superseded-1/last.ckpt").stat().st_size == 5000
    run(*again)  # as a scheduler would, which must not go back a second time
    assert not (finished / "superseded-2").exists()


def test_another_runs_checkpoint_cannot_take_over_a_folder(tmp_path, finished, story):
    run(*tiny(tmp_path / "other", story, *STEADY, steps=1))
    with pytest.raises(UserError, match="holds another run"):
        run(*tiny(finished, story, *STEADY, "--ckpt_path", tmp_path / "other/checkpoints/last.ckpt"))


@pytest.mark.parametrize(
    ("flag", "value", "named"),
    [
        ("--model.width", 24, "model.width was 16 and is now 24"),
        ("--model.optim.lr", 0.5, "model.optim.lr"),
        ("--model.optim.lr_multipliers", '{"head": 2}', "model.optim.lr_multipliers"),
        ("--model", "GPT", "model.class_path"),
        ("--data.tokenizer", "gpt2", "data.tokenizer"),
        ("--data.seq_len", 16, "data.seq_len"),
        ("--seed_everything", 1, "seed_everything"),
    ],
)
def test_a_changed_setting_is_refused_by_name(finished, story, flag, value, named):
    before = contents(finished)
    with pytest.raises(UserError, match=f"{named}.*\n.*--run_dir"):
        run(*tiny(finished, story, *STEADY, flag, value))
    assert contents(finished) == before


def test_a_key_added_to_a_dict_option_is_refused(tmp_path, story):
    def fit(config):
        model = {"class_path": "Pretrained", "init_args": {"name": None, "config": config}}
        data = ["--data", "LocalText", "--data.path", story, "--data.tokenizer", "bytes", "--data.seq_len", 32]
        run("fit", "--model", json.dumps(model), *data, "--trainer.max_steps", 1, "--run_dir", tmp_path)

    fit(LLAMA)
    with pytest.raises(UserError, match=r"model\.config\.hidden_act was unset and is now relu"):
        fit(LLAMA | {"hidden_act": "relu"})


def test_an_edited_corpus_is_refused(tmp_path):
    run(*tiny(tmp_path / "run", write_corpus(tmp_path), steps=1))
    with pytest.raises(UserError, match=r"story\.txt is not what the run was started on"):
        run(*tiny(tmp_path / "run", write_corpus(tmp_path, seed=1)))


def test_another_global_batch_is_said(finished, story, caplog):
    run(*tiny(finished, story, *STEADY, "--data.batch_size", 2, steps=13))
    assert "The global batch was 4 windows and is now 2" in caplog.text
    assert result(finished)["train/tokens"] == (12 * 4 + 2) * 32


def test_a_strangers_files_are_not_overwritten(tmp_path, story):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"config\.yaml exists"):
        run(*tiny(tmp_path, story))
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_folder_that_cannot_be_written_is_named(story):
    with pytest.raises(UserError, match="cannot write in /proc/run"):  # the one place that root cannot write either
        run(*tiny("/proc/run", story))


def test_rows_between_logs_survive_a_stop(tmp_path, story):
    extra = ["--trainer.log_every_n_steps", 5]
    run(*tiny(tmp_path / "whole", story, *extra))
    with pytest.raises(SystemExit):
        run(*tiny(tmp_path / "run", story, *extra, *plant("Signal", step=2)))
    run(*tiny(tmp_path / "run", story, *extra))
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(
    "extra",
    [
        ["--trainer.precision", "bf16-mixed"],
        ["--trainer.plugins", "tests.training.faults.ScaledHalf"],
        ["--model.optim.name", "adamw8bit", "--model.width", "64"],
    ],
    ids=["bf16", "fp16 and its loss scale", "8-bit AdamW"],
)
def test_resuming_is_exact_in(tmp_path, story, extra):
    run(*tiny(tmp_path / "whole", story, *extra, steps=8))
    with pytest.raises(SystemExit):
        run(*tiny(tmp_path / "run", story, *extra, *plant("Signal", step=3), steps=8))
    run(*tiny(tmp_path / "run", story, *extra, steps=8))
    ours, theirs = saved(tmp_path / "run"), saved(tmp_path / "whole")
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    assert ours.get("ScaledHalf") == theirs.get("ScaledHalf") and rows(tmp_path / "run") == rows(tmp_path / "whole")
    assert column(tmp_path / "run", "train/loss")[-1] < column(tmp_path / "run", "train/loss")[0]


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "adamw8bit"])
def test_a_step_that_is_not_finite_is_skipped_and_counted(tmp_path, story, optimizer):
    run(*tiny(tmp_path, story, "--model.optim.name", optimizer, *plant("NotFinite", first=2, last=3), steps=5))
    assert column(tmp_path, "train/skipped_steps") == [0, 1, 2, 2, 2]
    assert math.isfinite(result(tmp_path)["val/bpb"])
    json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)


def test_a_long_series_of_them_stops_with_the_last_good_checkpoint(tmp_path, story):
    with pytest.raises(UserError, match=r"not finite for 5 steps in a row.*is from step 3"):
        run(*tiny(tmp_path, story, *STEADY, "--max_skipped_steps", 5, *plant("NotFinite", first=5, last=99)))
    assert saved(tmp_path)["global_step"] == 3


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (plant("NotFinite", first=2, last=12), "not finite in 11 of its 12 steps"),
        (["--model.optim.lr", 30, "--model.optim.schedule", "constant"], "its training loss is"),
    ],
)
def test_a_run_that_diverged_fails_also_when_it_is_run_again(tmp_path, story, extra, message):
    for _ in range(2):
        with pytest.raises(UserError, match=f"diverged.*{message}"):
            run(*tiny(tmp_path, story, *extra))
    assert not (tmp_path / "result.json").exists() and message in (tmp_path / "diverged.txt").read_text()


def test_a_loss_that_stays_blown_up_stops_the_run_soon_and_a_spike_does_not(tmp_path, story, capsys):
    patience = ["--max_diverged_steps", 4, "--val_every", 3]
    run(*tiny(tmp_path / "spike", story, *patience, *plant("HugeLoss", first=4, last=7), steps=9))
    assert max(column(tmp_path / "spike", "train/loss")) > 100 and result(tmp_path / "spike")["step"] == 9
    for _ in range(2):  # the second time from the checkpoint of step 6
        with pytest.raises(UserError, match=r"by step 4: at step 8, .*from step 6, and .*best.ckpt is from step 3"):
            run(*tiny(tmp_path / "run", story, *patience, *plant("HugeLoss", first=4, last=999), steps=999))
    assert re.search(r"PPL \d\.\d\de\+\d+", shown := capsys.readouterr().out) and not re.search(r"PPL \d{7}", shown)


def test_a_diverged_run_names_its_best_checkpoint_when_it_has_no_other(tmp_path, story):
    with pytest.raises(UserError, match=r"step 8\. \S*best.ckpt is from step 6"):
        run(*tiny(tmp_path, story, "--max_skipped_steps", 4, *plant("NotFinite", first=5, last=99)))


def test_an_extended_run_says_its_new_rate_and_has_no_result_until_it_ends(tmp_path, story, caplog):
    run(*tiny(tmp_path, story, steps=6))
    with pytest.raises(SystemExit):
        run(*tiny(tmp_path, story, *plant("Signal", step=6)))
    old, new = column(tmp_path, "lr")[-2:]
    assert new > 2 * old and f"goes from {old:.2e} to {new:.2e}" in caplog.text
    assert not (tmp_path / "result.json").exists()
    caplog.clear()
    run(*tiny(tmp_path, story))
    assert result(tmp_path)["step"] == 12 and "learning rate" not in caplog.text


def test_an_extended_run_whose_rate_stays_says_nothing_of_it(tmp_path, story, caplog):
    for steps in (2, 4):
        run(*tiny(tmp_path, story, steps=steps))
    assert column(tmp_path, "lr")[1] == column(tmp_path, "lr")[2] and "learning rate" not in caplog.text


def test_a_run_that_max_time_stopped_stays_stopped(tmp_path, story, capsys):
    for _ in range(2):
        run(*tiny(tmp_path, story, "--trainer.max_time", "00:00:00:00"))
        assert result(tmp_path)["step"] == 1 and "by --trainer.max_time" in capsys.readouterr().out


@pytest.mark.parametrize("step", [0, 4])
def test_out_of_memory_halves_the_micro_batch_and_keeps_the_run(tmp_path, story, caplog, step):
    counted = ["--trainer.limit_val_batches", 1, "--trainer.val_check_interval", 5, *FLOAT32]
    run(*tiny(tmp_path / "whole", story, *counted))
    run(*tiny(tmp_path / "run", story, *counted, *plant("SmallMemory", fits=1, step=step)))
    assert "micro-batches of 1, 4 to a step" in caplog.text
    for key in ("train/loss", "val/loss", "val/tokens"):
        assert column(tmp_path / "run", key) == pytest.approx(column(tmp_path / "whole", key), abs=1e-4)


def test_out_of_memory_with_one_window_says_what_else_to_try(tmp_path, story):
    with pytest.raises(UserError, match="activation_checkpointing"):
        run(*tiny(tmp_path, story, *plant("SmallMemory", fits=0)))
