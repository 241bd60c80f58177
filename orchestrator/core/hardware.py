"""Thread limits, CPU features and library versions: what floating-point results depend on."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

THREADS_PER_TRIAL = 1
"""The number of CPUs allocated to a Ray Tune trial, and therefore its number of threads."""

WORKER_ENVIRONMENT_VARIABLES = {
    **dict.fromkeys(
        ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(THREADS_PER_TRIAL)
    ),
    # With its default thresholds, glibc returns freed tensors' memory to the OS after each gradient
    # update, and the next update incurs page faults.
    "MALLOC_TRIM_THRESHOLD_": str(256 * 2**20),
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    # Huge pages cause fewer TLB misses, which makes an update 4% faster.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}

AMPERE_CAPABILITY = (8, 0)  # the first CUDA compute capability with tf32 and bf16
ZEN5_CPU_FAMILY = 26  # the "cpu family" in /proc/cpuinfo


@contextmanager
def limit_threads() -> Iterator[None]:
    """Limit torch and BLAS to a worker's thread count within the block.

    More threads barely speed up small networks, and contend for cores on a busy machine.
    """
    import torch

    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(THREADS_PER_TRIAL)
    try:
        with threadpool_limits(THREADS_PER_TRIAL):
            yield
    finally:
        torch.set_num_threads(previous_thread_count)


def count_usable_cores() -> int:
    """Return the number of cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@cache
def _read_cpu_info() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def has_bf16() -> bool:
    """Return whether the CPU (x86 or Arm) has native bf16 multiplication."""
    return bool(re.search(r"\b(avx512_|amx_)?bf16\b", _read_cpu_info()))


def get_gpu_capability() -> tuple[int, ...] | None:
    """Return the lowest CUDA compute capability of this machine's GPUs, if torch can use any."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or version("torch").endswith("+cpu") or not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    matches = re.findall(r"^(\d+)\.(\d+)$", output, re.MULTILINE)
    return min((tuple(map(int, match)) for match in matches), default=None)


def is_intel() -> bool:
    return "GenuineIntel" in _read_cpu_info()


def _get_amd_family() -> int:
    """Return the family number of an AMD CPU, or 0 for any other vendor."""
    match = re.search(r"AuthenticAMD\s+cpu family\s*: (\d+)", _read_cpu_info())
    return int(match[1]) if match else 0


@cache
def is_zen5_or_later() -> bool:
    """Return whether the CPU is an AMD Zen 5 or later, with AVX-512 enabled.

    Zen 4 has AVX-512 too, but executes it on 256-bit units.
    """
    return _get_amd_family() >= ZEN5_CPU_FAMILY and "avx512f" in _read_cpu_info()


@cache
def get_hardware_info() -> dict[str, Any]:
    """Return the operating system, architecture and CPU model of this machine."""
    model_match = re.search(r"model name\s*: (.+)", _read_cpu_info())
    cpu_model = model_match[1] if model_match else platform.processor()
    amd_family = _get_amd_family()
    return {
        "system": f"{platform.system()} {platform.machine()}",
        # A virtual machine may report the same model name for every CPU generation.
        "cpu": f"{cpu_model}, family {amd_family}" if amd_family else cpu_model,
    }


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries that results depend on."""
    libraries = ("offsweep", "torch", "numpy", "gymnasium", "mujoco", "ray")
    return {"python": platform.python_version(), **{name: version(name) for name in libraries}}
