"""Runs an ONNX graph with ONNX Runtime, on the CPU or on any GPU through WebGPU."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

from numpy.typing import NDArray

from dbdn_cli.utils.memory import get_available_memory

# ONNX Runtime sends telemetry unless this is set before it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(4)

# A forked process has none of the threads of the WebGPU device, and may inherit held locks.
_MAIN_PID = os.getpid()
# All sessions share one WebGPU device, which is not thread-safe.
_WEBGPU_LOCK = Lock()
_ARENA_LOCK = Lock()
# Of the available memory. An arena that takes it all makes the other libraries crash.
_MAX_ARENA_FRACTION = 0.5
_ALLOCATION_MESSAGES = (
    *("bad_alloc", "bad allocation", "to allocate", "Available memory of"),
    # WebGPU, whose devices also limit the size of each buffer.
    *("[Invalid Buffer", "buffer size", "binding size", "OUT_OF_DEVICE_MEMORY", "E_OUTOFMEMORY"),
)


class InvalidGraphError(Exception):
    """ONNX Runtime rejected the graph, its initializers or its inputs."""


@cache
def _register_shared_arena() -> None:
    """An arena keeps its peak size, so one for each session would multiply the memory."""
    memory_info = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    config = onnxruntime.OrtArenaCfg({"max_mem": int(_MAX_ARENA_FRACTION * get_available_memory())})
    onnxruntime.create_and_register_allocator(memory_info, config)


@cache
def _register_webgpu() -> str:
    """Return the provider's name. A second registration raises, and crashes the process at exit."""
    import onnxruntime_ep_webgpu

    onnxruntime.register_execution_provider_library(
        "webgpu", onnxruntime_ep_webgpu.get_library_path()
    )
    return str(onnxruntime_ep_webgpu.get_ep_name())


def list_webgpu_devices() -> list[Any]:
    if os.getpid() != _MAIN_PID:
        return []
    with _WEBGPU_LOCK:
        try:
            name = _register_webgpu()
        except Exception:  # the platform has no wheel, or its library does not load
            return []
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's exception classes have no common base
        if any(text in str(error) for text in _ALLOCATION_MESSAGES):
            raise MemoryError from error
        raise InvalidGraphError(str(error)) from error


class OnnxSession:
    """Raises InvalidGraphError, or MemoryError if an allocation fails."""

    def __init__(
        self,
        graph: bytes | Path,
        thread_count: int,
        device: str = "cpu",
        initializers: Mapping[str, NDArray[Any]] = {},
    ) -> None:
        """`initializers` supplies, by name, the tensors that `graph` declares as external data."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 4
        # One memory pattern per tile size would grow without bound over a directory of images.
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # The session does not copy these buffers, so they must live as long as it does.
        self._values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, initializers.values()))
        self._lock: AbstractContextManager[object] = nullcontext()
        with _translate_errors():
            # With shared allocators, WebGPU plugin 0.6 computes wrong pixels.
            if device == "cpu" and os.getpid() == _MAIN_PID:
                with _ARENA_LOCK:
                    _register_shared_arena()
                options.add_session_config_entry("session.use_env_allocators", "1")
            options.add_external_initializers(list(initializers), self._values)
            if device == "webgpu":
                options.add_provider_for_devices(list_webgpu_devices()[:1], {})
                self._lock = _WEBGPU_LOCK
            providers = ["CPUExecutionProvider"] if device == "cpu" else None
            # ONNX Runtime's own fallback prints to standard output, and hides the failure.
            with self._lock:
                self._session = onnxruntime.InferenceSession(
                    graph, options, providers, enable_fallback=False
                )
        # Each has a name, a shape and a type.
        self.inputs: list[Any] = self._session.get_inputs()
        self.outputs: list[Any] = self._session.get_outputs()

    def run(self, /, **inputs: NDArray[Any]) -> NDArray[Any]:
        """Return the graph's first output."""
        with _translate_errors(), self._lock:
            result: NDArray[Any] = self._session.run([self.outputs[0].name], inputs)[0]
        return result
