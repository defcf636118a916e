"""The other tests check the kernels' results. Triton's interpreter, though, takes code that its compiler refuses."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from lm_lightning.ops import kernels


def compile_every_kernel():
    import triton
    from triton.backends.compiler import GPUTarget

    from lm_lightning.ops.kernels import loss, sinkhorn, wkv4, wkv7

    ampere = GPUTarget("cuda", 80, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: ampere)
    )
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **kwargs: print(len(run(*args, **kwargs | {"warmup": True}).asm["cubin"]))

    logits, targets = torch.zeros(8, 64, dtype=torch.bfloat16).T, torch.zeros(8, dtype=torch.long)
    loss.softmax(logits, torch.zeros(64), targets, 50, 0.1, 0.5, 30.0, True)
    for time in (1, 5):  # Triton makes a constant of an integer that is 1
        x, state = torch.zeros(2, time, 3, 8), torch.zeros(2, 3, 8, 8)
        wkv4.log_scan(x[:, :1, 0], x[:, :, 0], x[0, 0, 0])
        wkv4.linear_scan(x[:, :1, 0], x[:, :, 0], x[:, :, 0], True)
        sinkhorn.log_gradient(x[:, 0, :2, :time], sinkhorn.iterate(x[:, 0, :2, :time], 3, 0.1))
        wkv7.backward([x] * 6, state, wkv7.forward([x] * 6, state)[1], x, state)


def test_every_kernel_compiles_for_a_gpu(tmp_path):
    pytest.importorskip("triton")
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, __file__], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [int(size) > 0 for size in done.stdout.split()] == [True] * 17


def test_a_gpu_that_cannot_run_them_is_said_once(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    tensor = SimpleNamespace(is_cuda=True, dtype=torch.float32, device=SimpleNamespace(index=99))
    assert not kernels.supports(tensor) and not kernels.supports(tensor)
    assert ["older than Ampere" in message for message in caplog.messages] == [True]


if __name__ == "__main__":
    compile_every_kernel()
