import os
import shutil
import signal
import time
from pathlib import Path

import lightning as L
import pytest
from filelock import FileLock

from lm_lightning.__main__ import run
from lm_lightning.errors import UserError
from tests.comparison.folders import FLAGS, result, table, write_config
from tests.runs import ROOT, saved

pytestmark = pytest.mark.usefixtures("configs")
BOTH = ["compare", "a.yaml", "b.yaml", "--max_tokens", "128", "--seeds", "1", *FLAGS]


class Watch(L.Callback):
    """Writes down each window. Once, if there is a file named stop, it has the comparison stopped after step 2."""

    def on_train_batch_start(self, trainer, model, batch, _):
        with Path(f"windows-{type(model).__name__}-{trainer.datamodule.seed}").open("a") as file:
            file.writelines(f"{window}\n" for window in batch["inputs"].tolist())
        if trainer.global_step == 1 and Path("stop").exists():
            stopped = int(Path("stop").read_text())
            Path("stop").unlink()
            os.kill(stopped, signal.SIGTERM)
            (request,) = (each for each in trainer.callbacks if hasattr(each, "signum"))
            deadline = time.monotonic() + 30
            while not request.signum and time.monotonic() < deadline:
                time.sleep(0.01)


def test_real_processes_see_the_same_windows_across_a_stop_and_report_their_own_memory(capsys):
    command = [*BOTH, "--with", "watch.yaml"]
    Path("stop").write_text(str(os.getpid()))
    with pytest.raises(SystemExit) as stop:
        run(command)
    assert stop.value.code == 128 + signal.SIGTERM
    assert [path.name for path in Path("out/runs").iterdir()] == ["a-seed0"]

    ballast = b"x" * 1_200_000_000
    del ballast  # it stays in this process's peak
    run(command)
    assert "resumed from last.ckpt at step 2" in Path("out/runs/a-seed0/log.txt").read_text()
    windows = Path("windows-GCLM-0").read_text()
    assert windows == Path("windows-GPT-0").read_text() and len(windows.splitlines()) == 8
    for name, row in table().items():
        assert float(row["val/bpb"]) == result(f"{name}-seed0")["val/bpb"]
        assert float(row["train/tokens"]) == 128
        assert 0 < float(row["perf/memory_gb"]) < 1.2
    shown = " ".join(capsys.readouterr().out.split())
    assert "Held equal: 128 tokens; the windows and their order" in shown and "One seed cannot tell" in shown
    assert Path("out/report.html").read_text("utf-8").count("<pre><b>The</b>") == 2

    assert "different hardware" not in shown
    stored = Path("out/runs/b-seed0/result.json")
    stored.write_text(stored.read_text("utf-8").replace("CPU (", "Another CPU ("), "utf-8")
    run(command)
    assert "different hardware (Another CPU (" in " ".join(capsys.readouterr().out.split())


def test_finished_runs_are_kept_when_seeds_are_added_and_other_settings_are_refused(started):
    run([*BOTH, "--with", "watch.yaml"])
    run([*BOTH, "--with", "watch.yaml", "--seeds", "2", "--data.num_workers", "0"])
    assert started == ["a-seed0", "b-seed0", "a-seed1", "b-seed1"]
    first, second = (Path(f"windows-GPT-{seed}").read_text() for seed in (0, 1))
    assert first != second == Path("windows-GCLM-1").read_text()
    assert float(table()["b"]["val/bpb"]) == pytest.approx(sum(result(f"b-seed{n}")["val/bpb"] for n in (0, 1)) / 2)

    for change, named in [
        (["--max_tokens", "256"], "max_tokens was 128"),
        (["--model.width", "32"], "in a, model.width was 16 and is now 32"),
        (["--data.batch_size", "4"], "the global batch was 2"),
        (["--optimizer", "SGD"], "optimizer was None and is now set"),
        (["--data.validation_sets", f"{{code: {shutil.__file__}}}"], "the validation sets was {} and"),
    ]:
        with pytest.raises(UserError, match=named):
            run([*BOTH, "--with", "watch.yaml", *change])
    Path("text.txt").write_text(Path("text.txt").read_text() + "More text.\n")
    with pytest.raises(UserError, match="the text's version was"):
        run([*BOTH, "--with", "watch.yaml"])
    assert len(started) == 4


def test_other_conversations_are_refused_too(started):
    def compare(answer):
        Path("chats.jsonl").write_text("".join(f'{{"prompt": "Q{n}", "completion": "{answer}"}}\n' for n in range(40)))
        chats = ["--with", "configs/data/chat.yaml", "--data.path", "chats.jsonl", "--data.seq_len", "64"]
        run(["compare", "a.yaml", *chats, "--max_tokens=1", "--seeds=1", "--sample_tokens=0", "--output=out"])

    compare("yes")
    with pytest.raises(UserError, match="the text's version was"):
        compare("no")


