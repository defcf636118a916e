"""Weights & Biases: one W&B run for a run folder, however often the run is stopped."""

import csv
import json
import logging
import shlex
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.utilities import rank_zero_only

from lm_lightning import storage
from lm_lightning.errors import UserError, require
from lm_lightning.training.folder import RunFolder
from lm_lightning.training.loggers.base import RunLogger
from lm_lightning.training.loggers.wandb_file import last_row

log = logging.getLogger(__name__)

FORMAT = 1
X_AXIS = "train/tokens"
KEPT_SAMPLES = 100
INIT_SECONDS, FINISH_SECONDS = 30, 600


def login_problem() -> str | None:
    """Why W&B's server cannot be used, if it cannot. Never prompts."""
    import wandb

    settings = wandb.setup(wandb.Settings(silent=True)).settings
    if settings.mode in ("offline", "dryrun", "disabled"):
        return f"W&B is set to {settings.mode}"
    try:
        return None if wandb.login(prompt=False) else "there is no W&B key (`wandb login` stores one)"
    except wandb.Error as error:
        log.debug(error)
        return f"{settings.base_url} cannot be reached, or does not accept the key"


class WandbLogger(RunLogger):
    """Logs to Weights & Biases. Without a key or a network the run is kept offline, to be synced later.

    Args:
        project: The W&B project; $WANDB_PROJECT, else lm-lightning, if not given.
        entity: The user or team that owns the project; your default one if not given.
        name: The run's name; that of the run folder if not given.
        group: A name under which W&B groups runs.
        tags: Labels to filter runs by.
        offline: Write only to the run folder, for `wandb sync` to upload.
        checkpoints: Which checkpoints to upload as artifacts: none, each new best one, or all.
    """

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        offline: bool = False,
        checkpoints: Literal["none", "best", "all"] = "none",
    ) -> None:
        super().__init__()
        self._options: dict[str, Any] = dict(project=project, entity=entity, name=name, group=group, tags=tags)
        self._offline, self._checkpoints = offline, checkpoints
        self._marker: Path | None = None
        self._samples: list[list[Any]] = []
        self._row: dict[str, Any] = {}
        self._index = self._sent = self._sent_earlier = -1  # in W&B's own steps
        self._bpb: float | None = None

    @cached_property
    def _run(self) -> Any:
        """Started on first use. It is not called `experiment`, which Lightning would read on every rank."""
        import wandb

        problem = "as asked" if self._offline else login_problem()
        try:
            try:
                run = self._start(offline=bool(problem))
            except wandb.errors.CommError as error:
                run, problem = self._start(offline=True), f"the server did not take the run ({error})"
        except wandb.Error as error:
            raise UserError(f"W&B cannot start the run: {error}") from error
        if run.offline:
            log.info(f"Logging to W&B offline: {problem}. To upload the run: {_sync_command(run)}")
        elif not run.disabled:
            log.info(f"Logging to {run.url}")
        run.define_metric(X_AXIS)
        run.define_metric("*", step_metric=X_AXIS)
        return run

    def _start(self, *, offline: bool) -> Any:
        import wandb

        given = wandb.setup(wandb.Settings(silent=True)).settings  # the environment's, a sweep agent's among them
        options: dict[str, Any] = dict(self._options)
        options["project"] = options["project"] or given.project or "lm-lightning"
        if given.sweep_id:  # the agent has made the run
            options |= {"project": None, "entity": None, "id": None}
        settings = wandb.Settings(
            console="off", init_timeout=INIT_SECONDS, finish_timeout=FINISH_SECONDS, finish_timeout_raises=True
        )
        mode: Any = "offline" if offline and given.mode != "disabled" else None
        return wandb.init(**options, mode=mode, resume="allow", reinit="create_new", settings=settings)

    def open(self, folder: RunFolder, step: int, tokens: int) -> None:
        name = self._options["name"] or folder.path.resolve().name
        self._options |= {"id": folder.run_id, "name": name, "dir": folder.path.resolve(), "job_type": "fit"}
        self._marker, run = folder.path / "wandb.json", self._run
        self._id = folder.run_id
        if self._marker.exists():
            self._recall(self._marker)
        if run.offline:  # a kill loses the last seconds of what W&B was handed, so only its files can say what it has
            self._sent = max([self._sent, *map(last_row, folder.path.glob(f"wandb/*run-*/run-{run.id}.wandb"))])
        elif not run.disabled:
            self._sent = run.starting_step - 1
        self._sent_earlier = self._sent
        if step and not run.disabled:
            self._catch_up(folder.metrics, step)

    def _catch_up(self, metrics: Path, step: int) -> None:
        """Send the rows that W&B lacks and that training, which goes on after `step`, will not give again."""
        samples = {row[0]: row for row in self._samples}
        with metrics.open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):
                if not self._sent // 2 <= (at := int(row.pop("step"))) <= step:
                    continue
                values = {key: int(cell) if cell.isdecimal() else float(cell) for key, cell in row.items() if cell}
                scores = {key: values.pop(key) for key in list(values) if key.startswith("val/")}
                if values.keys() - {X_AXIS}:
                    self.log_metrics(values, at)
                if scores:
                    self.log_metrics(scores | {X_AXIS: values[X_AXIS]}, at)
                if scores and at in samples:
                    _, tokens, prompt, text = samples[at]
                    self.log_sample(prompt, text, at, tokens)

    def _remember(self, sent: int) -> None:
        """The samples, and a row that W&B is known to have, in case its files are cleaned up after a sync."""
        if self._marker:
            marker = {"format": FORMAT, "id": self._id, "sent": sent, "samples": self._samples}
            storage.write_text(self._marker, json.dumps(marker) + "\n")

    def _recall(self, path: Path) -> None:
        try:
            marker = json.loads(path.read_bytes())
            require(marker["format"] <= FORMAT, f"{path} was written by a newer lm_lightning: upgrade, to go on")
            if marker["id"] == self._id:
                self._sent, self._samples = marker["sent"], marker["samples"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged: remove it, which loses only the earlier samples") from error

    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self._run.config.update(_as_flags(dict(params)), allow_val_change=True)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        import wandb

        values: dict[str, Any] = {key: value for key, value in metrics.items() if key != "epoch"}
        for split in ("val", "test"):
            prefix = f"{split}/position/"
            if points := [[int(key[len(prefix) :]), loss] for key, loss in metrics.items() if key.startswith(prefix)]:
                table = wandb.Table(["position", "loss"], sorted(points))
                values[f"{split}/by_position"] = wandb.plot.line(table, "position", "loss", title="Loss by position")
        self._bpb = metrics.get("val/bpb", self._bpb)
        self._add(values, step or 0, scoring=any(key.startswith(("val/", "test/")) for key in metrics))

    def log_sample(self, prompt: str, text: str, step: int, tokens: int) -> None:
        import wandb

        earlier = [row for row in self._samples if row[0] != step]
        self._samples = sorted([*earlier, [step, tokens, prompt, text]])[-KEPT_SAMPLES:]
        self._remember(self._sent_earlier)
        table = wandb.Table(["step", "tokens", "prompt", "text"], self._samples)
        self._add({"samples": table, X_AXIS: tokens}, step, scoring=True)

    def _add(self, values: dict[str, Any], step: int, *, scoring: bool) -> None:
        """W&B never reopens a row, and a stop can come between a step and its validation. So each gets a row."""
        index = 2 * step + scoring
        if index > self._sent_earlier:
            if index > self._index:
                self.save()
                self._index = index
            self._row |= values | {"step": self._index // 2}

    @rank_zero_only
    def save(self) -> None:
        if self._row and self._index > self._sent:  # values that came too late for their row wait for the next
            self._run.log(self._row, step=self._index, commit=True)
            self._row, self._sent = {}, self._index

    def log_checkpoint(self, path: Path, step: int, *, best: bool) -> None:
        import wandb

        if best:
            self._run.summary.update({"best/val/bpb": self._bpb, "best/step": step})
        if self._checkpoints == "all" or (best and self._checkpoints == "best"):
            artifact = wandb.Artifact(f"model-{self._run.id}", "model", metadata={"step": step})
            artifact.add_file(str(path), "model.ckpt", skip_cache=True)  # copies it, so training may replace it
            self._run.log_artifact(artifact, aliases=[f"step-{step}"] + ["best"] * best)

    def close(self, results: dict[str, Any] | None) -> None:
        self.save()
        if (run := vars(self).pop("_run", None)) and not run.disabled:
            run.summary.update(results or {})
            command = _sync_command(run)
            try:
                run.finish(exit_code=0 if results else 1)
                self._remember(self._sent)
            except TimeoutError:
                log.warning(f"W&B has not taken all of the run in {FINISH_SECONDS} s. To upload the rest: {command}")


def _sync_command(run: Any) -> str:
    """Each start of a run leaves a folder of its own."""
    part = Path(run.dir).parent
    if run.offline:
        return f"wandb sync {shlex.quote(str(part.parent))}/offline-run-*"
    return f"wandb sync {shlex.quote(str(part))}"


def _as_flags(config: dict[str, Any]) -> dict[str, Any]:
    """Without the `init_args` level, so that W&B's columns read like the flags: `model.optim.lr`."""
    plain = {key: _as_flags(value) if isinstance(value, dict) else value for key, value in config.items()}
    arguments = plain.pop("init_args", None) or {}
    return plain | arguments
