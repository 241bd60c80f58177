"""Checking whether this machine can compile training steps, without importing torch."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

PROBE_TIMEOUT_SECONDS = 120
MAX_ERROR_LENGTH = 300  # characters

# Uses what Inductor's kernels use: Python's headers, the C++ standard library and OpenMP.
PROBE_SOURCE = """
#include <Python.h>
#include <new>
#ifndef __APPLE__
#include <omp.h>
extern "C" int get_thread_count() { return omp_get_max_threads(); }
#endif
extern "C" int* allocate() { return new int; }
"""
# The flags that torch._inductor.cpp_builder uses. On macOS, that module finds OpenMP by searching
# conda and Homebrew, which the probe does not replicate, so the probe omits OpenMP there.
PROBE_FLAGS = ["-std=c++20", "-shared", "-fPIC"]
OPENMP_FLAGS = [] if sys.platform == "darwin" else ["-fopenmp", "-lgomp"]
LOAD_SCRIPT = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"


def find_toolchain_error() -> str | None:
    """Return a message that says why Inductor cannot compile on this machine, or None if it can."""
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    include_directory = sysconfig.get_path("include")
    executable = shutil.which(compiler)
    if not executable:
        reason = f"No C++ compiler ({compiler}) was found"
    elif not Path(include_directory, "Python.h").exists():
        reason = "Python's C headers (Python.h) were not found"
    elif _torch_path_needs_quoting():
        reason = "torch cannot compile from a directory whose path has a space or a quote"
    elif probe_error := _probe_compiler(executable, include_directory):
        reason = f"The C++ compiler ({compiler}) cannot build a test library ({probe_error})"
    else:
        return None
    return f"{reason}, so training runs eagerly (uncompiled), which is slower."


def _torch_path_needs_quoting() -> bool:
    torch_spec = find_spec("torch")
    return bool(torch_spec and re.search(r"[\s'\"]", torch_spec.origin or ""))


@cache
def _probe_compiler(executable: str, include_directory: str) -> str | None:
    """Compile, link and load PROBE_SOURCE. Return the error, or None on success."""
    try:
        with tempfile.TemporaryDirectory(prefix="offsweep-probe-") as directory:
            source_path = Path(directory, "probe.cpp")
            library_path = Path(directory, "probe.so")
            source_path.write_text(PROBE_SOURCE)
            flags = [*PROBE_FLAGS, *OPENMP_FLAGS, f"-I{include_directory}"]
            _run_command([executable, source_path, *flags, "-o", library_path])
            # Load in a subprocess, so that the system's OpenMP runtime does not shadow torch's.
            _run_command([sys.executable, "-I", "-S", "-c", LOAD_SCRIPT, library_path])
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").strip().splitlines()
        error_lines = [line for line in lines if re.search("error|cannot", line, re.IGNORECASE)]
        messages = error_lines or lines or [f"exit code {error.returncode}"]
        return str(messages[0]).strip()[:MAX_ERROR_LENGTH]
    except subprocess.TimeoutExpired:
        return f"no result within {PROBE_TIMEOUT_SECONDS} s"
    except OSError as error:
        return str(error)
    return None


def _run_command(command: list[str | Path]) -> None:
    subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
        timeout=PROBE_TIMEOUT_SECONDS,
    )
