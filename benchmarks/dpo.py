"""DPO beside TRL's DPOTrainer: one pass over the same pairs, with the same model, LoRA, rate and pairs in a step."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.beside_trl import EAGER, OURS, Job, Row, answer_nats, show
from benchmarks.runner import GSM8K

POLITE = GSM8K.with_name("pairs_polite.json")
LR, BETA = 2e-4, 0.1
PAIRS_PER_STEP = 8  # each of our two windows holds about four of these pairs

BY_TWO = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": PAIRS_PER_STEP // 2}
TRL = {
    "trl": BY_TWO,
    "trl-eager": BY_TWO | EAGER,
    "trl-one-by-one": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": PAIRS_PER_STEP} | EAGER,
    "trl-batched": {"per_device_train_batch_size": PAIRS_PER_STEP} | EAGER,
    "trl-checkpointing": BY_TWO | EAGER | {"gradient_checkpointing": True},
    "trl-precomputed": BY_TWO | EAGER | {"precompute_ref_log_probs": True},
}


def as_messages(row: Row) -> Row:
    """Turn a row in Alpaca's layout into TRL's."""
    prompt = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
    answers = {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
    return {"prompt": [{"role": "user", "content": prompt}]} | answers


def preferences(network: Any, tokenizer: Any, rows: list[Row]) -> list[float]:
    """For each pair, log p(chosen) - log p(rejected)."""

    def log_prob(row: Row, side: str) -> float:
        return -float(answer_nats(network, tokenizer, row["prompt"], row[side]).sum())

    return [log_prob(row, "chosen") - log_prob(row, "rejected") for row in rows]


def main(argv: list[str] | None = None) -> None:
    variants = {name: settings | {"beta": BETA} for name, settings in TRL.items()}
    job = Job("dpo", LR, {"objective.beta": BETA}, "DPO", variants, lambda row: row, preferences)
    parser = job.parser(__doc__, ["trl-eager", "trl-one-by-one", "trl-batched", *OURS])
    parser.add_argument("--path", type=Path, default=POLITE, help="a JSON list: instruction, input, chosen, rejected")
    parser.add_argument("--pairs", type=int, default=64)
    options = parser.parse_args(argv)
    if options.work_in:
        job.work(options)
        return
    if not options.path.is_file():
        print(f"Skipped, as there is no {options.path}: pass --path, a file of pairs in Alpaca's layout")
        return

    # We leave out a pair of equal answers, and TRL does not.
    rows = json.loads(options.path.read_text(encoding="utf-8"))
    rows = [as_messages(row) for row in rows if row["chosen"] != row["rejected"]]
    if len(rows) < options.pairs + options.held_out:
        parser.error(f"{options.path} has only {len(rows)} pairs")
    held_out = rows[-options.held_out :]
    results = job.run_all(options, rows[: options.pairs], held_out)

    from transformers import AutoModelForCausalLM, AutoTokenizer

    untuned = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    reference = preferences(untuned, AutoTokenizer.from_pretrained(options.model), held_out)
    scores = {
        "Held-out loss": lambda tuned: f"{np.logaddexp(0, -BETA * np.subtract(tuned, reference)).mean():.4f}",
        "Accuracy": lambda tuned: f"{np.greater(tuned, reference).mean():.2f}",
    }
    show(results, "Pairs", options.pairs, scores)


if __name__ == "__main__":
    main()
