import pytest
import torch

from lm_lightning.ops import kernels


@pytest.fixture(params=["pytorch", "triton"])
def either_backend(request, monkeypatch):
    """Runs a test on PyTorch's operations, then on the kernels: on a GPU, or else in Triton's interpreter."""
    if request.param == "pytorch":
        yield
        return
    pytest.importorskip("triton")
    used, device = [], "cuda" if torch.cuda.is_available() else "cpu"
    supports = kernels.supports if device == "cuda" else lambda x: x.dtype != torch.float64
    monkeypatch.setattr(kernels, "supports", lambda x: used.append(supports(x)) or used[-1])
    if device == "cpu":  # the interpreter's time grows with the padding of each tile
        monkeypatch.setattr("lm_lightning.ops.kernels.wkv4.STEPS", 8)
        monkeypatch.setattr("lm_lightning.ops.kernels.wkv4.CHANNELS", 4)
    with torch.device(device):
        yield
    assert any(used)
