"""`validate` and `test`: score a split, and say exactly what was scored."""

import logging
import math
from typing import Any, cast

import lightning as L

from lm_lightning.data import Corpus, leaks
from lm_lightning.errors import require
from lm_lightning.models import LanguageModel
from lm_lightning.training import console
from lm_lightning.training.loggers import run_loggers
from lm_lightning.training.run.folder import write_results
from lm_lightning.training.trainer import build_trainer, explaining_options

log = logging.getLogger(__name__)


class MarkScores(L.Callback):
    """Adds `trained_share` to a run's results, and warns at the end if the validation text was trained on."""

    def __init__(self, share: float | None) -> None:
        self.share = share

    def teardown(self, trainer: L.Trainer, model: L.LightningModule, stage: str) -> None:
        cast(LanguageModel, model).results["trained_share"] = math.nan if self.share is None else self.share
        warning = leaks.mark(self.share)
        if warning and trainer.is_global_zero:
            log.warning(warning)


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
    if warning := leaks.mark(results["trained_share"]):
        log.warning(warning)
