"""Chooses the device and precision on which a model runs, and falls back to the CPU."""

import math
import os
from dataclasses import dataclass, field, replace
from functools import partial
from threading import RLock
from typing import NamedTuple

import numpy as np

from dbdn_cli.engines.engine import Engine, Precision
from dbdn_cli.images.pixels import Pixels
from dbdn_cli.images.raster import PaddingMode
from dbdn_cli.models.catalog import Model
from dbdn_cli.models.descriptor import ModelDescriptor
from dbdn_cli.upscaling import channels, gpus, sizing, tile_planning
from dbdn_cli.upscaling.flat_regions import skip_flat_regions
from dbdn_cli.upscaling.tiling import Tiler
from dbdn_cli.utils.devices import GpuBackend
from dbdn_cli.utils.errors import DbdnError
from dbdn_cli.utils.memory import Budget, get_available_memory
from dbdn_cli.utils.progress import Reporter
from dbdn_cli.utils.workers import WorkerPool

# The int8 MACs that one core computes while the GPUs are initialized and measured.
_GPU_STARTUP_MACS = 1e12
_MIN_AVAILABLE_BYTES = 24e6
_FASTEST_PRECISIONS: dict[str, Precision] = {"cpu": "int8", "webgpu": "float32"}
_DEVICE_NAMES = {"torch": "cuda, mps", "webgpu": "webgpu"}


class Backend(NamedTuple):
    device: str
    precision: Precision


@dataclass
class _ProcessState:
    """A forked process must not use or destroy its parent's: their threads do not exist in it."""

    available_memory: int
    cpu_budget: Budget
    gpu_budget: Budget = field(default_factory=lambda: Budget(tile_planning.GPU_BUDGET))
    lock: RLock = field(default_factory=RLock)
    # By scale, backend and requested tile size.
    tilers: dict[tuple[int, Backend, int | None], Tiler] = field(default_factory=dict)


def _run_within_budget(
    function: Engine, budget: Budget, bytes_per_pixel: int, tiles: Pixels
) -> Pixels:
    with budget.reserve(tiles[..., 0].size * bytes_per_pixel):
        return function(tiles)


