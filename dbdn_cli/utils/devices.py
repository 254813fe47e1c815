"""Detects the usable CPUs and GPUs, without importing torch where possible."""

import ctypes
import math
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

from dbdn_cli.utils.errors import DbdnError, Parameter, UsageError

# "torch" serves the devices cuda:N and mps.
type GpuBackend = Literal["torch", "webgpu"]


CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def list_cgroup_directories(root: Path, membership: Path) -> list[Path]:
    """Return the directories of this process's cgroup v2 and its ancestors."""
    try:
        group = Path(membership.read_text().rpartition("0::/")[2].strip())
    except OSError:
        return []
    return [root / directory for directory in (group, *group.parents)]


def _read_cgroup_quotas(root: Path, membership: Path) -> list[float]:
    """The CPU limits, in cores, of this process's cgroup and its ancestors."""
    quotas = []
    with suppress(OSError, ValueError):  # cgroup v1, as mounted in a container
        quota = int((root / "cpu/cpu.cfs_quota_us").read_text())
        quotas.append(quota / int((root / "cpu/cpu.cfs_period_us").read_text()))
    for directory in list_cgroup_directories(root, membership):
        with suppress(OSError, ValueError):
            quota, period = map(int, (directory / "cpu.max").read_text().split())
            quotas.append(quota / period)
    return [quota for quota in quotas if quota > 0]


def get_usable_cpu_count(
    cgroup_root: Path = CGROUP_ROOT, membership: Path = CGROUP_MEMBERSHIP
) -> int:
    cpu_count = os.process_cpu_count() or 1
    return min([cpu_count, *map(math.ceil, _read_cgroup_quotas(cgroup_root, membership))])


def has_gpu_driver() -> bool:
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def check_device_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|webgpu|mps|cuda(:(0|[1-9][0-9]{0,2}))?", name):
        parameter = Parameter("device", name)
        raise UsageError(t"{parameter}: choose auto, cpu, webgpu, cuda, cuda:N or mps.")


def list_torch_gpus() -> list[str]:
    import torch

    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [f"cuda:{index}" for index in range(gpu_count)]
    return [*gpus, "mps"] if torch.backends.mps.is_available() else gpus


def resolve_device(name: str) -> str:
    """Resolve `name` to a torch device name. Raises DbdnError if that device is unavailable."""
    check_device_name(name)
    if name == "webgpu":
        parameter = Parameter("device", name)
        raise UsageError(t"{parameter}: only upscales. Choose auto, cpu, cuda, cuda:N or mps.")
    if name == "cpu" or (name == "auto" and not has_gpu_driver()):
        return "cpu"
    available = [*list_torch_gpus(), "cpu"]
    device = {"auto": available[0], "cuda": "cuda:0"}.get(name, name)
    if device not in available:
        raise DbdnError(
            t"{Parameter('device', name)}: PyTorch finds no such device, "
            t"only {', '.join(available)}."
        )
    return device
