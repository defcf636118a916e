"""Fine-tuning beside TRL's SFTTrainer: one pass over the same GSM8K examples, with the same model and LoRA.

Both compute in bfloat16 where the device has it, and otherwise in float32. Each job runs in its own process, and one
plain function scores every result on the held-out answers.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.runner import GSM8K, ROOT, megabytes, print_header, print_row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, LR, WINDOW, WINDOWS_PER_STEP, EXAMPLES_PER_STEP = 16, 1e-3, 512, 2, 4

ONE_BY_ONE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": EXAMPLES_PER_STEP}
TRL = {
    "trl": ONE_BY_ONE,
    "trl-eager": ONE_BY_ONE | {"attn_implementation": "eager"},  # on a CPU, faster in bfloat16 than torch's kernel
    "trl-checkpointing": ONE_BY_ONE | {"gradient_checkpointing": True},
    "trl-batched": {"per_device_train_batch_size": EXAMPLES_PER_STEP, "attn_implementation": "eager"},
    "trl-packed": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": WINDOWS_PER_STEP, "packing": True},
}
OURS = {"ours": {}, "ours-checkpointing": {"model.activation_checkpointing": True}}
NAMES = [*TRL, *OURS]


def ours(folder: Path, model: str, on_gpu: bool, name: str) -> tuple[float, int, Any]:
    """Return the seconds of training, the peak memory, and the tuned `transformers` model."""
    import lm_lightning
    from lm_lightning.__main__ import run

    options = {"model.name": model, "model.lora.rank": RANK, "model.optim.lr": LR, "data.seq_len": WINDOW}
    options |= {"data.path": folder / "train.jsonl", "data.validation_path": folder / "one.jsonl"}
    options |= {"data.cache_dir": folder / "cache", "run_dir": folder / name, "sample_tokens": 0} | OURS[name]
    options |= {"trainer.max_epochs": 1, "global_batch_size": WINDOWS_PER_STEP, "trainer.devices": 1}
    run(["fit", "--config", "configs/finetune.yaml", *(f"--{key}={value}" for key, value in options.items())])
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
    rows = [{"prompt": chat[:1], "completion": chat[1:]} for chat in conversations(folder / "train.jsonl")]
    options = {"gradient_checkpointing": False, "bf16": in_bfloat16, "use_cpu": not on_gpu, "max_length": WINDOW}
    options |= {"learning_rate": LR, "warmup_steps": 0.05, "adam_beta2": 0.95, "num_train_epochs": 1}
    options |= {"model_init_kwargs": loading, "report_to": []}
    trainer = trl.SFTTrainer(
        model,
        args=trl.SFTConfig(str(folder / name), save_strategy="no", disable_tqdm=True, **options | settings),
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    seconds = trainer.train().metrics["train_runtime"]
    trainer.save_model()
    return seconds, peak_memory(on_gpu), trainer.model.merge_and_unload()


def conversations(path: Path) -> list[list[dict[str, str]]]:
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [[{"role": "user", "content": r["question"]}, {"role": "assistant", "content": r["answer"]}] for r in rows]


def peak_memory(on_gpu: bool) -> int:
    import torch

    from lm_lightning.training import hardware

    return hardware.peak_memory(torch.device("cuda" if on_gpu else "cpu")) or 0


def held_out_loss(network: Any, model: str, path: Path) -> float:
    """The mean loss of the answers, through their end tokens."""
    import torch
    import transformers

    tokenizer, nats = transformers.AutoTokenizer.from_pretrained(model), []
    for chat in conversations(path):
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1], device=network.device)
        with torch.no_grad():
            logits = network.eval()(ids[None, :-1]).logits[0, start - 1 :].float()
        nats.append(torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none"))
    return float(torch.cat(nats).mean())


def work(name: str, folder: Path, model: str) -> None:
    started = time.perf_counter()
    import torch

    on_gpu = torch.cuda.is_available()
    seconds, peak, network = (ours if name in OURS else trl)(folder, model, on_gpu, name)
    result = {"seconds": seconds, "peak": peak, "whole": time.perf_counter() - started, "cpu": time.process_time()}
    result["loss"] = held_out_loss(network, model, folder / "held_out.jsonl")
    (folder / f"{name}.json").write_text(json.dumps(result))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; default: all")
    parser.add_argument("--path", type=Path, help="GSM8K's train.jsonl; default: the one in $LM_LIGHTNING_TEST_DATA")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--examples", type=int, default=64)
    parser.add_argument("--held_out", type=int, default=32)
    parser.add_argument("--work_in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    names = options.names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(NAMES)}")
    if options.work_in:
        work(names[0], options.work_in, options.model)
        return
    path = options.path or GSM8K
    if not path.is_file():
        print(f"Skipped, as there is no {path}: pass --path, the train.jsonl of openai/grade-school-math")
        return

    # Longer examples might not fit the window, and the two would then treat them differently.
    lines = [line for line in path.read_text(encoding="utf-8").splitlines(keepends=True) if len(line) < 1000]
    if len(lines) < options.examples + options.held_out:
        parser.error(f"{path} has only {len(lines)} examples")
    results = {}
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        parts = {"train": lines[: options.examples], "held_out": lines[-options.held_out :], "one": lines[-1:]}
        for part, chosen in parts.items():
            (folder / f"{part}.jsonl").write_text("".join(chosen), encoding="utf-8")
        for name in names:
            print(name, file=sys.stderr)
            command = [sys.executable, "-m", "benchmarks.finetune", name, "--work_in", folder, "--model", options.model]
            job = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
            if job.returncode:
                sys.exit(f"{name} failed:\n{job.stderr[-3000:]}")
            results[name] = json.loads((folder / f"{name}.json").read_text())

    fastest = min((results[name] for name in names if name in TRL), key=lambda each: each["seconds"], default=None)
    print_header("", "Examples/s", "Speed", "Peak MB", "Memory", "Held-out loss", "Whole job, s", "CPU, s")
    for name, result in results.items():
        base = fastest or result
        speed = f"{options.examples / result['seconds']:.2f}", f"{base['seconds'] / result['seconds']:.2f}x"
        memory = megabytes(result["peak"]), f"{result['peak'] / base['peak']:.0%}"
        print_row(name, *speed, *memory, f"{result['loss']:.4f}", f"{result['whole']:.0f}", f"{result['cpu']:.0f}")


if __name__ == "__main__":
    main()
