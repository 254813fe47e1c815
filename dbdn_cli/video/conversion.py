"""Plans and runs the conversion of a video file. PyAV is imported on first use."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from threading import Event
from typing import BinaryIO

from dbdn_cli.images.read import UnreadableImageError
from dbdn_cli.upscaling.pipeline import RasterUpscaler
from dbdn_cli.utils.errors import DbdnError, Parameter
from dbdn_cli.video import formats
from dbdn_cli.video.formats import VideoFormat
from dbdn_cli.video.plan import VideoPlan, plan_frame_size, round_to_even_size

# The limits of level 6.2, the highest of H.264, HEVC and VP9. 8K is within them.
_MAX_DIMENSION, _MAX_PIXEL_COUNT = 16_384, 8192 * 4352


def plan_video(
    input_path: Path, upscaler: RasterUpscaler, output_format: VideoFormat, max_megapixels: float
) -> VideoPlan:
    """Check the input and the limits, decoding one frame. `max_megapixels` is per frame."""
    if not find_spec("av"):
        cause = "video needs the extra `video`. In dbdn's directory, run: pip install '.[video]'"
        raise UnreadableImageError(input_path, cause)
    from dbdn_cli.video.probe import probe_video

    try:
        input_format = formats.detect_format(input_path)
    except OSError as error:
        raise UnreadableImageError(input_path, f"{error.strerror}.") from error
    if not input_format:
        raise UnreadableImageError(input_path, "not a video in a supported format.")
    info = probe_video(input_path, input_format)
    resize, pixel_aspect_ratio = plan_frame_size(upscaler, info.size, info.pixel_aspect_ratio)
    if output_format != formats.WEBM and not resize.is_unchanged:
        resize = round_to_even_size(resize, upscaler)
    if upscaler.output_size.dpi and not upscaler.output_size.is_physical:
        resize = resize.add_warning("a video has no DPI, so none was set.")
    keeps_webm = resize.is_unchanged and input_format == formats.WEBM
    if output_format == formats.WEBM and info.color.is_10_bit and not keeps_webm:
        raise DbdnError(
            t"it is 10-bit or HDR video, and the WebM encoder has only 8 bits. "
            t"Use {Parameter('format', 'mkv or mp4')}."
        )
    width, height = resize.output_size
    if width * height > max_megapixels * 1e6:
        limit = Parameter("max_megapixels", max_megapixels)
        raise DbdnError(t"its frames would have {width * height / 1e6:.3g} MP, more than {limit}.")
    if max(width, height) > _MAX_DIMENSION or width * height > _MAX_PIXEL_COUNT:
        raise DbdnError(
            t"video codecs support up to 8K (35 MP), not {width}×{height}. "
            t"Use a smaller {Parameter('scale')} or {Parameter('height')}."
        )
    return VideoPlan(info, output_format, resize, pixel_aspect_ratio)


def write_video(
    file: BinaryIO,
    plan: VideoPlan,
    upscaler: RasterUpscaler,
    quality: int | None,
    strip_metadata: bool,
    cancel_event: Event | None = None,
    on_frame: Callable[[int], object] = lambda done_count: None,
) -> list[str]:
    """Write to `file`, which has a path, and return the warnings."""
    from dbdn_cli.video.transcoder import Transcoder

    transcoder = Transcoder(plan, upscaler, quality, strip_metadata, cancel_event, on_frame)
    return transcoder.write(file)
