"""One measurement in a process of its own: a JSON job as the argument, and a JSON result as the last line."""

import importlib
import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch

from benchmarks.contenders import CONTENDERS, Work
from benchmarks.runner import READY

GPU_STEPS = 8  # timed together, so that the host can run ahead as it does in training


def turns(job: dict[str, Any]) -> Iterator[None]:
    """Wait for the runner before each repeat."""
    for _ in range(job["repeats"]):
        print(READY, flush=True)
        input()
        yield


def timed(function: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    function()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def matmul_peak(job: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The FLOP/s of a large matmul: the best of five in each turn, then the median over the turns."""
    from lm_lightning.ops.onednn import onednn_matmuls

    size = 128 if job["quick"] else 2048 if device.type == "cpu" else 8192
    a, b, out = torch.randn(3, size, size, device=device, dtype=getattr(torch, job["precision"]))
    with onednn_matmuls():
        seconds = median(min(timed(lambda: torch.mm(a, b, out=out), device) for _ in range(5)) for _ in turns(job))
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"{device}, {torch.get_num_threads()} threads"
    return {"flops": 2 * size**3 / seconds, "machine": f"{name}, torch {torch.__version__}, {job['precision']}"}


def training_steps(job: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Forward and backward passes, with no optimiser, after one that warms up or compiles."""
    work, (build, library) = Work(**job["work"]), CONTENDERS[job["contender"]]
    importlib.import_module(library)
    before = peak_bytes(device)
    torch.manual_seed(0)
    model, loss = build(work, job["compiled"], device)
    model.to(device).train()
    inputs, targets = torch.randint(work.vocab_size, (2, work.batch, work.time), device=device)

    def step() -> None:
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=job["precision"] == "bfloat16"):
            value = loss(inputs, targets)
        value.backward()

    def turn() -> float:
        if device.type == "cpu":
            return timed(step, device)
        timed(lambda: [step() for _ in range(3)], device)  # reallocates the memory; the first turn records CUDA graphs
        seconds = timed(lambda: [step() for _ in range(GPU_STEPS)], device) / GPU_STEPS
        model.zero_grad()
        torch.cuda.empty_cache()  # for the other contenders
        return seconds

    turn()
    seconds = [turn() for _ in turns(job)]
    result = {"seconds": seconds, "peak": peak_bytes(device), "added": peak_bytes(device) - before}
    result["parameters"] = sum(parameter.numel() for parameter in model.parameters())
    if job["contender"] == "ours":
        result["matrix_flops"] = model.flops_per_token() - 3 * model.mixing_flops(work.time)
    return result


def decoding(job: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The seconds of each token of greedy decoding: several times with the cache, and once without."""
    from lm_lightning.inference.decoder import Decoder

    work = Work(**job["work"])
    torch.manual_seed(0)
    model = work.build().to(device).eval()

    @torch.inference_mode()  # as the `generate` command does
    def decode(cached: bool) -> list[float]:
        model.uses_cache = cached
        decoder, ids = Decoder(model), [0]
        with torch.autocast(device.type, torch.bfloat16, enabled=job["precision"] == "bfloat16"):
            return [
                timed(lambda: ids.append(int(decoder.next_logits(ids[-1:]).argmax())), device) for _ in range(work.time)
            ]

    return {"recomputed": decode(False), "cached": [decode(True) for _ in turns(job)]}


def perform(job: dict[str, Any]) -> dict[str, Any]:
    device = torch.device(job["device"])
    if device.type == "cuda" and job["precision"] == "bfloat16":
        torch.set_float32_matmul_precision("high")  # TF32 for what autocast leaves, as in `fit`
    if job["threads"]:
        torch.set_num_threads(job["threads"])
    return {task.__name__: task for task in (matmul_peak, training_steps, decoding)}[job["task"]](job, device)


if __name__ == "__main__":
    print(json.dumps(perform(json.loads(sys.argv[1]))))
