import gc
import inspect
import logging
import os
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import settings

gc.set_threshold(50_000)  # at the usual 700, importing and compiling spend seconds in the collector
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and the tests run side by side
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # trying each vector extension takes Inductor a minute
if not import_module("torch").cuda.is_available():  # torch reads its threads on import, and Triton this
    os.environ["TRITON_INTERPRET"] = "1"
if SHARED := os.environ.get("LM_LIGHTNING_TEST_DATA"):
    os.environ["TIKTOKEN_CACHE_DIR"] = str(Path(SHARED).resolve() / "data" / "tiktoken_cache")

# pytest gives its handlers to every logger that does not propagate, and with one, torch's compiler logs all it does.
logging.getLogger("torch.__trace").propagate = True

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder with `data/` (real corpora) and `reference/` (independently computed values)."""
    if not SHARED:
        pytest.skip("LM_LIGHTNING_TEST_DATA is not set")
    return Path(SHARED).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LM_LIGHTNING_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """In a run of many tests, start it before `compare` can start one that has loaded less."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        import_module("tests.runs").start_fork_server()


@pytest.fixture(scope="module", autouse=True)
def frozen_libraries():
    """Spare the collector the millions of objects that the libraries imported so far will never free."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's extension would print a list of leaked objects


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    """A small text file to train on."""
    from tests.runs import write_corpus

    return write_corpus(tmp_path_factory.mktemp("story"))


@pytest.fixture
def qwen_without_fla(monkeypatch):
    """Make Qwen use plain PyTorch. Otherwise transformers 5.17 calls fla's GPU kernels, even on a CPU."""
    for family in ("qwen3_5", "qwen3_next"):
        module = import_module(f"transformers.models.{family}.modeling_{family}")
        for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
            monkeypatch.setattr(module, name, inspect.unwrap(getattr(module, name)))
