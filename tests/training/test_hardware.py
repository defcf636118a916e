import pytest

from lm_lightning.training.hardware import is_out_of_memory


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
