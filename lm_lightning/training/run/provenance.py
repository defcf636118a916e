"""Which code trained a run: the versions, the git commit and the digests of its source."""

import importlib.metadata
import logging
import platform
import subprocess
import sys
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import lightning as L

from lm_lightning.data import Corpus
from lm_lightning.data.cache import digest
from lm_lightning.models import LanguageModel
from lm_lightning.step.weights import import_class
from lm_lightning.storage import RUN
from lm_lightning.training.run.source import LIBRARIES, SECTIONS, is_installed, source_digests

log = logging.getLogger(__name__)


class Provenance(L.Callback):
    """Records in every checkpoint which code trained it. A resume after an edit adds a second record."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.current = source_digests(config) | _versions() | _commit(config)
        self.earlier: dict[int, dict[str, Any]] = {}  # the history in the checkpoint that the run resumes from
        self.first_step = 0

    @property
    def previous(self) -> dict[str, Any]:
        return self.earlier[max(self.earlier)] if self.earlier else {}

    def history(self, step: int) -> dict[int, dict[str, Any]]:
        """The records, keyed by the step at which each code took over. Code that has taken no step is left out."""
        if step == self.first_step or self.current == self.previous:
            return self.earlier
        return self.earlier | {self.first_step: self.current}

    def results(self, step: int) -> dict[str, Any]:
        """For result.json. A value that changed is written "OLD then NEW", so `compare` matches it with neither."""
        records = self.history(step).values() or [self.current]
        results = {}
        for name in self.current:
            values = [value for value, _ in groupby(record.get(name, "unknown") for record in records)]
            results[name] = values[0] if len(values) == 1 else " then ".join(map(str, values))
        return results

    def on_save_checkpoint(self, trainer: L.Trainer, model: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(RUN, {})["code"] = self.history(trainer.global_step)

    def on_load_checkpoint(self, trainer: L.Trainer, model: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        self.first_step = step = checkpoint["global_step"]
        self.earlier = checkpoint[RUN].get("code", {0: {}})  # with no record, the code so far is unknown
        before, now = self.previous, self.current
        edits = [f"{key} was {before[key]} and is {now[key]}" for key in SECTIONS if before and before[key] != now[key]]
        if edits and trainer.is_global_zero:
            log.warning(f"The source has changed since step {step:,} ({', '.join(edits)}): further steps mix the two.")


def input_digests(model: LanguageModel, corpus: Corpus) -> dict[str, str]:
    """Digests of the files that a run reads. They do not depend on the seed."""
    identity = corpus.identity()
    text = digest([source["revision"] for source in identity["sources"]], identity.get("validation_sets"))
    return {"input/text": text[:12], "input/objective": str(model.objective.fingerprint())[:12]}


def _versions() -> dict[str, str]:
    versions = {"version/python": platform.python_version()}
    for name in ("lm_lightning", *LIBRARIES):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[f"version/{name}"] = importlib.metadata.version(name)
    return versions


def _commit(config: dict[str, Any]) -> dict[str, Any]:
    """The state of the repository that holds the model's file. For an installed model, that of the working folder."""
    file = vars(sys.modules[import_class(config["model"]["class_path"]).__module__]).get("__file__")
    folder = Path(file).parent if file and not is_installed(file) else None

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", *words]
        return subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout.decode(errors="replace")

    try:
        commit, changes = git("rev-parse", "HEAD"), git("status", "--porcelain", "--untracked-files=no")
    except (OSError, subprocess.CalledProcessError):  # there is no git, or no repository
        return {"git/commit": None, "git/dirty": None}
    return {"git/commit": commit.strip(), "git/dirty": bool(changes)}
