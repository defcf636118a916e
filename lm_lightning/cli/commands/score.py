"""`validate` and `test`: score a split, and say exactly what was scored."""

import json
import logging
import math
from functools import partial
from typing import Any, Literal

from jsonargparse import Namespace
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lm_lightning import checkpoint, data, storage
from lm_lightning.cli import building, options
from lm_lightning.cli.outputs import check_output, local_files
from lm_lightning.data import Corpus, leaks, state
from lm_lightning.errors import UserError, explained, require
from lm_lightning.models import LanguageModel
from lm_lightning.training import console
from lm_lightning.training.loggers import run_loggers
from lm_lightning.training.run.folder import collect_results, split_report, write_results
from lm_lightning.training.trainer import REFUSED, build_trainer

log = logging.getLogger(__name__)

NO_WEIGHTS = "pass --ckpt_path, or --config configs/pretrained.yaml for a Hugging Face model"


def score(command: str, split: Literal["validation", "test"], prefix: str, argv: list[str]) -> None:
    """Score in float32, unless the options name another precision. `prefix` starts the names of the metrics."""
    parser = options.run_parser(command)
    parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint or run folder to score.")
    parser.add_argument("--output", type=str | None, help="A JSON file for the results.")
    config, saved = _parse(parser, argv)
    trained_share = None
    if saved:
        model, corpus = _from_checkpoint(config, saved, command)
        trained_share = leaks.check_held_out(corpus, split, state.trained_text(saved), allow=config.allow_trained_text)
        del saved  # it may hold a second copy of the weights
    else:
        model, corpus = _pretrained(config, command)
    check_output(config.output, "scores", local_files(corpus))
    limit = f"trainer.limit_{prefix}_batches"
    require(config[limit] != 0, f"--{limit} 0 leaves nothing to score")

    trainer = build_trainer(building.trainer_options(parser, config), [])
    if trainer.is_global_zero:
        console.show(Model=console.describe_model(model), Device=console.describe_devices(trainer))
    results = None
    try:
        with explained(REFUSED, MisconfigurationException):
            run = trainer.test if split == "test" else trainer.validate
            run(model, datamodule=corpus, verbose=False)
        report = split_report(corpus, split)
        results = collect_results(model.results, prefix, report, trained_share) | report
    finally:
        for logger in run_loggers(trainer):
            logger.close(results)
    if trainer.is_global_zero:
        _show(results, prefix, corpus, model.objective.monitor)
        if config.output:
            write_results(config.output, results)
    require(math.isfinite(results[f"{prefix}/loss"]), "the loss is not finite: these weights have diverged")


validate = partial(score, "validate", "validation", "val")
test = partial(score, "test", "test", "test")


def _parse(parser: options.Parser, argv: list[str]) -> tuple[Namespace, dict[str, Any] | None]:
    """Return the config and the checkpoint. Unless the options choose a corpus, the checkpoint's own is used."""
    given = options.CommandLine(argv)
    path = given.flags.get("ckpt_path")
    if not path:
        config = options.parse(parser, argv)
        return config, storage.read_checkpoint(config.ckpt_path) if config.ckpt_path else None

    for name in given.flags:
        require(not name.startswith("model."), f"--{name} cannot change a checkpoint's model: leave it out")
    saved = storage.read_checkpoint(path)
    own_corpus = [] if _chooses_corpus(given) else [f"--data={json.dumps(_own_corpus(saved, path))}"]
    config = options.parse(parser, own_corpus + given.words(without=("--model",)))
    config.command_line = given  # here --model only names a class, whose arguments are in the checkpoint
    return config, saved


def _chooses_corpus(given: options.CommandLine) -> bool:
    return "data" in given.flags or any(name.split(".")[0] == "data" for names in given.configs for name in names)


def _stored_corpus(saved: dict[str, Any]) -> dict[str, Any]:
    return saved.get(storage.RUN, {}).get("config", {}).get("data") or {"class_path": ""}


