import logging

import pytest

from tests.training.loggers.wandb_client import online


@pytest.fixture
def server(tmp_path, caplog):
    caplog.set_level(logging.INFO, "lm_lightning")
    with online(tmp_path) as serving:
        yield serving
