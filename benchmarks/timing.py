"""How a worker times things, in turns with the other workers."""

import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.runner import READY

GPU_STEPS = 10  # timed together, so that the host can run ahead as it does in training; one of them logs a row


def turns(job: dict[str, Any]) -> Iterator[None]:
    """Wait for the runner before each repeat."""
    for _ in range(job["repeats"]):
        print(READY, flush=True)
        input()
        yield


def now(device: torch.device) -> float:
    """The time, once the device has finished its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def timed(function: Callable[[], object], device: torch.device) -> float:
    start = now(device)
    function()
    return now(device) - start


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def timed_steps(job: dict[str, Any], device: torch.device, result: dict[str, Any]) -> Iterator[object]:
    """The caller takes one step for each item. Afterwards `result` has a step's seconds in each turn.

    On a GPU it also has `busy`: the time of a step's kernels, from a profile, over the time of a step.
    """
    on_gpu = device.type == "cuda"
    count = job.get("steps_per_turn") or ((GPU_STEPS if job["work"]["accumulation"] <= 8 else 2) if on_gpu else 1)
    yield from range(5 if on_gpu else 3 if job.get("compiled") else 2)  # `fit` checks three compiled steps
    result["seconds"] = []
    for _ in turns(job):
        start = now(device)
        yield from range(count)
        result["seconds"].append((now(device) - start) / count)
    if on_gpu:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            yield
            now(device)
        microseconds = sum(event.self_device_time_total for event in profile.key_averages())
        result["busy"] = microseconds / 1e6 / min(result["seconds"])
    result["peak"] = peak_bytes(device)
