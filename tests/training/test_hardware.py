import os
import subprocess
import sys

import pytest

from lm_lightning.errors import is_out_of_memory
from lm_lightning.ops.modes import has_bfloat16
from lm_lightning.training.hardware import training_precision, warn_of_unusable_gpu


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA out of memory. Tried to allocate 48.00 MiB.", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_a_full_gpu_is_told_from_other_faults(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected


@pytest.mark.parametrize("has_driver", [True, False])
def test_a_gpu_that_torch_cannot_use_is_named(monkeypatch, caplog, has_driver):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: has_driver)
    warn_of_unusable_gpu()
    assert ("torch cannot use a GPU" in caplog.text) is has_driver


@pytest.mark.parametrize(("is_native", "expected"), [(True, "bf16-mixed"), (False, "32-true")])
def test_a_cpu_trains_in_bfloat16_only_if_it_has_the_instructions(monkeypatch, is_native, expected):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: is_native)
    assert (training_precision("cpu"), training_precision("mps")) == (expected, "32-true")


@pytest.mark.skipif(sys.platform != "linux" or not has_bfloat16("cpu"), reason="needs Linux, and bfloat16 instructions")
def test_memory_does_not_grow_with_the_number_of_matmul_shapes():
    code = """
import torch
from lm_lightning.training import hardware
hardware.configure_allocator()
x, weight = torch.ones(2000, 256, dtype=torch.bfloat16), torch.ones(256, 256, dtype=torch.bfloat16)
for rows in range(1400, 100, -1):
    x[:rows] @ weight
    if rows in (800, 101):
        print(hardware.peak_memory(x.device))
"""
    env = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, env=env).stdout
    after_600, after_1300 = map(int, printed.split())
    assert after_1300 - after_600 < 30e6