def _own_corpus(saved: dict[str, Any], path: str) -> dict[str, Any]:
    """The corpus that a checkpoint was trained on. A checkpoint may name only this package's classes."""
    spec = _stored_corpus(saved)
    name = spec["class_path"].rpartition(".")[2]
    require(name, f"choose the corpus to score {path} on, for example with --config configs/data/wikitext.yaml")
    require(
        spec["class_path"].startswith("lm_lightning.data.") and name in data.__all__,
        f"choose the corpus to score {path} on. A checkpoint never imports your code, so for its own "
        f"{spec['class_path']}, add --config with the config.yaml of its run folder",
    )
    arguments = {key: value for key, value in spec["init_args"].items() if key not in ("cache_dir", "num_workers")}
    return {"class_path": f"lm_lightning.data.{name}", "init_args": arguments}


def _pretrained(config: Namespace, stage: str) -> tuple[LanguageModel, Corpus]:
    require(config.get("model"), f"there are no weights to score: {NO_WEIGHTS}")
    cls = building.class_and_arguments(config, "model")[0]
    require(cls.has_weights, f"a fresh {cls.__name__} has no weights to score: {NO_WEIGHTS}")
    model, corpus = building.build(config, stage)
    require(model.has_weights, f"this {cls.__name__} has only fresh weights to score: {NO_WEIGHTS}")
    return model, corpus


def _from_checkpoint(config: Namespace, saved: dict[str, Any], stage: str) -> tuple[LanguageModel, Corpus]:
    named_class = config.command_line.flags.get("model")
    if not named_class and config.get("model.class_path") == saved[storage.KEY]["class_path"]:  # a config names it
        named_class = config.model.class_path
    objective = building.build_objective(config)
    objective.state = saved.get("objective_state", {})
    model = checkpoint.restore(saved, config.ckpt_path, named_class, merge=not objective.state)  # it may name adapters
    if model.tokenizer is None:
        raise UserError(f"{config.ckpt_path} has no tokenizer, so it cannot score text")
    corpus = building.build_corpus(config)
    model.objective = objective
    if _names_the_runs_text(config, saved):  # a later revision, or another split of it, may hold out trained text
        corpus.bookmark.pin(state.find(saved) or {})
    corpus.adopt(model.tokenizer, model.seq_len)
    corpus.check(stage)
    model.check_window(corpus.seq_len)
    return model, corpus


def _names_the_runs_text(config: Namespace, saved: dict[str, Any]) -> bool:
    """Whether the corpus is the checkpoint's own, by default or because the options repeat it."""

    def text(spec: dict[str, Any]) -> str:
        arguments = spec.get("init_args", {})
        named = [arguments.get(name) for name in ("path", "revision", "sources")]
        return json.dumps([spec["class_path"].rpartition(".")[2], named], default=str)

    return text(config.data.as_dict()) == text(_stored_corpus(saved))


def _show(results: dict[str, Any], prefix: str, corpus: Corpus, monitor: str | None) -> None:
    console.show(
        Corpus="{corpus}, {split} split, protocol {protocol}, window {window}, stride {stride}".format(**results),
        Scored=f"{results[f'{prefix}/tokens']:,} tokens, {results[f'{prefix}/bytes']:,} bytes",
    )
    if spelled := results["spelled_bytes"]:
        console.show(Spelled=f"{spelled:,} bytes of the split are outside the reduced vocabulary, and were spelled out")
    if len(corpus.source_names) > 1:
        for name in corpus.source_names:
            console.show(Source=f"{name}: {console.describe_scores(results, f'{prefix}/{name}')}")
    if prefix == "val":
        for name in corpus.validation_sets:
            console.show(Set=f"{name}: {console.describe_scores(results, f'val/{name}')}")
    scores = console.describe_scores(results, prefix)
    own = (monitor or "").removeprefix("val/")
    if own not in console.SCORES and f"{prefix}/{own}" in results:
        scores += f"; {prefix}/{own} {console.score_text(results[f'{prefix}/{own}'], 4)}"
    console.show(Result=scores)
    if warning := leaks.mark(results["trained_share"]):
        log.warning(warning)
