"""Weights & Biases: one W&B run for each run folder, however often training is stopped.

Lightning's WandbLogger waits for the server in the training thread, and after a resume it logs steps a second time.
"""

import json
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.utilities import rank_zero_only

from lm_lightning import migrate, storage
from lm_lightning.errors import UserError, require
from lm_lightning.training.loggers.base import X_AXIS, RunLogger, numbers
from lm_lightning.training.loggers.wandb_session import Session, environment
from lm_lightning.training.run.folder import RunFolder

FORMAT = 2
KEPT_SAMPLES = 100


@dataclass
class Marker:
    """wandb.json: what the logger needs to resume a run folder's W&B run."""

    id: str | None = None  # the run folder's id
    sent: int = -1  # the last row that was given to W&B's client
    offline: bool = True  # whether that row was logged offline
    samples: list[list[Any]] = field(default_factory=list)
    sweep_run: dict[str, str] = field(default_factory=dict)  # the id, project and entity that a sweep's agent chose
    format: int = FORMAT

    @classmethod
    def read(cls, path: Path, run_id: str | None) -> "Marker":
        if not path.exists():
            return cls(run_id)
        try:
            stored = migrate.wandb_marker(json.loads(path.read_bytes()))
            require(stored["format"] <= FORMAT, f"{path} was written by a newer lm_lightning: upgrade to resume")
            return cls(**stored) if stored["id"] == run_id else cls(run_id)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged: remove it, which loses only the earlier samples") from error


class WandbLogger(RunLogger):
    """Logs to Weights & Biases. Without a key or a network the run is kept offline, to be synced later.

    Args:
        project: The W&B project. The default is $WANDB_PROJECT, or else lm-lightning.
        entity: The user or team that owns the project. The default is your account's.
        name: The run's name. The default is the run folder's name.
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
        self._session: Session | None = None
        self._marker = Marker()
        self._marker_path: Path | None = None
        self._samples: list[list[Any]] = []
        self._row: dict[str, Any] = {}  # values that are not committed yet
        self._index = self._committed = -1  # W&B's own steps: of the newest row, and of the last committed one
        self._counts_tokens = False
        self._bpb: float | None = None

    def open(self, folder: RunFolder, step: int, tokens: int) -> None:
        path = folder.path.resolve()
        self._options |= {"id": folder.run_id, "name": self._options["name"] or path.name}
        self._options |= {"dir": path, "job_type": "fit"}
        self._marker_path = path / "wandb.json"
        self._marker = Marker.read(self._marker_path, folder.run_id)
        self._samples = self._marker.samples
        self._index = self._committed = 2 * step if step else -1
        self._started()

    def _started(self) -> Session:
        """The session starts on first use, so that only rank 0 has one."""
        if not self._session:
            given, options = environment(), self._options
            if given.sweep_id:
                self._marker.sweep_run = {"id": given.run_id, "project": given.project, "entity": given.entity}
            options["project"] = options["project"] or given.project or "lm-lightning"
            options["id"] = options.get("id") or given.run_id or secrets.token_hex(6)
            options |= self._marker.sweep_run
            self._session = Session(options, self._offline, finish_seconds=30 if self._checkpoints == "none" else 600)
            self._session.submit(lambda run: run.define_metric(X_AXIS))
            self._session.submit(lambda run: run.define_metric("*", step_metric=X_AXIS))
        return self._session

    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        config = storage.flatten(params if isinstance(params, Mapping) else vars(params))
        self._started().submit(lambda run: run.config.update(config, allow_val_change=True))

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values = numbers(metrics)
        self._bpb = values.get("val/bpb", self._bpb)
        step = max(self._index // 2, 0) if step is None else step
        self._add(values, step, is_score=any(name.startswith(("val/", "test/")) for name in values))

    def log_sample(self, prompt: str, text: str, step: int, tokens: int) -> None:
        others = [sample for sample in self._samples if sample[0] != step]
        self._samples = sorted([*others, [step, tokens, prompt, text]])[-KEPT_SAMPLES:]
        self._add({"samples": self._samples, X_AXIS: tokens}, step, is_score=True)

    def _add(self, values: dict[str, Any], step: int, *, is_score: bool) -> None:
        """Add values to their row. W&B cannot change a committed row, so late values join the next one.

        Training can stop between a step and its validation. So step N has two rows: 2N, and 2N + 1 for its scores.
        """
        index = 2 * step + 1 if is_score else 2 * step
        self._counts_tokens |= X_AXIS in values
        if index > self._index:
            self.save()
            if X_AXIS in values or not self._counts_tokens:  # other values wait for a row with a place on the x axis
                self._index = index
        self._row |= values

    @rank_zero_only
    def save(self) -> None:
        if self._row and self._index > self._committed:
            session = self._started()
            session.submit(partial(self._send, session, self._row | {"step": self._index // 2}, self._index))
            self._row, self._committed = {}, self._index

    def _send(self, session: Session, row: dict[str, Any], index: int, run: Any) -> None:
        """Runs in the session's thread."""
        marker = self._marker
        # Online, the client drops the rows that the server has. `wandb sync` would append them again.
        if run.disabled or (index <= marker.sent and (run.offline or marker.offline)):
            return
        samples = row.pop("samples", None)
        run.log(row, step=index, commit=False)
        if tables := _tables(row, samples):
            session.upload(partial(run.log, tables, step=index, commit=False))
        run.log({}, step=index, commit=True)
        marker.sent, marker.offline, marker.samples = max(index, marker.sent), run.offline, samples or marker.samples
        if self._marker_path:
            storage.write_text(self._marker_path, json.dumps(asdict(marker)) + "\n")

    def log_checkpoint(self, path: Path, step: int, *, best: bool) -> None:
        import wandb

        self.save()
        session = self._started()
        if best:
            summary = {"best/val/bpb": self._bpb, "best/step": step}
            session.submit(lambda run: run.summary.update(summary))
        if self._checkpoints == "all" or (best and self._checkpoints == "best"):
            artifact = wandb.Artifact(f"model-{self._options['id']}", "model", metadata={"step": step})
            aliases = [f"step-{step}", "best"] if best else [f"step-{step}"]
            with session.forgiving():
                artifact.add_file(str(path), "model.ckpt", skip_cache=True)  # a copy, before training replaces the file
                session.submit(lambda run: session.upload(partial(run.log_artifact, artifact, aliases=aliases)))

    @rank_zero_only
    def finalize(self, status: str) -> None:
        """In a plain Trainer nothing calls `close`, and W&B ends the run when the process exits."""
        self.save()
        if self._session and not self._marker_path:
            self._session.wait()

    def close(self, results: dict[str, Any] | None) -> None:
        self.save()
        if self._session:
            summary = {name: value for name, value in self._row.items() if name != "samples"} | (results or {})
            self._session.submit(lambda run: run.summary.update(summary))
            self._session.finish(exit_code=0 if results else 1)
            self._session = None


def _tables(row: dict[str, Any], samples: list[list[Any]] | None) -> dict[str, Any]:
    import wandb

    tables: dict[str, Any] = {"samples": wandb.Table(["step", "tokens", "prompt", "text"], samples)} if samples else {}
    for split in ("val", "test"):
        prefix = f"{split}/position/"
        if points := [[int(name.removeprefix(prefix)), loss] for name, loss in row.items() if name.startswith(prefix)]:
            table = wandb.Table(["position", "loss"], sorted(points))
            tables[f"{split}/by_position"] = wandb.plot.line(table, "position", "loss", title="Loss by position")
    return tables
