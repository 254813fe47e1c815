"""Estimates the duration of the jobs of a dry run."""

from dbdn_cli.batch.job_plan import JobContext, Workload
from dbdn_cli.upscaling.estimation import TimeEstimator
from dbdn_cli.video.formats import WEBM
from dbdn_cli.video.plan import VideoPlan


class WorkloadEstimator:
    """Times each video encoder once, on the first video that needs it."""

    def __init__(self, context: JobContext) -> None:
        self._context, self._estimator = context, TimeEstimator(context.upscaler)
        self._video_encoder_costs: dict[tuple[bool, bool], float] = {}

    def _estimate_video_encoding(self, plan: VideoPlan) -> float:
        from dbdn_cli.video.estimation import measure_seconds_per_pixel

        encoder_key = plan.output_format == WEBM, plan.info.color.is_10_bit
        if encoder_key not in self._video_encoder_costs:
            self._video_encoder_costs[encoder_key] = measure_seconds_per_pixel(
                plan, self._context.options.quality, self._context.upscaler.workers.thread_count
            )
        return plan.pixel_count * self._video_encoder_costs[encoder_key]

    def estimate_seconds(self, workload: Workload) -> float:
        seconds = self._estimate_video_encoding(video) if (video := workload.encoded_video) else 0
        for plan, count in workload.resize_plans.items():
            seconds += count * self._estimator.estimate_plan_seconds(plan)
        for encoding, pixel_count in workload.encoded_pixel_counts.items():
            seconds += self._estimator.estimate_encoding_seconds(*encoding, pixel_count)
        return seconds
