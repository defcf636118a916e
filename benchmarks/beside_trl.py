"""What `finetune.py` and `dpo.py` share: the same LoRA job, run by us and by TRL, each in its own process.

Both sides compute in bfloat16 where the device has it, and otherwise in float32.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.runner import ROOT, megabytes, print_header, print_row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, WINDOW, WINDOWS_PER_STEP = 16, 512, 2
OURS = {"ours": {}, "ours-checkpointing": {"model.activation_checkpointing": True}}
EAGER = {"attn_implementation": "eager"}  # on a CPU, faster in bfloat16 than torch's kernel

Row = dict[str, Any]
Results = dict[str, dict[str, Any]]


@dataclass
class Job:
    name: str  # of the benchmark's module, and of our config
    lr: float
    our_options: dict[str, Any]
    trl_method: str  # SFT or DPO
    trl_variants: dict[str, dict[str, Any]]
    to_trl: Callable[[Row], Row]  # from a row of the file to a row for TRL
    score: Callable[[Any, Any, list[Row]], Any]  # from a network, its tokenizer and the held-out rows for TRL

    def parser(self, description: str, usual: list[str]) -> argparse.ArgumentParser:
        names = [*self.trl_variants, *OURS]

        def known(name: str) -> str:
            if name not in names:
                raise argparse.ArgumentTypeError(f"{name}: choose from {', '.join(names)}")
            return name

        parser = argparse.ArgumentParser(description=description)
        purpose = f"of {', '.join(names)}; default: {', '.join(usual)}"
        parser.add_argument("names", nargs="*", type=known, default=usual, metavar="NAME", help=purpose)
        parser.add_argument("--model", default=MODEL)
        parser.add_argument("--held_out", type=int, default=32)
        parser.add_argument("--work_in", type=Path, help=argparse.SUPPRESS)
        return parser

    def run_all(self, options: argparse.Namespace, train: list[Row], held_out: list[Row]) -> Results:
        """Start a process for each name. It runs the benchmark's `main` again, which then calls `work`."""
        results = {}
        with TemporaryDirectory() as temporary:
            folder = Path(temporary)
            for part, rows in {"train": train, "held_out": held_out, "one": held_out[-1:]}.items():
                (folder / f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            for name in options.names:
                print(name, file=sys.stderr)
                words = ["-m", f"benchmarks.{self.name}", name, "--work_in", folder, "--model", options.model]
                process = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True)
                if process.returncode:
                    sys.exit(f"{name} failed:\n{process.stderr[-3000:]}")
                results[name] = json.loads((folder / f"{name}.json").read_text())
        return results

    def work(self, options: argparse.Namespace) -> None:
        started = time.perf_counter()
        name, folder, model = options.names[0], options.work_in, options.model
        seconds, peak, network = (self._ours if name in OURS else self._trl)(name, folder, model)
        result = {"seconds": seconds, "peak": peak, "whole": time.perf_counter() - started, "cpu": time.process_time()}

        from transformers import AutoTokenizer

        held_out = self._rows_for_trl(folder / "held_out.jsonl")
        result["score"] = self.score(network.eval(), AutoTokenizer.from_pretrained(model), held_out)
        (folder / f"{name}.json").write_text(json.dumps(result))

    def _ours(self, name: str, folder: Path, model: str) -> tuple[float, int, Any]:
        """Return the seconds of training, the peak memory, and the tuned `transformers` model."""
        import lm_lightning
        from lm_lightning.__main__ import run

        options = {"model.name": model, "model.lora.rank": RANK, "model.optim.lr": self.lr, "data.seq_len": WINDOW}
        options |= {"data.path": folder / "train.jsonl", "data.validation_path": folder / "one.jsonl"}
        options |= {"data.cache_dir": folder / "cache", "run_dir": folder / name, "sample_tokens": 0}
        options |= {"trainer.max_epochs": 1, "global_batch_size": WINDOWS_PER_STEP, "trainer.devices": 1}
        options |= self.our_options | OURS[name]
        run(["fit", "--config", f"configs/{self.name}.yaml", *(f"--{key}={value}" for key, value in options.items())])
        seconds = json.loads((folder / name / "result.json").read_text())["perf/train_seconds"]
        return seconds, _peak_memory(), lm_lightning.load(folder / name).network

    def _trl(self, name: str, folder: Path, model: str) -> tuple[float, int, Any]:
        import datasets
        import peft
        import trl

        from lm_lightning.ops.modes import has_bfloat16

        in_bfloat16, settings = has_bfloat16(_device()), dict(self.trl_variants[name])
        loading = {"dtype": "bfloat16" if in_bfloat16 else "float32"}
        loading["attn_implementation"] = settings.pop("attn_implementation", "sdpa")
        options = {"gradient_checkpointing": False, "bf16": in_bfloat16, "use_cpu": _device() == "cpu"}
        options |= {"learning_rate": self.lr, "warmup_steps": 0.05, "adam_beta2": 0.95, "num_train_epochs": 1}
        options |= {"max_length": WINDOW, "model_init_kwargs": loading, "report_to": []}
        options |= {"save_strategy": "no", "disable_tqdm": True} | settings
        lora = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
        trainer = getattr(trl, f"{self.trl_method}Trainer")(
            model,
            args=getattr(trl, f"{self.trl_method}Config")(str(folder / name), **options),
            train_dataset=datasets.Dataset.from_list(self._rows_for_trl(folder / "train.jsonl")),
            peft_config=lora,
        )
        seconds = trainer.train().metrics["train_runtime"]
        trainer.save_model()
        return seconds, _peak_memory(), trainer.model.float().merge_and_unload()  # bfloat16 would round the updates

    def _rows_for_trl(self, path: Path) -> list[Row]:
        return [self.to_trl(json.loads(line)) for line in path.read_text().splitlines()]


def answer_nats(network: Any, tokenizer: Any, prompt: list[Row], answer: list[Row]) -> Any:
    """The loss of each token of an answer, through its end token. This one plain function scores every result."""
    import torch

    ids = tokenizer.apply_chat_template(prompt + answer)["input_ids"]
    start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
    ids = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1], device=network.device)
    with torch.no_grad():
        logits = network(ids[None, :-1], logits_to_keep=len(ids) - start).logits[0].float()
    return torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none")


def show(results: Results, unit: str, count: int, scores: dict[str, Callable[[Any], str]]) -> None:
    """Print each job beside TRL's fastest. `scores` has a function for each column that the job's score gives."""
    theirs = [result for name, result in results.items() if name not in OURS]
    fastest = min(theirs, key=lambda each: each["seconds"], default=None)
    print_header("", f"{unit}/s", "Speed", "Peak MB", "Memory", *scores, "Whole job, s", "CPU, s")
    for name, result in results.items():
        base = fastest or result
        speed = f"{count / result['seconds']:.2f}", f"{base['seconds'] / result['seconds']:.2f}x"
        memory = megabytes(result["peak"]), f"{result['peak'] / base['peak']:.0%}"
        columns = [column(result["score"]) for column in scores.values()]
        print_row(name, *speed, *memory, *columns, f"{result['whole']:.0f}", f"{result['cpu']:.0f}")


def _device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def _peak_memory() -> int:
    import torch

    from lm_lightning.training import hardware

    return hardware.peak_memory(torch.device(_device())) or 0
