"""`fit`: parse the options, build everything that they describe, and train."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import yaml
from jsonargparse import Namespace
from lightning.pytorch.strategies import ModelParallelStrategy

from lm_lightning.cli import building, options, sizing
from lm_lightning.data import leaks, state
from lm_lightning.errors import require
from lm_lightning.migrate import run_precision
from lm_lightning.models.base import PRECISION_WARNINGS
from lm_lightning.training.dry_run import dry_run
from lm_lightning.training.fit import Run
from lm_lightning.training.run.folder import RunFolder
from lm_lightning.training.run.plan import BUDGETS, make_plan
from lm_lightning.training.run.provenance import Provenance
from lm_lightning.training.run.resume import find_start, require_same_run
from lm_lightning.training.trainer import keep_precision, replace_optimizer, training_trainer


def main(argv: list[str]) -> None:
    parser = options.run_parser("fit")
    purpose = "A checkpoint or run folder to resume or branch from, instead of this run folder's last.ckpt."
    parser.add_argument("--ckpt_path", type=str | None, help=purpose)
    purpose = "Print the plan, and the memory and time that a few real steps suggest. Nothing is kept."
    parser.add_argument("--dry_run", action="store_true", help=purpose)
    config = options.parse(parser, argv)

    with ExitStack() as cleanup:
        if config.dry_run or config.trainer.fast_dev_run:
            _make_temporary(config, cleanup.enter_context(tempfile.TemporaryDirectory()))
        if config.run_dir is None:
            config.run_dir = _default_run_dir(config)
        folder = RunFolder(config.run_dir)
        cleanup.callback(folder.unlock)
        run = build_run(parser, config, folder)
        if config.dry_run:
            dry_run(run)
        else:
            run.fit()


def _make_temporary(config: Namespace, folder: str) -> None:
    """Keep nothing of this run. As in Lightning, `fast_dev_run` also cuts it to a few batches."""
    config.run_dir = config.trainer.default_root_dir = folder
    config.trainer.logger = False if config.dry_run else None
    if steps := int(config.trainer.fast_dev_run):
        for name, unset in BUDGETS.items():
            config[name] = unset
        config.trainer.max_steps = config.trainer.limit_val_batches = steps
        config.trainer.fast_dev_run = False


def _default_run_dir(config: Namespace) -> str:
    """runs/CONFIG-CORPUS, or runs/CONFIG-SIZE-CORPUS if a flag gives the size."""
    parts = [Path(str(config.config[0])).stem if config.config else "run"]
    if config.size and "size" in config.command_line.flags:
        parts.append(sizing.label(config.size))
    parts.append(building.build_corpus(config).text.name)
    return str(Path("runs", "-".join(parts)))


def build_run(parser: options.Parser, config: Namespace, folder: RunFolder) -> Run:
    """Build the trainer, find the checkpoint to resume from, then build the corpus, the model and the plan.

    Nothing is written until all of them have been checked.
    """
    settings = building.build_settings(config)
    corpus = building.build_corpus(config)
    trainer_options = building.trainer_options(parser, config)
    trainer = training_trainer(trainer_options, folder)
    if trainer.is_global_zero and folder.path.exists():
        folder.lock()

    start = find_start(folder, config.ckpt_path)
    require(start or trainer.precision != "16-true", PRECISION_WARNINGS["16-true"])
    builder = building.ModelBuilder(config, start.checkpoint if start else None)
    stored = yaml.safe_load(parser.dump(config, skip_unset=False, skip_validation=True))
    for name in ("ckpt_path", "dry_run", "allow_trained_text"):  # these describe one command, and not the run
        del stored[name]
    stored["size"] = None  # the options that it set are stored instead, so the run does not depend on the rule
    provenance = Provenance(stored)  # now, because the files may be edited while the corpus is being prepared

    precision: str = trainer.precision
    if start:
        start.run = run_precision(start.run, trainer.strategy.root_device.type, precision)
        require_same_run(start, stored, corpus)
        precision = keep_precision(trainer, trainer_options, start.run["precision"])
        position = state.find(start.checkpoint) or {}  # a branch may have a corpus of another class
        corpus.bookmark.pin(position)
    model = builder.build(corpus)
    if start and start.is_branch:
        start.has_new_data = corpus.bookmark.branch(position)
    elif start:
        corpus.load_state_dict(position)  # refuses a changed text

    trained_share = None
    if trainer.limit_val_batches:
        # A run that has started on this text goes on, and its scores are marked.
        allow = config.allow_trained_text or bool(start and not start.has_new_data)
        trained_share = leaks.check_held_out(corpus, "validation", corpus.bookmark.trained_text, allow=allow)
    require(
        not (isinstance(trainer.strategy, ModelParallelStrategy) and model.optim.name == "adamw8bit"),
        "8-bit AdamW cannot be sharded: use configs/trainer/ddp.yaml, or another --model.optim.name",
    )
    if stored.get("optimizer") or stored.get("lr_scheduler"):
        replace_optimizer(model, stored.get("optimizer"), stored.get("lr_scheduler"))
    done = (start.step, start.run["spent"]["tokens"]) if start else (0, 0)
    plan = make_plan(settings, trainer_options, corpus, trainer.world_size, *done)
    require(
        not (start and start.has_new_data) or plan.steps > done[0],
        f"the branch has nothing to train on: its budget includes the parent's {done[1]:,} tokens, so raise it",
    )
    return Run(trainer, model, corpus, folder, settings, plan, stored, start, precision, trained_share, provenance)
