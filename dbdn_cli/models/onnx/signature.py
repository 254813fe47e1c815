"""Finds the layout, scale and accepted sizes of a graph from its declaration and trial runs."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dbdn_cli.engines.onnx_engine import InvalidGraphError, OnnxSession
from dbdn_cli.models.descriptor import SizeRequirements

_DTYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64"}
# Common strides and window sizes divide these. The later ones are common fixed sizes.
_TRIAL_SIZES = (32, 48, 56, 60, 64, 72, 80, 96, 128, 192, 224, 256, 512)
_CHANNEL_COUNTS: tuple[Literal[1, 3], ...] = (3, 1)


class UnsupportedGraphError(Exception):
    """The graph is no image-to-image model. The message states why."""


@dataclass(frozen=True)
class Signature:
    input_name: str
    dtype: str
    batch_size: int
    channel_count: Literal[1, 3]
    # 1 for NCHW and 3 for NHWC.
    input_channel_axis: int
    output_channel_axis: int = 1
    scale: int = 1
    size_requirements: SizeRequirements = SizeRequirements()  # noqa: RUF009 (it is frozen)

    def get_input_shape(self, height: int, width: int) -> tuple[int, ...]:
        shape = [self.batch_size, height, width]
        shape.insert(self.input_channel_axis, self.channel_count)
        return tuple(shape)


def _get_static_shape(tensor: Any) -> list[int | None]:
    """Return the declared shape, with None for each dynamic axis. No shape means an image's."""
    shape = [size if isinstance(size, int) and size > 0 else None for size in tensor.shape]
    return shape or [None] * 4


def _format_shape(shape: list[int | None] | tuple[int, ...]) -> str:
    return f"({', '.join(str(size or '?') for size in shape)})"


def _can_be_channel_axis(shape: list[int | None], axis: int, channel_count: int) -> bool:
    if len(shape) != 4:
        return False
    if shape[axis]:
        return shape[axis] == channel_count
    # (N, 4, H, W) has 4 channels, not a fixed height of 4.
    height, width = (shape[index] for index in (1, 2, 3) if index != axis)
    return (height is None) == (width is None)


def _list_input_layouts(session: OnnxSession) -> list[Signature]:
    """Return the signatures that agree with the declared input."""
    if len(session.inputs) != 1 or not session.outputs:
        raise UnsupportedGraphError(f"it has {len(session.inputs)} inputs, not one image")
    [tensor] = session.inputs
    shape = _get_static_shape(tensor)
    if not {tensor.type, session.outputs[0].type} <= _DTYPES.keys():
        raise UnsupportedGraphError("its input and output must be floating-point tensors")
    layouts = [
        Signature(tensor.name, _DTYPES[tensor.type], shape[0] or 1, channel_count, axis)
        for channel_count in _CHANNEL_COUNTS
        for axis in (1, 3)
        if _can_be_channel_axis(shape, axis, channel_count)
    ]
    if not layouts:
        raise UnsupportedGraphError(
            f"its input {_format_shape(shape)} is no batch of RGB or gray images"
        )
    # A declared channel axis rules out the other one.
    return [layout for layout in layouts if shape[layout.input_channel_axis]] or layouts


class _Prober:
    """Runs trials in one input layout."""

    def __init__(self, session: OnnxSession, layout: Signature) -> None:
        self._session, self._layout = session, layout
        self._get_output_shape = cache(self._run_trial)
        shape = _get_static_shape(session.inputs[0])
        del shape[layout.input_channel_axis]
        _, self._fixed_height, self._fixed_width = shape
        # The first trial that ran, for the error message.
        self.example: str | None = None

    def _run_trial(self, height: int, width: int) -> tuple[int, ...] | None:
        """Return the output's shape, or None if the graph rejects this size."""
        input_shape = self._layout.get_input_shape(height, width)
        declared_shape = _get_static_shape(self._session.outputs[0])
        # A fixed size can be large, and so its trial slow.
        if self._fixed_height and self._fixed_width and all(declared_shape):
            shape = tuple(filter(None, declared_shape))
        else:
            image: NDArray[Any] = np.full(input_shape, 0.5, self._layout.dtype)
            try:
                shape = self._session.run(**{self._layout.input_name: image}).shape
            except InvalidGraphError:
                return None
        self.example = self.example or f"{_format_shape(input_shape)} to {_format_shape(shape)}"
        return shape

    def _match_output(self, height: int, width: int) -> Signature | None:
        """Return the signature if the output is the input's image, at an integer scale."""
        layout, shape = self._layout, self._get_output_shape(height, width)
        if not shape or len(shape) != 4:
            return None
        for axis in (1, 3):
            scale = shape[2 if axis == 1 else 1] // height
            expected = replace(layout, input_channel_axis=axis)
            if scale and shape == expected.get_input_shape(scale * height, scale * width):
                return replace(layout, output_channel_axis=axis, scale=scale)
        return None

    def _find_size_requirements(self, size: int, signature: Signature) -> SizeRequirements | None:
        """`signature` holds at `size` × `size`. Return None if that is a coincidence."""

        def is_accepted(height: int, width: int) -> bool:
            return self._match_output(height, width) == signature

        for multiple in (divisor for divisor in range(1, size + 1) if size % divisor == 0):
            if is_accepted(size + multiple, size + multiple):
                square = not is_accepted(size + multiple, size + 3 * multiple)
                sizes = range(multiple, size + 1, multiple)
                minimum = sizes[bisect_left(sizes, True, key=lambda s: is_accepted(s, s))]
                return SizeRequirements(minimum, multiple, square)
        if self._get_output_shape(2 * size, 2 * size):
            return None  # for example, the graph crops a border
        # Tracing often fixes a size inside a graph whose axes are declared as dynamic.
        return SizeRequirements(fixed=(size, size))

    def find_signature(self) -> Signature | None:
        if self._fixed_height or self._fixed_width:
            size = self._fixed_height or self._fixed_width or 0
            fixed_size = self._fixed_height or size, self._fixed_width or size
            signature = self._match_output(*fixed_size)
            requirements = SizeRequirements(fixed=fixed_size)
            return signature and replace(signature, size_requirements=requirements)
        mismatch_count = 0
        for size in _TRIAL_SIZES:
            signature = self._match_output(size, size)
            if signature and (found := self._find_size_requirements(size, signature)):
                return replace(signature, size_requirements=found)
            # A graph that runs but returns no image would be slow to reject at every size.
            mismatch_count += bool(self._get_output_shape(size, size))
            if mismatch_count == 5:
                break
        return None


def find_signature(session: OnnxSession) -> Signature:
    """Raises UnsupportedGraphError."""
    probers = [_Prober(session, layout) for layout in _list_input_layouts(session)]
    for prober in probers:
        if signature := prober.find_signature():
            return signature
    for prober in probers:
        if prober.example:
            raise UnsupportedGraphError(
                f"it maps {prober.example}; expected the same channels at an integer scale"
            )
    raise UnsupportedGraphError("it fails on every trial image")
