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
    served, device = [], "cuda" if torch.cuda.is_available() else "cpu"
    serve = kernels.serve if device == "cuda" else lambda x: x.dtype != torch.float64
    monkeypatch.setattr(kernels, "serve", lambda x: served.append(serve(x)) or served[-1])
    with torch.device(device):
        yield
    assert any(served)
