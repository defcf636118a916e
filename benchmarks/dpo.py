"""DPO beside TRL's DPOTrainer: one pass over the same pairs, with the same model, LoRA, rate and pairs in a step.

Both compute in bfloat16 where the device has it, and otherwise in float32. Each job runs in its own process, and one
plain function scores every result on the held-out pairs.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.finetune import MODEL, peak_memory
from benchmarks.runner import GSM8K, ROOT, megabytes, print_header, print_row

POLITE = GSM8K.with_name("pairs_polite.json")
RANK, LR, BETA = 16, 2e-4, 0.1
WINDOW, WINDOWS_PER_STEP, PAIRS_PER_STEP = 512, 2, 8  # a window holds about four of these pairs
SIDES = ("chosen", "rejected")

BY_TWO = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": PAIRS_PER_STEP // 2}
EAGER = {"attn_implementation": "eager"}  # on a CPU, faster in bfloat16 than torch's kernel
TRL = {
    "trl": BY_TWO,
    "trl-eager": BY_TWO | EAGER,
    "trl-one-by-one": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": PAIRS_PER_STEP} | EAGER,
    "trl-batched": {"per_device_train_batch_size": PAIRS_PER_STEP} | EAGER,
    "trl-checkpointing": BY_TWO | EAGER | {"gradient_checkpointing": True},
    "trl-precomputed": BY_TWO | EAGER | {"precompute_ref_log_probs": True},
}
OURS = {"ours": {}, "ours-checkpointing": {"model.activation_checkpointing": True}}
NAMES = [*TRL, *OURS]
USUAL = ["trl-eager", "trl-one-by-one", "trl-batched", *OURS]


def ours(folder: Path, model: str, on_gpu: bool, name: str) -> tuple[float, int, Any]:
    """Return the seconds of training, the peak memory, and the tuned `transformers` model."""
    import lm_lightning
    from lm_lightning.__main__ import run

    options = {"model.name": model, "model.lora.rank": RANK, "model.optim.lr": LR, "objective.beta": BETA}
    options |= {"data.path": folder / "train.jsonl", "data.validation_path": folder / "one.jsonl"}
    options |= {"data.cache_dir": folder / "cache", "run_dir": folder / name, "sample_tokens": 0} | OURS[name]
    options |= {
        "data.seq_len": WINDOW,
        "global_batch_size": WINDOWS_PER_STEP,
        "trainer.max_epochs": 1,
        "trainer.devices": 1,
    }
    run(["fit", "--config", "configs/dpo.yaml", *(f"--{key}={value}" for key, value in options.items())])
    seconds = json.loads((folder / name / "result.json").read_text())["perf/train_seconds"]
    return seconds, peak_memory(on_gpu), lm_lightning.load(folder / name).network


def trl(folder: Path, model: str, on_gpu: bool, name: str) -> tuple[float, int, Any]:
    import datasets
    import peft
    import trl

    from lm_lightning.ops.modes import has_bfloat16

    in_bfloat16, settings = has_bfloat16("cuda" if on_gpu else "cpu"), dict(TRL[name])
    loading = {"dtype": "bfloat16" if in_bfloat16 else "float32"}
    loading["attn_implementation"] = settings.pop("attn_implementation", "sdpa")
    options = {"gradient_checkpointing": False, "bf16": in_bfloat16, "use_cpu": not on_gpu, "max_length": WINDOW}
    options |= {"learning_rate": LR, "warmup_steps": 0.05, "adam_beta2": 0.95, "num_train_epochs": 1, "beta": BETA}
    options |= {"model_init_kwargs": loading, "report_to": []}
    trainer = trl.DPOTrainer(
        model,
        args=trl.DPOConfig(str(folder / name), save_strategy="no", disable_tqdm=True, **options | settings),
        train_dataset=datasets.Dataset.from_list(read(folder / "train.jsonl")),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    seconds, peak = trainer.train().metrics["train_runtime"], peak_memory(on_gpu)
    return seconds, peak, trainer.model.float().merge_and_unload()  # merging in bfloat16 would round the updates


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def as_messages(row: dict[str, str]) -> dict[str, Any]:
    """Turn a row in Alpaca's layout into TRL's."""
    prompt = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
    answers = {side: [{"role": "assistant", "content": row[side]}] for side in SIDES}
    return {"prompt": [{"role": "user", "content": prompt}]} | answers


def preferences(network: Any, model: str, path: Path) -> list[float]:
    """For each pair, log p(chosen) - log p(rejected), through their end tokens."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    @torch.no_grad()
    def log_prob(row: dict[str, Any], side: str) -> float:
        ids = tokenizer.apply_chat_template(row["prompt"] + row[side])["input_ids"]
        start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1], device=network.device)
        logits = network.eval()(ids[None, :-1], logits_to_keep=len(ids) - start).logits[0]
        return -float(torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum"))

    return [log_prob(row, "chosen") - log_prob(row, "rejected") for row in read(path)]


def work(name: str, folder: Path, model: str) -> None:
    started = time.perf_counter()
    import torch

    on_gpu = torch.cuda.is_available()
    seconds, peak, network = (ours if name in OURS else trl)(folder, model, on_gpu, name)
    result = {"seconds": seconds, "peak": peak, "whole": time.perf_counter() - started, "cpu": time.process_time()}
    result["preferences"] = preferences(network, model, folder / "held_out.jsonl")
    (folder / f"{name}.json").write_text(json.dumps(result))


def show(results: dict[str, dict[str, Any]], reference: list[float], pairs: int) -> None:
    import torch

    fastest = min((results[name] for name in results if name in TRL), key=lambda each: each["seconds"], default=None)
    print_header("", "Pairs/s", "Speed", "Peak MB", "Memory", "Held-out loss", "Accuracy", "Whole job, s", "CPU, s")
    for name, result in results.items():
        base = fastest or result
        speed = f"{pairs / result['seconds']:.2f}", f"{base['seconds'] / result['seconds']:.2f}x"
        memory = megabytes(result["peak"]), f"{result['peak'] / base['peak']:.0%}"
        margins = BETA * (torch.tensor(result["preferences"]) - torch.tensor(reference))
        scores = f"{-torch.nn.functional.logsigmoid(margins).mean():.4f}", f"{(margins > 0).float().mean():.2f}"
        print_row(name, *speed, *memory, *scores, f"{result['whole']:.0f}", f"{result['cpu']:.0f}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; default: {', '.join(USUAL)}")
    parser.add_argument("--path", type=Path, default=POLITE, help="a JSON list: instruction, input, chosen, rejected")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--pairs", type=int, default=64)
    parser.add_argument("--held_out", type=int, default=32)
    parser.add_argument("--work_in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    names = options.names or USUAL
    if unknown := set(names) - set(NAMES):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(NAMES)}")
    if options.work_in:
        work(names[0], options.work_in, options.model)
        return
    if not options.path.is_file():
        print(f"Skipped, as there is no {options.path}: pass --path, a file of pairs in Alpaca's layout")
        return

    # We leave out a pair of equal answers, and TRL does not.
    rows = [row for row in json.loads(options.path.read_text(encoding="utf-8")) if row["chosen"] != row["rejected"]]
    if len(rows) < options.pairs + options.held_out:
        parser.error(f"{options.path} has only {len(rows)} pairs")
    results, lines = {}, [json.dumps(as_messages(row)) + "\n" for row in rows]
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        parts = {"train": lines[: options.pairs], "held_out": lines[-options.held_out :], "one": lines[-1:]}
        for part, chosen in parts.items():
            (folder / f"{part}.jsonl").write_text("".join(chosen), encoding="utf-8")
        for name in names:
            print(name, file=sys.stderr)
            command = [sys.executable, "-m", "benchmarks.dpo", name, "--work_in", folder, "--model", options.model]
            job = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
            if job.returncode:
                sys.exit(f"{name} failed:\n{job.stderr[-3000:]}")
            results[name] = json.loads((folder / f"{name}.json").read_text())

        from transformers import AutoModelForCausalLM

        untuned = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
        show(results, preferences(untuned, options.model, folder / "held_out.jsonl"), options.pairs)


if __name__ == "__main__":
    main()
