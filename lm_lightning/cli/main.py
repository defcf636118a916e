"""The LightningCLI: `fit`, `validate` and `test`."""

import gc
import json
import logging
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lm_lightning import checkpoint, data, storage
from lm_lightning.__main__ import COMMANDS
from lm_lightning.cli import building, options
from lm_lightning.errors import UserError, require
from lm_lightning.training import resume
from lm_lightning.training.evaluate import evaluate
from lm_lightning.training.fit import Fit, SmallerBatch, training_trainer
from lm_lightning.training.folder import RunFolder

log = logging.getLogger(__name__)


class CLI(LightningCLI):
    """Parses only. The model is built later, once the corpus or a checkpoint has given it a tokenizer."""

    def __init__(self, command: str, argv: list[str]) -> None:
        self.command, self.argv, self.typed = command, argv, options.flags(argv)
        self.named_class: str | None = None
        self.saved: dict[str, Any] | None = None
        super().__init__(
            args=argv,
            run=False,
            parser_class=options.Parser,
            parser_kwargs={"prog": f"lm-lightning {command}", "description": COMMANDS[command]},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def _add_arguments(self, parser: LightningArgumentParser) -> None:
        options.add_run_arguments(parser)
        purpose = "to go on from, instead of the run folder's last.ckpt" if self.command == "fit" else "to score"
        parser.add_argument("--ckpt_path", type=str | None, help=f"The checkpoint {purpose}.")
        if self.command != "fit":
            parser.add_argument("--output", type=str | None, help="A JSON file for the results.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        words = options.split_flags(args)
        if self.command != "fit" and (path := dict(pairwise(words)).get("--ckpt_path")):
            for name in self.typed:
                require(not name.startswith("model."), f"--{name} cannot change a checkpoint's model: leave it out")
            self.saved = storage.read_checkpoint(path)
            if "--model" in words[:-1]:  # only a name: the class's arguments are in the checkpoint
                at = words.index("--model")
                self.named_class, args = words[at + 1], words[:at] + words[at + 2 :]
            self.own_corpus = "data" not in self.typed.union(*map(options.config_keys, options.config_files(args)))
            if self.own_corpus:
                args = [*_own_corpus(self.saved, path), *args]
        self.config = options.parse(parser, args)

    def _set_seed(self) -> None:
        require(0 <= self.config.seed_everything < 2**32, "--seed_everything must be from 0 to 4294967295")

    def instantiate_classes(self) -> None:
        pass

    def trainer_options(self) -> dict[str, Any]:
        config = self.config.clone()
        config.model = config.data = None
        return dict(vars(self.parser.instantiate(config).trainer))

    def fit(self) -> None:
        config = self.config
        if steps := int(config.trainer.fast_dev_run):  # Lightning's meaning: a few batches, and nothing kept
            scratch = tempfile.TemporaryDirectory()
            for name, value in (
                options.BUDGETS | {"trainer.max_steps": steps, "trainer.limit_val_batches": steps}
            ).items():
                config[name] = value
            config.run_dir, config.trainer.fast_dev_run, config.trainer.logger = scratch.name, False, None
        if config.run_dir is None:
            names = options.config_files(self.argv)
            name = Path(names[0]).stem if names else "run"
            config.run_dir = str(Path("runs", f"{name}-{building.build_corpus(config).name}"))
        folder = RunFolder(config.run_dir)
        try:
            while smaller := self._attempt(folder):
                for name, value in smaller.items():
                    config[name.replace("data.", "data.init_args.")] = value
                gc.collect()
                torch.cuda.empty_cache()
        finally:
            folder.unlock()

    def _attempt(self, folder: RunFolder) -> dict[str, int] | None:
        """Train to the end, or return the options to change for the next try."""
        config = self.config
        settings = building.build_settings(config)
        corpus, trainer_options = building.build_corpus(config), self.trainer_options()
        trainer = training_trainer(trainer_options)
        if trainer.is_global_zero and folder.path.exists():  # a new folder is made only once all else is in order
            folder.lock()
        start = resume.find_start(folder, config.ckpt_path)
        origin = start.checkpoint[storage.KEY] if start else None
        if init_from := config.get("model.init_args.init_from"):
            origin = origin or storage.read_checkpoint(init_from)[storage.KEY]
            building.inherit_architecture(config, origin, self.typed)
        plain = yaml.safe_load(self.parser.dump(config, skip_unset=False, skip_validation=True))
        del plain["ckpt_path"]  # in config.yaml, it would undo a --ckpt_path given before that file
        if start:
            resume.require_same_run(start, plain, corpus.FREE_ON_RESUME)
            corpus.pin(start.checkpoint[type(corpus).__qualname__])
        model = building.build_model(config, corpus, origin)
        if start:
            corpus.load_state_dict(start.checkpoint[type(corpus).__qualname__])
        try:
            Fit(trainer, model, corpus, folder, start, settings, trainer_options, plain).run()
        except SmallerBatch as retry:
            log.warning(str(retry))
            return retry.changes
        return None

    def evaluate(self) -> None:
        output, path = self.config.output, self.config.ckpt_path
        require(not (output and Path(output).is_dir()), f"--output {output} is a folder: name a JSON file")
        if path is None:
            weights = "pass --ckpt_path, or --config configs/pretrained.yaml for a Hugging Face model"
            require(self.config.get("model"), f"there are no weights to score: {weights}")
            cls = checkpoint.import_class(self.config.model.class_path)
            require(cls.has_weights, f"a fresh {cls.__name__} has no weights to score: {weights}")
            corpus = building.build_corpus(self.config)
            model = building.build_model(self.config, corpus, stage=self.command)
            require(model.has_weights, f"this {cls.__name__} has only fresh weights to score: {weights}")
        else:
            saved, self.saved = self.saved or storage.read_checkpoint(path), None
            model = checkpoint.restore(saved, path, self._class_for(saved[storage.KEY]["class_path"]))
            if model.tokenizer is None:
                raise UserError(f"{path} has no tokenizer, so it cannot score text")
            corpus = building.build_corpus(self.config)
            if self.own_corpus and self.typed.isdisjoint({"data.path", "data.revision", "data.sources"}):
                corpus.pin(saved[type(corpus).__qualname__])  # a later revision may hold out what was trained on
            del saved
            corpus.adopt(model.tokenizer, model.seq_len)
            model.check_window(corpus.seq_len)
            corpus.check(self.command)
        evaluate(self.command, model, corpus, self.trainer_options(), output)

    def _class_for(self, stored: str) -> str | None:
        """The class that the user named for a checkpoint, with --model or in a config."""
        return self.named_class or (stored if self.config.get("model.class_path") == stored else None)


def _own_corpus(saved: dict[str, Any], path: str) -> list[str]:
    """The flags for the corpus that a checkpoint was trained on, if that is one of this package's."""
    spec = saved.get(resume.RUN, {}).get("config", {}).get("data", {"class_path": ""})
    name = spec["class_path"].rpartition(".")[2]
    require(
        spec["class_path"].startswith("lm_lightning.data.") and name in data.__all__,
        f"choose the corpus to score {path} on, for example with --config configs/data/wikitext.yaml",
    )
    arguments = {key: value for key, value in spec["init_args"].items() if key not in ("cache_dir", "num_workers")}
    return ["--data", json.dumps({"class_path": f"lm_lightning.data.{name}", "init_args": arguments})]


def main(command: str, argv: list[str]) -> None:
    cli = CLI(command, argv)
    cli.fit() if command == "fit" else cli.evaluate()
