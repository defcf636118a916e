"""One measurement in a process of its own: a JSON job as the argument, and a JSON result as the last line."""

import importlib
import json
import sys
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch

from benchmarks.contenders import CONTENDERS, Work
from benchmarks.timing import peak_bytes, timed, timed_steps, turns


def matmul_peak(job: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The FLOP/s of a large matmul: the best of five in each turn, then the median over the turns."""
    size = 128 if job["quick"] else 2048 if device.type == "cpu" else 8192
    a, b, out = torch.randn(3, size, size, device=device, dtype=getattr(torch, job["precision"]))
    seconds = median(min(timed(lambda: torch.mm(a, b, out=out), device) for _ in range(5)) for _ in turns(job))
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"{device}, {torch.get_num_threads()} threads"
    return {"flops": 2 * size**3 / seconds, "machine": f"{name}, torch {torch.__version__}, {job['precision']}"}


def training_steps(job: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Whole steps or, if the job says `passes`, only their forward and backward passes."""
    work, (build, library) = Work(**job["work"]), CONTENDERS[job["contender"]]
    is_ours, result = job["contender"] == "ours", dict[str, Any]()
    is_fit = is_ours and not job.get("passes")
    imported = importlib.import_module("benchmarks.whole_steps" if is_fit else library)
    before, steps = peak_bytes(device), timed_steps(job, device, result)
    if is_fit:
        model = imported.fit(work, job["compiled"], job["precision"], device, steps)
    else:
        torch.manual_seed(0)
        model, loss = build(work, job["compiled"], device)
        _plain_loop(job, work, model.to(device).train(), loss, steps)
    result |= {"added": result["peak"] - before, "parameters": sum(each.numel() for each in model.parameters())}
    if is_ours:
        from lm_lightning.training import hardware

        result["matrix_flops"] = model.flops_per_token() - 3 * model.mixing_flops(work.time)
        if peak := hardware.peak_flops(hardware.device_name(device), job["precision"]):
            result["mfu"] = work.tokens * model.flops_per_token() / median(result["seconds"]) / peak
    return result


def _plain_loop(job: dict[str, Any], work: Work, model: Any, loss: Callable[..., Any], steps: Iterator[object]) -> None:
    """The leanest loop that trains: batches that are already on the device, clipping, and fused AdamW."""
    device = next(model.parameters()).device
    inputs, targets = torch.randint(work.vocab_size, (2, work.batch, work.time), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for parameter in model.parameters() if work.accumulation > 1 else ():
        parameter.grad = torch.zeros_like(parameter)  # a CUDA graph overwrites the gradient that it last returned
    for number, _ in enumerate(steps):
        model.zero_grad(set_to_none=work.accumulation == 1)
        for _ in range(work.accumulation):
            if job["compiled"]:
                torch.compiler.cudagraph_mark_step_begin()
            with torch.autocast(device.type, torch.bfloat16, enabled=job["precision"] == "bfloat16"):
                value = loss(inputs, targets)
            (value / work.accumulation).backward()
        if not job.get("passes"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if number % 10 == 0:
                print(f"loss {value.item():.3f}")


def config_steps(job: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Whole steps of a shipped config on its own text, with the package and the config of the job's checkout."""
    sys.path.insert(0, job["checkout"])
    importlib.import_module("lm_lightning")
    sys.path.pop(0)  # the benchmarks stay this checkout's
    from benchmarks.whole_steps import take_steps
    from lm_lightning.data import Chat

    result: dict[str, Any] = {}
    model = take_steps(job["flags"], timed_steps(job, device, result))
    corpus = model.trainer.datamodule
    window = (
        len(corpus.conversations("train").ids) / corpus.train_windows if isinstance(corpus, Chat) else corpus.seq_len
    )
    return result | {"tokens": window * corpus.batch_size, "precision": model.trainer.precision}  # without padding


def generation(job: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The seconds of a whole greedy generation, by our function or by transformers' `generate`."""
    from lm_lightning.inference.generation import Completion, Sampling, draw_tokens
    from lm_lightning.tokenization.plain import SymbolTokenizer

    work, is_ours = Work(**job["work"]), job["contender"] == "ours"
    torch.manual_seed(0)
    model = CONTENDERS[job["contender"]][0](work, None, device)[0].to(device).eval()
    count = work.time - 1
    if is_ours:
        model.tokenizer = SymbolTokenizer(work.vocab_size)
        model.tokenizer.eos_id = None  # so that it never stops early

    @torch.inference_mode()
    def generate() -> None:
        if is_ours:
            made = len(list(draw_tokens(model, [Completion([1], Sampling(count, temperature=0))])))
        else:
            ids = torch.ones(1, 1, dtype=torch.long, device=device)
            made = model.generate(ids, min_new_tokens=count, max_new_tokens=count, do_sample=False).shape[1] - 1
        assert made == count

    model.to(getattr(torch, job["precision"]))
    generate()
    return {"seconds": [timed(generate, device) for _ in turns(job)]}


def decoding(job: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The seconds of each token of greedy decoding: several times with the cache, and once without."""
    from lm_lightning.inference.decoder import BatchDecoder, context_window

    work = Work(**job["work"])
    torch.manual_seed(0)
    model = work.build().to(device).eval()

    @torch.inference_mode()  # as the `generate` command does
    def decode(cached: bool) -> list[float]:
        model.uses_cache = cached
        decoder, ids = BatchDecoder(model, context_window(model)), [0]

        def next_token() -> None:
            ids.append(int(decoder.next_logits(torch.tensor([ids], device=device)).argmax()))

        with torch.autocast(device.type, torch.bfloat16, enabled=job["precision"] == "bfloat16"):
            return [timed(next_token, device) for _ in range(work.time)]

    return {"recomputed": decode(False), "cached": [decode(True) for _ in turns(job)]}


def perform(job: dict[str, Any]) -> dict[str, Any]:
    device = torch.device(job["device"])
    if device.type == "cuda" and job["precision"] == "bfloat16":
        torch.set_float32_matmul_precision("high")  # TF32 for what autocast leaves, as in `fit`
    if job["threads"]:
        torch.set_num_threads(job["threads"])
    tasks = {task.__name__: task for task in (matmul_peak, training_steps, config_steps, generation, decoding)}
    return tasks[job["task"]](job, device)


if __name__ == "__main__":
    print(json.dumps(perform(json.loads(sys.argv[1]))))