class Runtime:
    """Creates and caches the `Tiler` for each scale of a model."""

    def __init__(
        self,
        model: Model,
        workers: WorkerPool,
        reporter: Reporter,
        *,
        device: str,
        tile_size: int | None,
        ensemble: bool,
        full_precision: bool,
        padding_mode: PaddingMode,
    ) -> None:
        self._model, self._workers, self._reporter = model, workers, reporter
        self._device = device if device == "auto" else gpus.resolve_named_device(device)
        self._tile_size, self._ensemble, self._full_precision = tile_size, ensemble, full_precision
        self._padding_mode = padding_mode
        self._states: dict[int, _ProcessState] = {}
        self._requested_macs = 0
        self._has_warned_of_memory = False

    @property
    def _state(self) -> _ProcessState:
        if (pid := os.getpid()) not in self._states:
            if (memory := get_available_memory()) < _MIN_AVAILABLE_BYTES:
                raise DbdnError("Out of memory. Raise the memory limit of this process.")
            cpu_budget = Budget(tile_planning.compute_cpu_budget(memory))
            self._states.setdefault(pid, _ProcessState(memory, cpu_budget))
        return self._states[pid]

    def _choose_backend(self, scale: int, device: str, is_16_bit: bool = False) -> Backend:
        precision = _FASTEST_PRECISIONS.get(device, "float16")
        is_supported = precision in self._model.get_descriptor(scale).precisions
        if self._full_precision or is_16_bit or not is_supported:  # float16 has 11 significant bits
            precision = "float32"
        return Backend(device, precision)

    def _adapt_engine(self, engine: Engine, descriptor: ModelDescriptor, device: str) -> Engine:
        """Return an engine for RGB tiles of any size."""
        scale, radius = descriptor.scale, descriptor.receptive_radius
        requirements = descriptor.size_requirements
        if device != "cpu":
            engine = partial(gpus.reject_black_output, engine)
        engine = partial(channels.run_padded, engine, scale, requirements)
        if descriptor.input_channels == 1:
            engine = partial(channels.run_per_plane, engine)
        if self._ensemble:
            engine = partial(channels.run_self_ensemble, engine)
        # A GPU is faster on whole batches than on many regions of different sizes.
        if device == "cpu" and radius is not None and requirements.accepts_all_sizes(radius + 1):
            engine = partial(skip_flat_regions, engine, scale, radius)
        return engine

    def _create_tiler(self, scale: int, backend: Backend, tile_size: int | None) -> Tiler:
        descriptor, state = self._model.get_descriptor(scale), self._state
        plan = tile_planning.plan_tiles(
            descriptor,
            *backend,
            thread_count=self._workers.thread_count,
            tile_size=tile_size,
            ensemble=self._ensemble,
            available_memory=state.available_memory,
        )
        engine = descriptor.create_engine(*backend, plan.engine_thread_count)
        engine = self._adapt_engine(engine, descriptor, backend.device)
        function = partial(channels.upscale_channels, engine, scale, plan.overlap)
        budget = state.cpu_budget if backend.device == "cpu" else state.gpu_budget
        is_halving_noticeable = self._tile_size is not None or not plan.is_exact
        return Tiler(
            partial(_run_within_budget, function, budget, plan.bytes_per_pixel),
            scale,
            plan.overlap,
            plan.tile_size,
            "wrap" if self._padding_mode == "wrap" else descriptor.padding_mode,
            size_multiple=plan.size_multiple,
            batch_size=plan.batch_size,
            max_concurrency=plan.max_concurrency,
            is_exact=plan.is_exact,
            fixed_size=plan.fixed_size,
            max_pixel_count=plan.max_pixel_count,
            on_halving=self._warn_of_halving if is_halving_noticeable else lambda: None,
        )

    def _get_device_tiler(self, scale: int, backend: Backend, tile_size: int | None) -> Tiler:
        state, key = self._state, (scale, backend, tile_size)
        with state.lock:
            if key not in state.tilers:
                tiler = self._create_tiler(*key)
                # A named torch device is trusted: its reference could need an export to ONNX.
                if backend.device != "cpu" and self._device in ("auto", "webgpu"):
                    reference = self._get_device_tiler(scale, Backend("cpu", "float32"), tile_size)
                    gpus.check_output(tiler, backend.precision, reference)
                state.tilers[key] = tiler
            return state.tilers[key]

    def _warn_of_halving(self) -> None:
        if not self._has_warned_of_memory:
            self._has_warned_of_memory = True
            self._reporter.warning("The tiles do not fit in memory, so smaller ones are used.")

    def _report_failure(self, device: str, error: Exception, consequence: str) -> None:
        if isinstance(error, DbdnError):  # the model or the image is the cause
            raise error
        cause = "failed; check its driver"
        if isinstance(error, gpus.WrongOutputError):
            cause = str(error)
        elif isinstance(error, MemoryError):
            cause = "ran out of memory"
        detail = f" {error!r}" if os.environ.get("DBDN_DEBUG") else ""
        self._reporter.warning(f"The device {device} {cause}. {consequence}{detail}")

    def _fall_back_to_cpu(self, error: Exception) -> None:
        with self._state.lock:
            if self._device != "cpu":
                self._report_failure(self._device, error, "Continuing on the CPU.")
                self._device = "cpu"

    def _run_with_fallback(self, gpu_tiler: Tiler, tiles: Pixels) -> Pixels:
        if self._device != "cpu":
            try:
                return gpu_tiler.run_batch(tiles)
            except Exception as error:
                self._fall_back_to_cpu(error)
        backend = self._choose_backend(gpu_tiler.scale, "cpu", tiles.itemsize == 2)
        # This image keeps the GPU's tiles. A tile size of 0 gives each of them all threads.
        cpu_tiler = self._get_device_tiler(gpu_tiler.scale, backend, 0)
        return np.concatenate([cpu_tiler.run_batch(tile[None]) for tile in tiles])

    def _list_gpus(self, backend_name: GpuBackend) -> list[str]:
        try:
            return gpus.list_gpus(backend_name)
        except Exception as error:  # its libraries do not load
            self._report_failure(backend_name, error, "It is not used.")
            return []

    def _select_fastest_device(self, scale: int) -> str:
        def get_tiler(device: str) -> Tiler:
            backend = self._choose_backend(scale, device)
            return self._get_device_tiler(scale, backend, self._tile_size)

        throughputs, thread_count = {}, self._workers.thread_count
        for backend_name in self._model.get_descriptor(scale).gpu_backends:
            for device in self._list_gpus(backend_name):
                try:
                    throughputs[device] = gpus.measure_throughput(get_tiler(device), thread_count)
                except Exception as error:
                    self._report_failure(device, error, "It is not used.")
                else:
                    break  # a context on each further GPU would take memory from its other users
        if not throughputs:
            return "cpu"
        throughputs["cpu"] = gpus.measure_throughput(get_tiler("cpu"), thread_count)
        fastest = max(throughputs, key=throughputs.__getitem__)
        rates = ", ".join(f"{name} {rate / 1e6:.3g}" for name, rate in throughputs.items())
        self._reporter.info(f"Using {fastest}. Megapixels per second: {rates}.")
        tilers = self._state.tilers
        for key in [key for key in tilers if key[1].device not in ("cpu", fastest)]:
            del tilers[key]
        return fastest

    def get_backend(self, scale: int, is_16_bit: bool = False) -> Backend:
        """Return the device and precision on which the next image runs.

        With device "auto", that is the CPU until the work so far outweighs measuring the GPUs.
        """
        with self._state.lock:
            macs_per_thread = self._requested_macs / self._workers.thread_count
            if self._device == "auto" and macs_per_thread > _GPU_STARTUP_MACS:
                with self._reporter.track_step("Measuring the devices"):
                    self._device = self._select_fastest_device(scale)
            device = "cpu" if self._device == "auto" else self._device
            supported = self._model.get_descriptor(scale).gpu_backends
            if device != "cpu" and gpus.get_backend_name(device) not in supported:
                choices = ", ".join(["cpu", *(_DEVICE_NAMES[name] for name in supported)])
                self._reporter.warning(
                    f"This model does not run on {device}, only on {choices}. Using the CPU."
                )
                device = self._device = "cpu"
            return self._choose_backend(scale, device, is_16_bit)

    def get_tiler(self, scale: int, is_16_bit: bool = False) -> Tiler:
        backend = self.get_backend(scale, is_16_bit)
        if backend.device == "cpu":
            return self._get_device_tiler(scale, backend, self._tile_size)
        try:
            tiler = self._get_device_tiler(scale, backend, self._tile_size)
        except Exception as error:
            self._fall_back_to_cpu(error)
            return self.get_tiler(scale, is_16_bit)
        return replace(tiler, function=partial(self._run_with_fallback, tiler))

    def add_requested_macs(self, passes: list[sizing.NetworkPass]) -> None:
        descriptor = self._model.get_descriptor(passes[0].scale)
        pixel_count = sum(math.prod(input_size) for _, input_size in passes)
        macs = pixel_count * descriptor.macs_per_pixel * (8 if self._ensemble else 1)
        with self._state.lock:
            self._requested_macs += macs if "int8" in descriptor.precisions else 3 * macs
