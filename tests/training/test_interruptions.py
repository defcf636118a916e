"""Real processes, real signals."""

import random
import signal
import time
from itertools import count

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.data.hub import serve_corpora
from tests.runs import Job, assert_same_run, column, rows, saved, tiny
from tests.training.faults import plant

HARD = ["--model.dropout", "0.1", "--trainer.accumulate_grad_batches", "2", "--save_every", "4"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory, story):
    return Job(tiny(tmp_path_factory.mktemp("reference") / "run", story, *HARD)).finish()


def interrupt_at_random_and_compare(tmp_path, arguments, ranks, env=None):
    Job(arguments(tmp_path / "whole"), ranks, env).finish()
    chance, run_dir = random.Random(ranks), tmp_path / "broken"
    for number, signum in enumerate(chance.sample([signal.SIGINT, signal.SIGTERM, signal.SIGKILL], 3)):
        job = Job([*arguments(run_dir), *plant("Slow")], ranks, env)
        job.wait_for_step(12 * number + chance.randint(1, 8))
        time.sleep(chance.uniform(0, 0.03))
        job.signal(signum, rank=chance.randrange(ranks))
        codes = job.wait()
        if signum == signal.SIGKILL:
            assert 0 not in codes
        else:
            assert codes == [128 + signum] * ranks and "Traceback" not in job.output, job.output
            assert saved(run_dir)["global_step"] == len(rows(run_dir))
    last = Job(arguments(run_dir), ranks, env)
    assert_same_run(last.finish(), tmp_path / "whole")
    assert "resumed from last.ckpt" in last.output
    return run_dir


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_on_local_text_survives_signals_at_random_moments(tmp_path, story, ranks):
    run_dir = interrupt_at_random_and_compare(tmp_path, lambda path: tiny(path, story, *HARD, steps=48), ranks)
    events = EventAccumulator(str(run_dir)).Reload().Scalars("train/loss")
    assert [event.step for event in events] == column(run_dir, "train/tokens")
    assert [event.value for event in events] == pytest.approx(column(run_dir, "train/loss"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_on_a_stream_survives_them_too(tmp_path, ranks):
    def arguments(path):
        stream = ["--config", "configs/data/mixed.yaml", "--data.tokenizer", "bytes", "--data.seq_len", 32]
        stream += ["--data.batch_size", 4, "--data.shuffle_documents", 20, "--data.val_bytes", 500]
        return tiny(path, None, *HARD, *stream, "--data.cache_dir", tmp_path / f"cache-{next(caches)}", steps=48)

    caches = count()  # every start has an empty one, as on another machine
    with serve_corpora() as hub:
        interrupt_at_random_and_compare(tmp_path, arguments, ranks, hub.env)


@pytest.mark.parametrize("nth", [1, 2, 4, 5])
def test_a_kill_during_a_save_loses_nothing(tmp_path, story, reference, nth):
    arguments = tiny(tmp_path / "run", story, *HARD)
    assert Job([*arguments, *plant("KillWhileSaving", nth=nth)]).wait() == [-signal.SIGKILL]
    assert_same_run(Job(arguments).finish(), reference)
    assert not list(tmp_path.glob("run/checkpoints/.*"))


@pytest.mark.parametrize("step", [6, 12])
def test_a_validation_cut_short_is_done_on_resume(tmp_path, story, reference, step):
    arguments = tiny(tmp_path / "run", story, *HARD)
    assert Job([*arguments, *plant("Signal", step=step, validating=True)]).wait() == [143]
    assert "val/bpb" not in rows(tmp_path / "run")[-1] and saved(tmp_path / "run")["global_step"] == step
    assert_same_run(Job(arguments).finish(), reference)


def test_a_second_ctrl_c_stops_at_once(tmp_path, story):
    job = Job(tiny(tmp_path / "run", story, *HARD, *plant("Signal", step=5, name="SIGINT", times=2)))
    assert job.wait() == [130]
    assert saved(job.run_dir)["global_step"] == 4


def test_slurms_warning_saves_on_all_nodes(tmp_path, story):
    job = Job(tiny(tmp_path / "run", story, *plant("Signal", step=2, name="SIGUSR1", rank=1)), 2, slurm=True)
    assert job.wait() == [138, 138], job.output
    assert saved(job.run_dir)["global_step"] == 3 and column(job.run_dir, "train/tokens")[0] == 2 * 4 * 32


def test_two_live_runs_cannot_share_a_folder(tmp_path, story):
    arguments = tiny(tmp_path / "run", story, *plant("Slow"), steps=100_000)
    first = Job(arguments)
    first.wait_for_step(1)
    second = Job(arguments)
    codes = second.wait()
    first.signal(signal.SIGTERM)
    assert codes + first.wait() == [1, 143]
    assert "another live run" in second.output and len(second.output.splitlines()) == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_is_named_and_spares_the_earlier_checkpoint(tmp_path, story, reference, ranks):
    arguments = tiny(tmp_path / "run", story, *HARD)
    job = Job([*arguments, *plant("FullDisk", step=7)], ranks)
    assert job.wait() == [1] * ranks
    assert "cannot write" in job.output and "Traceback" not in job.output
    assert saved(job.run_dir)["global_step"] == 6
    if ranks == 1:
        assert_same_run(Job(arguments).finish(), reference)


def test_an_outage_on_one_rank_in_mid_step_saves_the_step_before(tmp_path, story):
    arguments = tiny(tmp_path / "run", story, *HARD)
    job = Job([*arguments, *plant("Outage", after=7, rank=1)], 2)
    assert job.wait() == [1, 1]
    assert "the source is gone\nStep 3 is saved" in job.output and "Traceback" not in job.output
    assert_same_run(Job(arguments, 2).finish(), Job(tiny(tmp_path / "whole", story, *HARD), 2).finish())


def test_memory_stays_flat_over_2000_steps(tmp_path, story):
    watch = plant("Resident", path=str(tmp_path / "sizes"))
    extra = ["--model.layers", "1", "--val_every", "100", "--save_every", "50", "--model.optim.name", "adamw"]
    Job(tiny(tmp_path / "run", story, *extra, *watch, steps=2000)).finish()
    first, *_, last = map(int, (tmp_path / "sizes").read_text().split())
    assert last - first < 4e6
