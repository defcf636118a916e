"""What a person sees while a run goes: a header, progress, validation scores and a summary."""

import shlex
import sys
import textwrap
import time
from collections.abc import Mapping
from typing import Any

import lightning as L
from tqdm import tqdm

from lm_lightning.data import Corpus
from lm_lightning.errors import printable
from lm_lightning.models import LanguageModel
from lm_lightning.training import hardware
from lm_lightning.training.folder import RunFolder
from lm_lightning.training.plan import ENDLESS, Plan

LINE_SECONDS = 20  # between progress lines in a log file


def short(number: float) -> str:
    for limit, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= limit * 0.9995:
            return f"{number / limit:.3g}{unit}"
    return f"{number:.0f}"


def show(**rows: str) -> None:
    for label, text in rows.items():
        print(f"{label:<9} {text}", flush=True)


def describe_model(model: LanguageModel) -> str:
    counts = model.parameter_counts()
    active = f", {short(counts['active'])} active" if counts["active"] != counts["total"] else ""
    sizes = f"{short(counts['total'])} parameters ({short(counts['non_embedding'])} non-embedding{active})"
    return f"{type(model).__name__}, {sizes}, {short(model.flops_per_token())} FLOPs a token"


def describe_devices(trainer: L.Trainer) -> str:
    count = f"{trainer.world_size} x " if trainer.world_size > 1 else ""
    return f"{count}{hardware.device_name(trainer.strategy.root_device)}, precision {trainer.precision}"


def describe_scores(results: Mapping[str, Any], prefix: str) -> str:
    loss, ppl, bpb = (results[f"{prefix}/{name}"] for name in ("loss", "ppl", "bpb"))
    return f"loss {loss:.4f}, PPL {ppl:.2f}, BPB {bpb:.4f}"


def show_header(trainer: L.Trainer, model: LanguageModel, corpus: Corpus, plan: Plan, run: str) -> None:
    batch = f"{plan.global_batch} x {plan.seq_len} tokens"
    batch += f" ({plan.accumulation} micro-batches)" if plan.accumulation > 1 else ""
    length = f"{plan.steps:,} steps of {batch}: {short(plan.steps * plan.step_tokens)} tokens"
    show(
        Model=describe_model(model),
        Corpus=corpus.summary(),
        Budget=length if plan.steps < ENDLESS else f"timed, in steps of {batch}",
        Device=describe_devices(trainer),
        Run=run,
    )


def show_summary(
    results: Mapping[str, Any], folder: RunFolder, sample: tuple[str, str] | None, model_flag: str
) -> None:
    if sample:
        show(Sample=textwrap.indent(printable("".join(sample)), " " * 10).strip())
    took = tqdm.format_interval(results["perf/train_seconds"])
    trained = f"{results['step']:,} steps, {short(results['train/tokens'])} tokens in {took}"
    trained += f" ({short(results['perf/tokens_per_s'])} tokens/s)"
    if skipped := results.get("train/skipped_steps"):
        trained += f"; {skipped} steps were skipped for a gradient that was not finite"
    show(Trained=trained)
    best = folder.last
    if "val/bpb" in results:
        note = ""
        if results.get("best/step", results["step"]) != results["step"]:
            note, best = f"; best BPB {results['best/val/bpb']:.4f} at step {results['best/step']:,}", folder.best
        show(Result=f"validation {describe_scores(results, 'val')}{note}")
    path = shlex.quote(str(best)) + model_flag
    show(Next=f'python -m lm_lightning generate --ckpt_path {path} --prompt "The"')
    show(**{"": f"python -m lm_lightning validate --config configs/data/wikitext.yaml --ckpt_path {path}"})


class Progress(L.Callback):
    """A bar on a terminal; in a log file, a line now and then."""

    def __init__(self, enabled: bool) -> None:
        self.enabled, self.live = enabled, enabled and sys.stderr.isatty()
        self._bar: tqdm | None = None
        self._scoring: tqdm | None = None

    def on_train_batch_start(self, trainer: L.Trainer, model: Any, *_: Any) -> None:
        if self._bar is None and trainer.is_global_zero and self.enabled:
            layout = "{percentage:3.0f}% {bar} step {n_fmt}/{total_fmt}{postfix}, {remaining} left"
            self._first, self._start = trainer.global_step, time.monotonic()
            self._shown = self._start - LINE_SECONDS / 2
            self._bar = tqdm(initial=self._first, total=model.total_steps, bar_format=layout, **self._options())

    def on_train_batch_end(self, trainer: L.Trainer, model: Any, *_: Any) -> None:
        if self._bar is None:
            return
        results, step, now = model.results, trainer.global_step, time.monotonic()
        status = ""
        if "train/loss" in results and "perf/tokens_per_s" in results:
            speed = short(results["perf/tokens_per_s"])
            status = f"loss {results['train/loss']:.3f}, lr {results['lr']:.2e}, {speed} tokens/s"
        if self.live:
            self._bar.total = model.total_steps
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(step - self._bar.n)
        elif now - self._shown > LINE_SECONDS and step > self._first:
            left = tqdm.format_interval((model.total_steps - step) * (now - self._start) / (step - self._first))
            print(", ".join(filter(None, [f"step {step}/{model.total_steps}", status, f"{left} left"])), flush=True)
            self._shown = now

    def on_validation_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            batches = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
            total = sum(batches) if isinstance(batches, list) else batches
            self._scoring = tqdm(desc="scoring", total=total, unit="batch", **self._options())
            self._shown = time.monotonic()

    def on_validation_batch_end(
        self, trainer: L.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._scoring is None:
            return
        self._scoring.update()
        if self.enabled and not self.live and time.monotonic() - self._shown > LINE_SECONDS:
            print(f"scoring, batch {batch_idx + 1}/{self._scoring.total}", flush=True)
            self._shown = time.monotonic()

    def on_validation_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        if self._scoring is not None:
            self._scoring.close()
        if trainer.is_global_zero and self.enabled and trainer.state.fn == "fit" and not trainer.sanity_checking:
            tqdm.write(f"step {trainer.global_step}: validation {describe_scores(pl_module.results, 'val')}")
            sys.stdout.flush()

    on_test_start, on_test_batch_end, on_test_end = on_validation_start, on_validation_batch_end, on_validation_end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        for bar in (self._scoring, self._bar):
            if bar is not None:
                bar.close()

    on_exception = on_train_end

    def _options(self) -> dict[str, Any]:
        return {"disable": not self.live, "leave": False, "dynamic_ncols": True}
