"""Upscale images with the Deep Bi-Dense Network."""

from typing import TYPE_CHECKING, Any

from dbdn_cli.utils.errors import DbdnError

if TYPE_CHECKING:
    from dbdn_cli.upscaling.upscaler import FileResult, Upscaler

__version__ = "0.5.0"
__all__ = ["DbdnError", "FileResult", "Upscaler", "__version__"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `dbdn --help` does not wait for NumPy.
    if name in ("FileResult", "Upscaler"):
        from dbdn_cli.upscaling import upscaler

        return getattr(upscaler, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