def test_a_failed_run_is_named_and_the_others_are_still_ranked(started):
    Path("b.yaml").write_text(Path("b.yaml").read_text().replace("trainer:", "trainer:\n  strategy: nonesuch"))
    with pytest.raises(UserError, match=r"b-seed0 failed .*nonesuch"):
        run(BOTH)
    assert [*table()] == ["a"] and "b-seed0 failed" in Path("out/table.md").read_text("utf-8")
    Path("b.yaml").write_text(Path("b.yaml").read_text().replace("strategy: nonesuch", ""))
    run(BOTH)
    assert started == ["a-seed0", "b-seed0", "b-seed0"]


def test_a_diverged_run_is_named_and_the_others_are_still_ranked(started):
    write_config("b", "GPT", {"optim": {"name": "adamw", "lr": 1e30, "warmup": 0}}, None, max_skipped_steps=2)
    with pytest.raises(UserError, match=r"b-seed0 failed .*(finite|diverged)"):
        run(BOTH)
    assert [*table()] == ["a"] and "b-seed0 failed" in Path("out/report.html").read_text("utf-8")
    Path("out/runs/b-seed0/result.json").write_text('{"val/bpb": null}')  # as in a stored comparison
    with pytest.raises(UserError, match=r"b-seed0 failed .*no finite val/bpb"):
        run(BOTH)
    assert [*table()] == ["a"]


def test_under_a_clock_a_model_with_its_own_tokenizer_is_flagged_and_no_ppl_is_shown(started, capsys):
    bpe = ["--data.tokenizer", "bpe:300", "--data.val_bytes", "300"]
    run(["fit", "-c", "b.yaml", "--data.path", "text.txt", "--trainer.max_steps", "1", "--run_dir", "base", *bpe])
    write_config("tuned", "GPT", {"init_from": "base/checkpoints/last.ckpt"}, None)
    run(["compare", "a.yaml", "tuned.yaml", "--seconds", "0.2", "--seeds", "1", *FLAGS])
    text = Path("out/table.md").read_text("utf-8")
    assert "data.tokenizer bpe:300" in text and "tuned starts from trained weights" in text
    assert "Held equal: 0.2 seconds of training" in text and "a starts" not in text
    assert table()["a"]["tokenizer"] != table()["tuned"]["tokenizer"]
    assert "ppl" not in (text.splitlines()[0] + Path("out/table.csv").read_text()).lower()
    assert all(result(f"{name}-seed0")["perf/train_seconds"] > 0 for name in ("a", "tuned"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--trainer.max_steps", "3"], "the budget is --max_tokens or --max_seconds"),
        (["--config", "watch.yaml"], "overlays go after --with"),
        (["--seeds", "0"], "--seeds must be above 0"),
        (["--max_tokens", "nan"], "--max_tokens must be a number above 0"),
        (["--model.global_kernel", "4"], "b.yaml: .*global_kernel"),
        (["--with", "missing.yaml"], "no config file missing.yaml"),
        (["--vary", "model.widht", "8", "16"], "a,widht=8: widht is not an option"),
        (["--vary", "model.width", "16", "wide"], "a,width=wide: --model.width takes int"),
        (["--vary", "model.width"], "needs values"),
        (["--vary", "seed_everything", "1", "2"], "cannot be varied"),
        (["--vary", "data.val_bytes", "100", "200"], "gives every arm one value"),
        (["--vary", "model.width", *"123456789", "--vary", "model.layers", *"123456789"], "over 100 arms"),
        (["--output", "."], "holds other files"),
        (["--output", "a.yaml"], "is a file"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(started, words, message):
    with pytest.raises(UserError, match=message):
        run(BOTH + words)
    assert not started and not Path("out").exists()


def test_two_comparisons_cannot_share_a_folder(started):
    with FileLock("out/.lock"), pytest.raises(UserError, match="another comparison is running"):
        run(BOTH)


@pytest.mark.parametrize("release", [1, 2])
def test_a_stored_comparison_opens_under_its_own_terms(started, release, capsys):
    """Those releases gave b the data and the batch of a, and trained in float32."""
    shutil.unpack_archive(ROOT / f"tests/formats/comparison-{release}.zip")
    command = ["compare", "a.yaml", "b.yaml", "--max_tokens", "256", *FLAGS, "--sample_tokens", "0"]
    before = {name: row["val/bpb"] for name, row in table().items()}
    run([*command, "--seeds", "2"])
    assert not started and {name: row["val/bpb"] for name, row in table().items()} == before
    assert "Some runs do not record their code" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"data\.seq_len was 16 and is now 32"):
        run([*command, "--data.seq_len", "32"])
    run([*command, "--seeds", "3"])
    assert started == ["a-seed2", "b-seed2"] and result("b-seed2")["val/tokens"] == result("b-seed0")["val/tokens"]
    assert saved("out/runs/a-seed2")["lm_lightning_run"]["precision"] == "32-true"
