"""Reads an offline W&B run back from its own files, and keeps W&B inside a test's folder."""

import json
import socket
from contextlib import contextmanager

import pytest
import wandb

from lm_lightning.training.loggers.wandb_file import read_records


@contextmanager
def confined(folder):
    """No key, and the only address that W&B knows is a loopback port that refuses connections."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"):
            patch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "NETRC"):
            patch.setenv(name, str(folder / name.lower()))
        for name in ("WANDB_X_DISABLE_STATS", "WANDB_X_DISABLE_MACHINE_INFO", "WANDB_X_DISABLE_META"):
            patch.setenv(name, "true")
        for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_PROJECT", "WANDB_DIR"):
            patch.delenv(name, raising=False)
        patch.chdir(folder)
        try:
            yield patch
        finally:
            wandb.teardown()  # it reads the environment once


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class OfflineRun:
    """Every start of a run under `folder`, in order."""

    def __init__(self, folder):
        self.files = sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
        self.records = [record for path in self.files for record in read_records(path)]
        self.starts, self.axes, self.artifacts = self.all("run"), self.all("metric"), self.all("artifact")
        self.rows = [_values(history.item) for history in self.all("history")]
        self.config, self.summary = (
            _values(item for each in self.all(kind) for item in each.update) for kind in ("config", "summary")
        )

    def all(self, kind):
        return [getattr(record, kind) for record in self.records if record.HasField(kind)]

    def series(self, key):
        return [(row["step"], row[key]) for row in self.rows if key in row]

    def table(self, key):
        """The rows of the table that was logged last under `key`."""
        name = self.series(f"{key}.path")[-1][1]
        path = next(file for path in self.files if (file := path.parent / "files" / name).exists())
        return json.loads(path.read_text("utf-8"))["data"]
