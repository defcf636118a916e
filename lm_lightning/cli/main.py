"""The LightningCLI behind `fit`, `validate` and `test`."""

import json
import logging
import tempfile
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lm_lightning import checkpoint, data, storage
from lm_lightning.cli import COMMANDS, building, options, sizing
from lm_lightning.cli.outputs import check_output
from lm_lightning.data import state
from lm_lightning.data.leaks import check_held_out
from lm_lightning.errors import UserError, require
from lm_lightning.training.dry_run import dry_run
from lm_lightning.training.evaluate import evaluate
from lm_lightning.training.run.folder import RunFolder

NO_WEIGHTS = "pass --ckpt_path, or --config configs/pretrained.yaml for a Hugging Face model"


class CLI(LightningCLI):
    """Parses the options. `building` makes the objects, because a model needs its corpus's tokenizer first."""

    def __init__(self, command: str, argv: list[str]) -> None:
        self.command = command
        self.argv = argv
        self.typed = options.flags(argv)
        super().__init__(
            args=argv,
            run=False,
            parser_class=options.Parser,
            parser_kwargs={"prog": f"lm-lightning {command}", "description": COMMANDS[command][1]},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        pass

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        options.add_run_arguments(parser)
        building.add_trained_text_option(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = options.parse(parser, args)
        logging.getLogger("lightning.fabric").setLevel(logging.WARNING)  # it would print the seed

    def instantiate_classes(self) -> None:
        pass


class FitCLI(CLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        purpose = "A checkpoint or run folder to resume or branch from, instead of this run folder's last.ckpt."
        parser.add_argument("--ckpt_path", type=str | None, help=purpose)
        purpose = "Print the plan, and the memory and time that a few real steps suggest. Nothing is kept."
        parser.add_argument("--dry_run", action="store_true", help=purpose)

    def execute(self) -> None:
        config = self.config
        is_dry, allow = config.pop("dry_run"), config.pop("allow_trained_text")
        with ExitStack() as cleanup:
            if is_dry:
                config["trainer.logger"] = False
                config.run_dir = config["trainer.default_root_dir"] = cleanup.enter_context(
                    tempfile.TemporaryDirectory()
                )
            if steps := int(config.trainer.fast_dev_run):  # as in Lightning: a few batches, and nothing is kept
                short = {"trainer.max_steps": steps, "trainer.limit_val_batches": steps, "trainer.logger": None}
                for name, value in (options.BUDGETS | short | {"trainer.fast_dev_run": False}).items():
                    config[name] = value
                config.run_dir = cleanup.enter_context(tempfile.TemporaryDirectory())
            if config.run_dir is None:
                names = options.config_files(self.argv)
                name = Path(names[0]).stem if names else "run"
                name += f"-{sizing.label(config.size)}" if "size" in self.typed and config.size else ""
                config.run_dir = str(Path("runs", f"{name}-{building.build_corpus(config).name}"))
            folder = RunFolder(config.run_dir)
            cleanup.callback(folder.unlock)
            run = building.build_run(self.parser, config, folder, self.typed, allow_trained_text=allow)
            if is_dry:
                dry_run(run)
            else:
                run.fit()


class ScoreCLI(CLI):
    """`validate` and `test`."""

    saved: dict[str, Any] | None = None  # the checkpoint
    named_class: str | None = None  # the checkpoint's class, if --model names it

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint or run folder to score.")
        parser.add_argument("--output", type=str | None, help="A JSON file for the results.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Unless the options choose a corpus, the checkpoint's own corpus is put before them."""
        words = options.split_flags(args)
        self.uses_own_corpus = False
        if path := dict(pairwise(words)).get("--ckpt_path"):
            for name in self.typed:
                require(not name.startswith("model."), f"--{name} cannot change a checkpoint's model: leave it out")
            self.saved = storage.read_checkpoint(path)
            if "--model" in words[:-1]:  # only a name: the class's arguments are in the checkpoint
                at = words.index("--model")
                self.named_class, args = words[at + 1], words[:at] + words[at + 2 :]
            self.uses_own_corpus = "data" not in self.typed.union(*map(options.config_keys, options.config_files(args)))
            if self.uses_own_corpus:
                args = [*_own_corpus(self.saved, path), *args]
        super().parse_arguments(parser, args)

    def execute(self) -> None:
        model, corpus, trained_share = self._from_checkpoint() if self.config.ckpt_path else self._pretrained()
        check_output(self.config.output, "scores", corpus.text.local_files())
        trainer_options = building.trainer_options(self.parser, self.config)
        evaluate(self.command, model, corpus, trainer_options, self.config.output, trained_share)

    def _pretrained(self) -> tuple[Any, data.Corpus, None]:
        require(self.config.get("model"), f"there are no weights to score: {NO_WEIGHTS}")
        cls = checkpoint.import_class(self.config.model.class_path)
        require(cls.has_weights, f"a fresh {cls.__name__} has no weights to score: {NO_WEIGHTS}")
        corpus = building.build_corpus(self.config)
        model = building.build_model(self.config, corpus, stage=self.command)
        require(model.has_weights, f"this {cls.__name__} has only fresh weights to score: {NO_WEIGHTS}")
        return model, corpus, None

    def _from_checkpoint(self) -> tuple[Any, data.Corpus, float | None]:
        config, path = self.config, self.config.ckpt_path
        saved, self.saved = self.saved or storage.read_checkpoint(path), None
        stored_class = saved[storage.KEY]["class_path"]
        named_class = self.named_class or (stored_class if config.get("model.class_path") == stored_class else None)
        model = checkpoint.restore(saved, path, named_class)
        if model.tokenizer is None:
            raise UserError(f"{path} has no tokenizer, so it cannot score text")
        model.objective = building.build_objective(config)
        corpus = building.build_corpus(config)
        if self.uses_own_corpus and self.typed.isdisjoint({"data.path", "data.revision", "data.sources"}):
            corpus.pin(saved[type(corpus).__qualname__])  # a later revision may hold out what was trained on
        else:
            _follow_rules_of_run(corpus, state.find(saved))
        corpus.adopt(model.tokenizer, model.seq_len)
        split: Any = "test" if self.command == "test" else "validation"
        corpus.check(self.command)
        model.check_window(corpus.seq_len)
        return model, corpus, check_held_out(corpus, split, state.trained_text(saved), allow=config.allow_trained_text)


def _follow_rules_of_run(corpus: data.Corpus, saved: dict[str, Any] | None) -> None:
    """Read the run's own files under the run's rules, so that the same text is held out."""
    if saved and saved["version"] != corpus.rules:
        revisions = {source["revision"] for source in state.text_sources(saved)}
        if any(collection.version in revisions for collection in corpus.collections):
            corpus.pin({"version": saved["version"], "sources": []})


def _own_corpus(saved: dict[str, Any], path: str) -> list[str]:
    """The flags for the corpus that a checkpoint was trained on. A checkpoint may name only this package's classes."""
    spec = saved.get(storage.RUN, {}).get("config", {}).get("data") or {"class_path": ""}
    name = spec["class_path"].rpartition(".")[2]
    require(
        spec["class_path"].startswith("lm_lightning.data.") and name in data.__all__,
        f"choose the corpus to score {path} on, for example with --config configs/data/wikitext.yaml",
    )
    arguments = {key: value for key, value in spec["init_args"].items() if key not in ("cache_dir", "num_workers")}
    return ["--data", json.dumps({"class_path": f"lm_lightning.data.{name}", "init_args": arguments})]


def main(command: str, argv: list[str]) -> None:
    (FitCLI if command == "fit" else ScoreCLI)(command, argv).execute()
