"""Queries about the host: CPU features, memory and optional packages."""

import ctypes
import math
import os
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from agent.errors import NarratorError


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return os.process_cpu_count() or 1


def supports_bf16() -> bool:
    """Return whether the CPU has native bf16 instructions. Always False outside Linux."""
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(cpuinfo.read_text().split())


def get_available_memory(root: Path = Path("/")) -> float:
    """Return the bytes that can be allocated within the host's memory and a container's limit. inf outside Linux."""
    available_bytes = math.inf
    with suppress(OSError, ValueError):
        available_bytes = 1024 * _read_counter(root / "proc/meminfo", "MemAvailable")
    with suppress(OSError, ValueError):  # Without a limit, memory.max is absent or holds "max".
        cgroup = root / "sys/fs/cgroup"
        limit_bytes = int((cgroup / "memory.max").read_text())
        available_bytes = min(available_bytes, limit_bytes - _read_counter(cgroup / "memory.stat", "anon"))
    return available_bytes


def _read_counter(path: Path, name: str) -> int:
    """Raises ValueError unless `path` has exactly one line for `name`."""
    (value,) = re.findall(rf"^{name}:? +(\d+)", path.read_text(), re.MULTILINE)
    return int(value)


def release_heap_memory() -> None:
    """Return freed heap pages to the operating system. Does nothing without glibc."""
    with suppress(AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def is_torch_installed() -> bool:
    """Return whether torch and transformers are installed, without importing them."""
    return bool(find_spec("torch") and find_spec("transformers"))


def require_torch(feature: str, remedy: str = "Run this on a machine with the full install.") -> None:
    """Raise a NarratorError that names `feature` and `remedy` unless torch is installed."""
    if not is_torch_installed():
        raise NarratorError(f"{feature} needs torch. {remedy}")
