"""Fine-tuning beside TRL's SFTTrainer: one pass over the same GSM8K examples, with the same model and LoRA."""

import json
from pathlib import Path
from typing import Any

from benchmarks.beside_trl import EAGER, OURS, WINDOWS_PER_STEP, Job, Row, answer_nats, show
from benchmarks.runner import GSM8K

LR, EXAMPLES_PER_STEP = 1e-3, 4

ONE_BY_ONE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": EXAMPLES_PER_STEP}
TRL = {
    "trl": ONE_BY_ONE,
    "trl-eager": ONE_BY_ONE | EAGER,
    "trl-checkpointing": ONE_BY_ONE | {"gradient_checkpointing": True},
    "trl-batched": {"per_device_train_batch_size": EXAMPLES_PER_STEP} | EAGER,
    "trl-packed": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": WINDOWS_PER_STEP, "packing": True},
}


def as_messages(row: Row) -> Row:
    return {
        "prompt": [{"role": "user", "content": row["question"]}],
        "completion": [{"role": "assistant", "content": row["answer"]}],
    }


def mean_loss(network: Any, tokenizer: Any, rows: list[Row]) -> float:
    nats = [answer_nats(network, tokenizer, row["prompt"], row["completion"]) for row in rows]
    return float(sum(each.sum() for each in nats) / sum(map(len, nats)))


def main(argv: list[str] | None = None) -> None:
    job = Job("finetune", LR, {}, "SFT", TRL, as_messages, mean_loss)
    parser = job.parser(__doc__, [*TRL, *OURS])
    parser.add_argument("--path", type=Path, default=GSM8K, help="GSM8K's train.jsonl")
    parser.add_argument("--examples", type=int, default=64)
    options = parser.parse_args(argv)
    if options.work_in:
        job.work(options)
        return
    if not options.path.is_file():
        print(f"Skipped, as there is no {options.path}: pass --path, the train.jsonl of openai/grade-school-math")
        return

    # Longer examples might not fit the window, and the two would then treat them differently.
    lines = options.path.read_text(encoding="utf-8").splitlines(keepends=True)
    rows = [json.loads(line) for line in lines if len(line) < 1000]
    if len(rows) < options.examples + options.held_out:
        parser.error(f"{options.path} has only {len(rows)} examples")
    results = job.run_all(options, rows[: options.examples], rows[-options.held_out :])
    show(results, "Examples", options.examples, {"Held-out loss": "{:.4f}".format})


if __name__ == "__main__":
    main()
