"""Turns a deadlock into an error: libvips's thread pool survives a fork without its threads."""

import os

from dbdn_cli.utils.errors import DbdnError

_owner_pid: int | None = None


def claim_libvips() -> None:
    """Call before using libvips. Raises if this process inherited it from one that had used it."""
    global _owner_pid
    _owner_pid = _owner_pid or os.getpid()
    if _owner_pid != os.getpid():
        raise DbdnError(
            "The image codecs cannot run in a process that was forked after they were used.\n"
            "Call upscale_file only after the fork (to warm up a preloaded server, upscale an "
            'array), or use the start method "forkserver".'
        )
