"""What depends on the device: precision, process layout, peak speed and memory."""

import ctypes
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

# Dense 16-bit tensor-core TFLOP/s from NVIDIA's data sheets. The first match in the device's name counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "V100 SXM2": 125,
    "V100 PCIE": 112,
    "T4": 65,
}


def configure_allocator() -> None:
    """Call before the first CUDA allocation. Expandable segments lessen fragmentation; Windows has none."""
    if sys.platform != "win32" and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def keep_freed_memory() -> None:
    """Have glibc reuse the memory of freed tensors.

    By itself it hands large blocks back to the kernel, and each step of training on a CPU faults them in again.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # mallopt's names for them
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def training_precision(accelerator: Any) -> str:
    if accelerator not in ("auto", "gpu", "cuda") or not torch.cuda.is_available():
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def launched_layout() -> dict[str, int]:
    """`devices` and `num_nodes` when torchrun or srun started the processes, so that they need not be said twice."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        devices = int(env["LOCAL_WORLD_SIZE"])
        return {"devices": devices, "num_nodes": int(env["WORLD_SIZE"]) // devices}
    if (
        "SLURM_PROCID" in env
        and "SLURM_NTASKS_PER_NODE" in env
        and env.get("SLURM_JOB_NAME") not in ("bash", "interactive")
    ):
        return {"devices": int(env["SLURM_NTASKS_PER_NODE"]), "num_nodes": int(env["SLURM_NNODES"])}
    return {}


def world_size(options: dict[str, Any]) -> int:
    """The number of ranks that a trainer with these options would have."""
    options = options | (launched_layout() if options["devices"] == "auto" else {})
    devices = options["devices"]
    if isinstance(devices, list) or "," in str(devices):
        devices = len(re.findall(r"\d+", str(devices)))
    elif not str(devices).isdecimal():
        devices = 1 if options["accelerator"] == "cpu" else max(1, torch.cuda.device_count())
    return int(devices) * options["num_nodes"]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.get_num_threads()} threads)" if device.type == "cpu" else device.type.upper()


def peak_flops(name: str, precision: str) -> float | None:
    """None where it is not known: a CPU, another card, a slice of a card, or 32-bit training."""
    words = f" {name.replace('-', ' ')} "
    if "16" not in precision or " MIG " in words:
        return None
    return next((tflops * 1e12 for card, tflops in PEAK_TFLOPS.items() if f" {card} " in words), None)


def peak_memory(device: torch.device) -> int | None:
    """Bytes: of tensors on a GPU, of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # there, ru_maxrss starts at the peak of the process that started this one
        with suppress(OSError, IndexError):
            return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def seed_device(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` visits every backend, which is too slow for each micro-batch."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def is_out_of_memory(error: BaseException) -> bool:
    texts = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")  # last: cuBLAS, cuFFT
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(t in str(error) for t in texts))
