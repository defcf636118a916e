"""What depends on the device: precision, process layout, peak speed and memory."""

import ctypes
import logging
import os
import platform
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lm_lightning.ops.modes import has_bfloat16

log = logging.getLogger(__name__)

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
    """Limit CUDA fragmentation with expandable segments (not on Windows), and oneDNN's caches. Call before any use."""
    # Set both names: torch 2.9 obeys PYTORCH_CUDA_ALLOC_CONF, but warns unless PYTORCH_ALLOC_CONF is set too.
    names = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}
    if sys.platform != "win32" and names.isdisjoint(os.environ):
        os.environ.update(dict.fromkeys(names, "expandable_segments:True"))
    # On a CPU, oneDNN generates code for each shape of a bfloat16 matmul. By default, two caches keep 1,024 shapes.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")


def keep_compiler_cache(folder: Path) -> None:
    """Keep compiled kernels in `folder`, unless the user has chosen one. torch's own is among the temporary files."""
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR")  # torch sets it to its default on first use
    if not chosen or Path(chosen).match(f"{Path(tempfile.gettempdir()).as_posix()}/torchinductor_*"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder.absolute())


def gpu_memory(device: torch.device) -> int:
    """The device's memory in bytes, or 0 if it is not a CUDA GPU."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def keep_freed_memory() -> None:
    """Have glibc reuse the memory of freed tensors.

    By default glibc returns large blocks to the kernel, and each training step on a CPU page-faults them in again.
    """
    if platform.libc_ver()[0] == "glibc":
        max_fast, trim_threshold, mmap_max = 1, -1, -4  # mallopt's names for them
        libc = ctypes.CDLL(None)
        libc.mallopt(max_fast, 0)  # small freed blocks would stay between large ones, and keep them from merging
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def return_freed_memory() -> None:
    """Give free pages back to the kernel. glibc never lets training reuse what the threads that load weights freed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def warn_of_unusable_gpu() -> None:
    """Call when a run has fallen back to the CPU. Say so if the machine has an NVIDIA driver that torch cannot use."""
    if not shutil.which("nvidia-smi") or "CUDA_VISIBLE_DEVICES" in os.environ or torch.cuda.is_available():
        return
    build = f"was built for CUDA {torch.version.cuda}" if torch.version.cuda else "is a CPU build"
    log.warning(
        f"This machine has an NVIDIA driver, but torch cannot use a GPU, so the run is on the CPU. torch "
        f"{torch.__version__} {build}: install a build for the CUDA version that nvidia-smi shows, or an earlier one."
    )


def is_cpu(accelerator: Any) -> bool:
    """Whether the trainer's `accelerator` option chooses the CPU on this machine."""
    has_gpu = torch.cuda.is_available() or torch.backends.mps.is_available()
    return accelerator == "cpu" or (accelerator == "auto" and not has_gpu)


def training_precision(accelerator: Any) -> str:
    """bfloat16 where the device has instructions for it. Other GPUs take float16, and other devices float32."""
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return "bf16-mixed" if has_bfloat16("cuda") else "16-mixed"
    return "bf16-mixed" if is_cpu(accelerator) and has_bfloat16("cpu") else "32-true"


def is_only_slurm_task() -> bool:
    """Whether SLURM started just this process, which must then start the other ranks itself."""
    return os.environ.get("SLURM_NTASKS") == "1" and "TORCHELASTIC_RUN_ID" not in os.environ


def launched_layout() -> dict[str, int]:
    """`devices` and `num_nodes` when torchrun or srun started the processes, so that users need not repeat them."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        devices = int(env["LOCAL_WORLD_SIZE"])
        return {"devices": devices, "num_nodes": int(env["WORLD_SIZE"]) // devices}
    by_srun = "SLURM_PROCID" in env and env.get("SLURM_JOB_NAME") not in ("bash", "interactive")
    if by_srun and "SLURM_NTASKS_PER_NODE" in env and not is_only_slurm_task():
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
    if device.type != "cpu":
        return device.type.upper()
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()  # torch 2.9 cannot tell
    threads = torch.get_num_threads()
    details = [capabilities.get("cpu_name"), "1 thread" if threads == 1 else f"{threads} threads"]
    return f"CPU ({', '.join(filter(None, details))})"


def peak_flops(name: str, precision: str) -> float | None:
    """The device's peak FLOP/s. It is None for a CPU, another card, a slice of a card, or 32-bit training."""
    words = f" {name.replace('-', ' ')} "
    if "16" not in precision or " MIG " in words:
        return None
    return next((tflops * 1e12 for card, tflops in PEAK_TFLOPS.items() if f" {card} " in words), None)


def peak_memory(device: torch.device) -> int | None:
    """The peak in bytes: of the tensors on a GPU, or of the whole process on a CPU."""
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
