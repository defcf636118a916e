"""`validate` and `test`: score a split, and say exactly what was scored."""

from typing import Any

from lm_lightning.data import Corpus
from lm_lightning.models import LanguageModel
from lm_lightning.training import console
from lm_lightning.training.folder import write_results
from lm_lightning.training.loggers import run_loggers
from lm_lightning.training.trainer import build_trainer


def evaluate(command: str, model: LanguageModel, corpus: Corpus, options: dict[str, Any], output: str | None) -> None:
    """Scores in float32 unless another precision was asked for."""
    trainer = build_trainer(options, [])
    trainer.callbacks.append(console.Progress(options["enable_progress_bar"] is not False))  # type: ignore[attr-defined]
    prefix = "test" if command == "test" else "val"
    if trainer.is_global_zero:
        console.show(Model=console.describe_model(model), Device=console.describe_devices(trainer))
    results = None
    try:
        getattr(trainer, command)(model, datamodule=corpus, verbose=False)
        results = {key: value for key, value in model.results.items() if "/position/" not in key}
        results |= corpus.report("test" if command == "test" else "validation")
    finally:
        for logger in run_loggers(trainer):
            logger.close(results)
    if trainer.is_global_zero:
        _show(results, prefix, corpus.source_names, partial=options[f"limit_{prefix}_batches"] not in (None, 1.0))
        if output:
            write_results(output, results)


def _show(results: dict[str, Any], prefix: str, sources: list[str], partial: bool) -> None:
    scored = f"{results[f'{prefix}/tokens']:,} tokens, {results[f'{prefix}/bytes']:,} bytes"
    console.show(
        Corpus="{corpus}, {split} split, protocol {protocol}, window {window}, stride {stride}".format(**results),
        Scored=scored + (f" (only a part: --trainer.limit_{prefix}_batches is set)" if partial else ""),
    )
    if spelled := results["spelled_bytes"]:
        console.show(Spelled=f"{spelled:,} bytes of the split are outside the reduced vocabulary, and were spelled out")
    for name in sources if len(sources) > 1 else ():
        console.show(Source=f"{name}: {console.describe_scores(results, f'{prefix}/{name}')}")
    console.show(Result=console.describe_scores(results, prefix))
