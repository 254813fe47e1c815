"""Thread pools that stop promptly after an interrupt."""

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

_THREAD_NAME_PREFIX = "dbdn-io"
# Windows cannot delete the temporary files that a running thread has open.
_INTERRUPT_TIMEOUT_SECONDS = None if sys.platform == "win32" else 0.5


@contextmanager
def open_executor(thread_count: int, cancel_event: threading.Event) -> Iterator[ThreadPoolExecutor]:
    """An exception sets `cancel_event`. After an interrupt, threads may outlive the context.

    The WebP and AVIF encoders cannot be cancelled, and take many seconds for one image.
    """
    executor, timeout = ThreadPoolExecutor(thread_count, _THREAD_NAME_PREFIX), None
    try:
        yield executor
    except BaseException as error:
        cancel_event.set()
        if isinstance(error, KeyboardInterrupt):
            timeout = _INTERRUPT_TIMEOUT_SECONDS
        raise
    finally:
        # `shutdown` has no timeout.
        thread = threading.Thread(target=partial(executor.shutdown, cancel_futures=True))
        thread.start()
        thread.join(timeout)


def has_running_threads() -> bool:
    """Whether an interrupted executor still has threads, which Python would join at exit."""
    return any(thread.name.startswith(_THREAD_NAME_PREFIX) for thread in threading.enumerate())
