import pytest

from lm_lightning.data.sources import hub as hub_files
from lm_lightning.data.sources import hub_client
from lm_lightning.data.sources import local as local_files
from tests.data.hub import serve_corpora


@pytest.fixture
def small_parts(monkeypatch, tmp_path):
    """A cache of the test's own, and shards so small that a tiny corpus has many."""
    monkeypatch.setenv("LM_LIGHTNING_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    monkeypatch.setattr(local_files, "PART_BYTES", 2000)
    monkeypatch.setattr(hub_files, "PART_BYTES", 2000)


@pytest.fixture
def hub(small_parts, monkeypatch):
    monkeypatch.setattr(hub_client, "FIRST_WAIT", 0.001)
    with serve_corpora() as hub, hub.in_process():
        yield hub
