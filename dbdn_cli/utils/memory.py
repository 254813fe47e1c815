"""The memory that this process may use, and a budget that threads share."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Condition

from dbdn_cli.utils.devices import CGROUP_MEMBERSHIP, CGROUP_ROOT, list_cgroup_directories

_M_ARENA_MAX = -8
# For the codecs' threads. libvips crashes if it cannot start one.
_STACK_BYTES = 80_000_000
_OPENCV_ALLOCATION_MESSAGES = ("Insufficient memory", "bad_alloc", "bad allocation")


def get_available_memory(
    cgroup_root: Path = CGROUP_ROOT, membership: Path = CGROUP_MEMBERSHIP
) -> int:
    """Return the bytes left under the limits of the machine, the container and `ulimit`.

    Other processes are ignored, so that a job's tiles do not vary between runs.
    """
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    import resource

    page_size = os.sysconf("SC_PAGE_SIZE")
    limits = [os.sysconf("SC_PHYS_PAGES") * page_size]
    paths = [path / "memory.max" for path in list_cgroup_directories(cgroup_root, membership)]
    for path in (*paths, cgroup_root / "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    mapped = resident = data = 0
    with suppress(OSError):
        page_counts = Path("/proc/self/statm").read_text().split()
        mapped, resident, data = (int(page_counts[index]) * page_size for index in (0, 1, 5))
    available = min(limits) - resident
    for limit_type, used in ((resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, data)):
        if (limit := resource.getrlimit(limit_type)[0]) != resource.RLIM_INFINITY:
            available = min(available, limit - used - _STACK_BYTES)
    return max(available, 0)


def limit_address_space_use() -> None:
    """Under `ulimit -v`, keep libraries from mapping memory that they will not use."""
    if sys.platform == "linux":
        import resource

        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)  # 64 MB for each thread's heap
            # OpenCV's OpenBLAS maps 128 MB for each core at import, and crashes if that fails.
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@contextmanager
def translate_opencv_errors() -> Iterator[None]:
    """Raise MemoryError for a failed allocation in OpenCV, without importing it."""
    try:
        yield
    except Exception as error:
        is_allocation = any(text in str(error) for text in _OPENCV_ALLOCATION_MESSAGES)
        if type(error).__module__ == "cv2" and is_allocation:
            raise MemoryError from error
        raise


class Budget:
    """A semaphore for amounts. An amount above `capacity` waits until it is the only one."""

    def __init__(self, capacity: float) -> None:
        self._capacity, self._used, self._condition = capacity, 0, Condition()

    @contextmanager
    def reserve(self, amount: int) -> Iterator[None]:
        with self._condition:
            while self._used and self._used + amount > self._capacity:
                self._condition.wait()
            self._used += amount
        try:
            yield
        finally:
            with self._condition:
                self._used -= amount
                self._condition.notify_all()
