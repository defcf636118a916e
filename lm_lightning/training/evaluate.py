"""`validate` and `test`: score a split, and say exactly what was scored."""

import math
from typing import Any

from lm_lightning.data import Corpus
from lm_lightning.errors import require
from lm_lightning.models import LanguageModel
from lm_lightning.training import console
from lm_lightning.training.loggers import run_loggers
from lm_lightning.training.run.folder import write_results
from lm_lightning.training.trainer import build_trainer, explaining_options


def split_facts(corpus: Corpus, prefix: str) -> dict[str, Any]:
    """The corpus's report on a split. The two facts that qualify a score get the score's prefix, `val` or `test`."""
    facts = corpus.report("test" if prefix == "test" else "validation")
    return facts | {f"{prefix}/{name}": facts.pop(name) for name in ("partial", "xz_bpb")}


def evaluate(
    command: str,
    model: LanguageModel,
    corpus: Corpus,
    options: dict[str, Any],
    output: str | None,
    trained_share: float | None = None,
) -> None:
    """Score in float32, unless `options` name another precision. `trained_share` is the part that was trained on."""
    prefix = "test" if command == "test" else "val"
    require(options[f"limit_{prefix}_batches"] != 0, f"--trainer.limit_{prefix}_batches 0 leaves nothing to score")
    trainer = build_trainer(options, [])
    if trainer.is_global_zero:
        console.show(Model=console.describe_model(model), Device=console.describe_devices(trainer))
    results: dict[str, Any] | None = None
    try:
        with explaining_options():
            getattr(trainer, command)(model, datamodule=corpus, verbose=False)
        results = {key: value for key, value in model.results.items() if "/position/" not in key}
        results |= split_facts(corpus, prefix) | {"trained_share": trained_share}
    finally:
        for logger in run_loggers(trainer):
            logger.close(results)
    if trainer.is_global_zero:
        _show(results, prefix, corpus.source_names)
        if output:
            write_results(output, results)
    require(math.isfinite(results[f"{prefix}/loss"]), "the loss is not finite: these weights have diverged")


def _show(results: dict[str, Any], prefix: str, sources: list[str]) -> None:
    console.show(
        Corpus="{corpus}, {split} split, protocol {protocol}, window {window}, stride {stride}".format(**results),
        Scored=f"{results[f'{prefix}/tokens']:,} tokens, {results[f'{prefix}/bytes']:,} bytes",
    )
    if spelled := results["spelled_bytes"]:
        console.show(Spelled=f"{spelled:,} bytes of the split are outside the reduced vocabulary, and were spelled out")
    for name in sources if len(sources) > 1 else ():
        console.show(Source=f"{name}: {console.describe_scores(results, f'{prefix}/{name}')}")
    console.show(Result=console.describe_scores(results, prefix))
