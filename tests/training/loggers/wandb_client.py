"""Points W&B's client at a loopback server, and keeps its files in a test's folder."""

from contextlib import contextmanager

import pytest
import wandb

from tests.training.loggers.wandb_server import WandbServer


@contextmanager
def online(folder):
    with WandbServer() as server, pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_IDENTITY_TOKEN_FILE", "WANDB_PROJECT", "WANDB_ENTITY", "WANDB_DIR"):
            patch.delenv(name, raising=False)
        for name in ("WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "NETRC"):
            patch.setenv(name, str(folder / name.lower()))
        for name, value in (server.env | {"WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "0.1"}).items():
            patch.setenv(name, value)
        patch.chdir(folder)
        try:
            yield server
        finally:
            wandb.teardown()  # the client reads the environment only once
