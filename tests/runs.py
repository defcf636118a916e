"""Tiny runs from the command line: in this process, or in real ones forked from a server that has torch loaded."""

import csv
import json
import multiprocessing
import os
import random
import socket
import sys
import time
from contextlib import chdir, suppress
from multiprocessing import forkserver
from pathlib import Path

import torch

from lm_lightning import __main__ as entry

ROOT = Path(__file__).parents[1]
FLOAT32 = ["--trainer.precision", "32-true"]  # for runs that are compared closely, whatever this CPU's default is
WORDS = ["the", "cat", "sat", "on", "a", "mat", "dog", "ran", "über", "far", "and", "wide", "\n", "世界", "slowly"]


def write_corpus(folder, words=1200, seed=0):
    path = Path(folder) / "story.txt"
    path.write_text(" ".join(random.Random(seed).choices(WORDS, k=words)), encoding="utf-8")
    return path


def tiny(run_dir, text, *extra, steps=12):
    """The arguments of a small, quick `fit`."""
    return [
        *("fit", "--config", "configs/gclm.yaml", "--run_dir", str(run_dir), "--trainer.accelerator", "cpu"),
        *("--model.width", "16", "--model.layers", "2", "--model.global_kernel", "8", "--model.optim.warmup", "2"),
        *("--data.tokenizer", "bytes", "--data.seq_len", "32", "--data.batch_size", "4"),
        *(("--data.path", str(text)) if text else ()),
        *(("--trainer.max_steps", str(steps)) if steps else ()),
        *("--trainer.log_every_n_steps", "1", "--val_every", "6", "--sample_tokens", "4"),
        *map(str, extra),
    ]


def run(*argv):
    entry.run([str(arg) for arg in argv])


def saved(run_dir, name="last"):
    return torch.load(Path(run_dir) / "checkpoints" / f"{name}.ckpt", map_location="cpu", weights_only=True)


def result(run_dir):
    return json.loads((Path(run_dir) / "result.json").read_text())


def rows(run_dir):
    """metrics.csv without the timings and the empty cells."""
    with (Path(run_dir) / "metrics.csv").open() as file:
        return [{k: v for k, v in row.items() if v and not k.startswith("perf/")} for row in csv.DictReader(file)]


def column(run_dir, key):
    return [float(row[key]) for row in rows(run_dir) if key in row]


def assert_same_run(run_dir, reference, best="val/bpb"):
    """Bit-identical weights, optimiser state and logged values."""
    ours, theirs = saved(run_dir), saved(reference)
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    states = [checkpoint["optimizer_states"][0]["state"] for checkpoint in (ours, theirs)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert rows(run_dir) == rows(reference)
    for key in ("step", "train/tokens", "val/bpb", f"best/{best}", "best/step"):
        assert result(run_dir)[key] == result(reference)[key]


def free_port():
    """A port that is still free when a job binds it, seconds later.

    It is below those that the system hands out by itself, and each of pytest's workers draws from a share of its own.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    share = range(10_000 + worker, 16_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
    for port in random.SystemRandom().sample(share, len(share)):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError(f"no port is free in {share}")


def start_fork_server():
    """A process has one such server, and `compare` forks from it too. The first to start it chooses what it loads."""
    forkserver.set_forkserver_preload(["tests.preloaded"])
    with chdir(ROOT):  # where it finds that module
        forkserver.ensure_running()


def _main(argv, env, log, encoding):
    os.environ.update(env)
    os.chdir(ROOT)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(encoding=encoding)
    sys.argv = ["lm-lightning", *argv]
    entry.main()


class Job:
    """One process for each rank, with the environment that torchrun, or srun, would give it."""

    def __init__(self, argv, ranks=1, env=None, slurm=False, encoding="utf-8"):
        start_fork_server()
        context = multiprocessing.get_context("forkserver")
        self.run_dir = Path(argv[argv.index("--run_dir") + 1])
        self.log = self.run_dir.with_name(f"{self.run_dir.name}-{time.monotonic_ns()}.log")
        shared = os.environ | (env or {}) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.processes = []
        for rank in range(ranks):
            own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            own |= {"GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test", "GLOO_SOCKET_IFNAME": "lo"}
            if slurm:  # a node for each rank
                own = {"SLURM_PROCID": rank, "SLURM_NODEID": rank, "SLURM_LOCALID": 0, "SLURM_NTASKS_PER_NODE": 1}
                own |= {"SLURM_NTASKS": ranks, "SLURM_NNODES": ranks, "GLOO_SOCKET_IFNAME": "lo"}
            own = {name: str(value) for name, value in own.items() if ranks > 1}
            arguments = (list(map(str, argv)), shared | own, self.log, encoding)
            self.processes.append(context.Process(target=_main, args=arguments))
            self.processes[-1].start()

    @property
    def output(self):
        return self.log.read_text()

    def wait_for_step(self, step):
        deadline, metrics = time.monotonic() + 300, self.run_dir / "metrics.csv"
        while not (self.log.exists() and "\nRun " in self.output and f"\n{step}," in metrics.read_text()):
            assert time.monotonic() < deadline and all(p.is_alive() for p in self.processes), self.output
            time.sleep(0.003)

    def signal(self, signum, rank=None):
        for process in self.processes if rank is None else [self.processes[rank]]:
            os.kill(process.pid, signum)

    def wait(self):
        """The exit codes. Fails if a rank hangs."""
        for process in self.processes:
            process.join(300)
        codes = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        assert None not in codes, self.output
        return codes

    def finish(self):
        assert set(self.wait()) == {0}, self.output
        return self.run_dir
