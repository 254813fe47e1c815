"""Plans the conversion of a job's input, from its headers."""

from collections import Counter
from pathlib import Path
from typing import BinaryIO

from dbdn_cli.batch.file_formats import ArchiveFormat
from dbdn_cli.batch.job_plan import JobContext, JobPlan, UnusableContainerError, Workload
from dbdn_cli.batch.naming import Job
from dbdn_cli.images.formats import ImageFormat
from dbdn_cli.images.read import UnreadableImageError
from dbdn_cli.upscaling.file_conversion import plan_conversion
from dbdn_cli.utils.errors import DbdnError, ModelError
from dbdn_cli.utils.progress import ProgressCallback
from dbdn_cli.video.formats import VideoFormat


def _plan_image(path: Path, output_format: ImageFormat, context: JobContext) -> JobPlan:
    conversion = plan_conversion(
        path, context.upscaler, output_format, context.options, context.cancel_event
    )
    workload, total, done = Workload(), conversion.pixel_count, 0
    workload.add_conversion(conversion)

    def write_image(file: BinaryIO, on_progress: ProgressCallback) -> list[str]:
        def add_pixels(pixel_count: int) -> None:
            nonlocal done
            done += pixel_count
            # WebP, AVIF and GIF are encoded after the last strip.
            on_progress(done / total, f"{done / 1e6:,.0f} MP" if done < total else "encoding")

        with context.budget.reserve(total):
            return conversion.write(file, add_pixels)

    return JobPlan(
        workload, write_image, "frame" if conversion.image.animation else "page", conversion.is_copy
    )


def _plan_video(path: Path, output_format: VideoFormat, context: JobContext) -> JobPlan:
    from dbdn_cli.video import conversion

    upscaler, options = context.upscaler, context.options
    try:
        plan = conversion.plan_video(path, upscaler, output_format, options.max_megapixels)
    except UnreadableImageError as error:
        raise UnusableContainerError(error.cause) from error
    except ModelError:
        raise
    except DbdnError as error:
        raise UnusableContainerError(t"{error}") from error

    def write_video(file: BinaryIO, on_progress: ProgressCallback) -> list[str]:
        def count_frames(done_count: int) -> None:
            total = max(plan.frame_count, done_count, 1)
            on_progress(done_count / total, f"{done_count:,}/{total:,} frames")

        quality, strip_metadata = options.quality, options.strip_metadata
        return conversion.write_video(
            file, plan, upscaler, quality, strip_metadata, context.cancel_event, count_frames
        )

    workload = Workload(Counter({plan.resize_plan: plan.frame_count}))
    if not plan.keeps_frames(options.quality):
        workload.encoded_video = plan
    is_copy = plan.is_copy(options.quality, options.strip_metadata)
    return JobPlan(workload, write_video, is_copy=is_copy)


def plan_job(job: Job, context: JobContext) -> JobPlan:
    """Raises if the input is rejected. No pixels are upscaled until the plan is written."""
    if job.is_container and not (path := job.input_path).is_file():
        raise UnusableContainerError("is not a regular file." if path.exists() else "no such file.")
    if isinstance(job.output_format, ArchiveFormat):
        from dbdn_cli.batch.archive_conversion import plan_archive

        return plan_archive(job.input_path, job.output_format.page_format, context)
    if isinstance(job.output_format, VideoFormat):
        return _plan_video(job.input_path, job.output_format, context)
    return _plan_image(job.input_path, job.output_format, context)
