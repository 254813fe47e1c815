"""Builds the lazy stages that upscale one raster, with any model that has a `ModelDescriptor`."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any

from dbdn_cli.images.geometry import Box
from dbdn_cli.images.pixels import Pixels, has_alpha
from dbdn_cli.images.raster import PaddingMode, Raster
from dbdn_cli.models.catalog import Model
from dbdn_cli.upscaling import blending, channels, interpolation, sizing, value_range
from dbdn_cli.upscaling.arguments import check_flag, check_number, check_type
from dbdn_cli.upscaling.runtime import Runtime
from dbdn_cli.upscaling.sizing import Fit, NetworkPass, OutputSize, ResizePlan
from dbdn_cli.utils import devices
from dbdn_cli.utils.progress import SILENT_REPORTER, Reporter
from dbdn_cli.utils.workers import WorkerPool


class RasterUpscaler:
    """A model with its options. `Upscaler` adds the public methods."""

    def __init__(
        self,
        model: str | os.PathLike[str] = "photo",
        scale: float | None = None,
        *,
        width: int | str | None = None,
        height: int | str | None = None,
        dpi: float | None = None,
        fit: Fit = "contain",
        strength: float = 1,
        tile: int | None = None,
        ensemble: bool = False,
        seamless: bool = False,
        full_precision: bool = False,
        device: str = "auto",
        threads: int | None = None,
        reporter: Reporter = SILENT_REPORTER,
    ) -> None:
        check_type("model", model, (str, os.PathLike), "a name, a path or a URL")
        self._size_arguments: dict[str, Any] = {"scale": scale, "width": width, "height": height}
        self._size_arguments |= {"dpi": dpi, "fit": fit}
        OutputSize.parse(**self._size_arguments, model=model)  # raises before any download
        blending.check_strength(strength)
        for name, value, minimum in (("tile", tile, 0), ("threads", threads, 1)):
            if value is not None:
                check_number(name, value, minimum, integer=True)
        check_flag("ensemble", ensemble)
        check_flag("seamless", seamless)
        check_flag("full_precision", full_precision)
        check_type("device", device, str, "a string")
        devices.check_device_name(device)

        self.model = None
        self._strength, self._kernel_name = float(strength), "lanczos"
        if model in sizing.INTERPOLATION_NAMES:
            self._strength, self._kernel_name = 0, str(model)
            is_given = {
                "strength": strength != 1,
                "tile size": tile is not None,
                "self-ensemble": ensemble,
                "precision": full_precision,
                "device": device not in ("auto", "cpu"),
            }
            if names := ", ".join(name for name in is_given if is_given[name]):
                reporter.warning(f"{model} runs no network, so these have no effect: {names}.")
        else:
            self.model = Model(os.fspath(model), reporter)
        self.model_name = self.model.name if self.model else self._kernel_name
        self.output_size = self.resolve_output_size()
        self._padding_mode: PaddingMode = "wrap" if seamless else "symmetric"
        self._thread_count = threads and int(threads)
        self._runtime_options: dict[str, Any] = {
            "device": device,
            "tile_size": tile and int(tile),
            "ensemble": bool(ensemble),
            "full_precision": bool(full_precision),
            "padding_mode": self._padding_mode,
        }
        self._create_runtime(reporter)

    def _create_runtime(self, reporter: Reporter) -> None:
        self.workers = WorkerPool(self._thread_count or devices.get_usable_cpu_count())
        self.runtime = self.model and Runtime(
            self.model, self.workers, reporter, **self._runtime_options
        )
        self._active_jobs: set[object] = set()

    def __getstate__(self) -> dict[str, Any]:
        """Threads and sessions belong to one process."""
        local_names = ("workers", "runtime", "_active_jobs")
        return {name: value for name, value in vars(self).items() if name not in local_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._create_runtime(SILENT_REPORTER)

    def resolve_output_size(self, **overrides: Any) -> OutputSize:
        """Combine the constructor's size arguments with those of `overrides` that are not None."""
        overrides = {name: value for name, value in overrides.items() if value is not None}
        arguments = self._size_arguments
        if overrides.keys() & {"scale", "width", "height"}:
            arguments = {"dpi": arguments["dpi"]}
        size = OutputSize.parse(**arguments | overrides, model=self.model or self._kernel_name)
        if size.scale or size.width or size.height:
            return size
        return replace(size, scale=self.model.default_scale if self.model else sizing.DEFAULT_SCALE)

    def plan_resize(
        self, width: int, height: int, output_size: OutputSize | None = None
    ) -> ResizePlan:
        """As `OutputSize.plan_resize`, with warnings about what the model cannot do."""
        plan = (output_size or self.output_size).plan_resize(width, height)
        factor = plan.scale_factor
        if plan.box and self._padding_mode == "wrap":
            plan = plan.add_warning("it was cropped, so it is not tileable.")
        if plan.skips_network:
            return plan
        if self._kernel_name == "nearest" and not factor.is_integer():
            return plan.add_warning(f"×{factor:g} is no integer, so its blocks differ in size.")
        if self.model and self._strength > 0:
            max_scale = 1 if max(self.model.scales) == 1 else sizing.MAX_SCALE
            if factor > max_scale:
                return plan.add_warning(
                    f"it needs ×{factor:g} and the model reaches ×{max_scale}, "
                    "so Lanczos interpolation did the rest."
                )
        return plan

    def plan_passes(self, plan: ResizePlan) -> list[NetworkPass]:
        """Return the network's work for `plan`, which may be none."""
        if not self.model or self._strength == 0 or plan.skips_network:
            return []
        left, top, right, bottom = plan.get_input_region()
        return sizing.plan_passes(right - left, bottom - top, plan.scale_factor, self.model.scales)

    def _run_passes(
        self,
        source: Raster,
        passes: list[NetworkPass],
        size: tuple[int, int],
        box: Box | None,
        is_sparse: bool,
        cancel_event: Event | None,
    ) -> Raster:
        assert self.runtime
        stage = source
        for scale, input_size in passes:
            tiler = self.runtime.get_tiler(scale, is_16_bit=stage.dtype.itemsize == 2)
            if is_sparse:
                function = partial(channels.skip_zero_tiles, tiler.function, scale)
                tiler = replace(tiler, function=function)
            # Concurrent images divide the threads among them; a single one gets them all.
            tile_count = math.ceil(self.workers.thread_count / len(self._active_jobs))
            min_tile_count = 1 if tiler.max_concurrency else tile_count
            stage = interpolation.resize_raster(stage, input_size, self._padding_mode, self.workers)
            stage = tiler(stage, self.workers, min_tile_count, cancel_event)
        box = box and box.scale(stage.width / source.width, stage.height / source.height)
        return interpolation.resize_raster(stage, size, self._padding_mode, self.workers, box)

    def _create_stages(
        self,
        plan: ResizePlan,
        box: Box | None,
        passes: list[NetworkPass],
        cancel_event: Event | None,
        source: Raster,
    ) -> Raster:
        """Upscale the region `box` of `source`, which is already cropped to it with a margin."""
        size, workers = plan.output_size, self.workers
        if self._kernel_name == "nearest":
            return interpolation.resize_nearest(source, size, box)
        interpolate: Callable[[Raster], Raster] = partial(
            interpolation.resize_raster,
            size=size,
            padding_mode="wrap" if self._padding_mode == "wrap" else None,
            workers=workers,
            box=box,
            kernel_name=self._kernel_name,
        )
        if not passes and plan.scale_factor < 1 and has_alpha(source.channels):
            return interpolation.resize_premultiplied(source, interpolate)
        if not passes and plan.scale_factor <= 1:
            return interpolate(source)

        def upscale_channels(source: Raster, is_sparse: bool = False) -> Raster:
            copies_alpha = plan.scale_factor == 1 and has_alpha(source.channels)
            if not passes:
                return interpolate(source)
            if self._strength == 1 and not copies_alpha:
                return self._run_passes(source, passes, size, box, is_sparse, cancel_event)
            model_input, baseline_input = blending.tee_raster(source)
            if copies_alpha:
                model_input = model_input.map(lambda strip: strip[..., :-1])
            output = self._run_passes(model_input, passes, size, box, is_sparse, cancel_event)
            baseline = interpolate(baseline_input)
            return blending.blend_rasters(output, baseline, self._strength, workers)

        if not has_alpha(source.channels):
            return upscale_channels(source)
        from dbdn_cli.upscaling.alpha import upscale_with_alpha  # imports OpenCV

        upscale_sparse = partial(upscale_channels, is_sparse=True)
        return upscale_with_alpha(
            source, upscale_channels, upscale_sparse, self._padding_mode, workers, box
        )

    def upscale_raster(
        self, raster: Raster, plan: ResizePlan | float, cancel_event: Event | None = None
    ) -> Raster:
        """Return a lazy raster, which raises CancelledError once `cancel_event` is set.

        A number as `plan` is a scale factor.
        """
        if not isinstance(plan, ResizePlan):
            plan = ResizePlan.from_scale(raster.width, raster.height, plan)
        passes, box = self.plan_passes(plan), plan.box
        if self.runtime and passes:
            self.runtime.add_requested_macs(passes)
        if box:
            left, top, right, bottom = plan.get_input_region()
            raster = interpolation.crop_raster(raster, left, top, right, bottom)
            box = box.translate(-left, -top)
        create_stages = partial(self._create_stages, plan, box, passes, cancel_event)

        def iter_strips() -> Iterator[Pixels]:
            self._active_jobs.add(job := object())
            try:
                if raster.dtype.itemsize == 2 and passes:
                    strips = value_range.iter_upscaled_strips(raster, create_stages)
                else:
                    strips = iter(create_stages(raster).strips)
                for strip in strips:
                    if cancel_event and cancel_event.is_set():
                        raise CancelledError
                    yield strip
            finally:
                self._active_jobs.remove(job)

        width, height = plan.output_size
        return replace(raster, width=width, height=height, strips=iter_strips())
