import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import compute_max_difference, load_image, make_noise, make_photo, save_image
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_graphs import GraphBuilder, compute_expected

from dbdn_cli import Upscaler
from dbdn_cli.engines.onnx_engine import onnxruntime
from dbdn_cli.models.catalog import Model
from dbdn_cli.models.descriptor import SizeRequirements


def get_descriptor(path):
    model = Model(str(path))
    return model.get_descriptor(model.default_scale)


def run_onnx_runtime(path, pixels):
    session = onnxruntime.InferenceSession(path)
    batch = pixels.transpose(2, 0, 1)[None].astype(np.float32) / 255
    [output] = session.run(None, {session.get_inputs()[0].name: batch})
    return (output[0].transpose(1, 2, 0).clip(0, 1) * 255).round()


@given(
    scale=st.sampled_from([1, 2, 3, 8]),
    channel_count=st.sampled_from([1, 3]),
    is_input_nhwc=st.booleans(),
    is_output_nhwc=st.booleans(),
    is_channel_axis_declared=st.booleans(),
    dtype=st.sampled_from([np.float16, np.float32]),
    batch_size=st.sampled_from(["n", 1, 2]),
    size=st.sampled_from([("h", "w"), (24, 24), (16, 40)]),
    multiple=st.sampled_from([1, 2, 8]),
    image_size=st.tuples(st.integers(1, 50), st.integers(1, 50)),
)
def test_onnx_layout_precision_and_size_are_detected(
    scale, channel_count, is_input_nhwc, is_output_nhwc, is_channel_axis_declared, dtype,
    batch_size, size, multiple, image_size,
):  # fmt: skip
    channels = channel_count if is_channel_axis_declared else "c"
    shape = (batch_size, *size, channels) if is_input_nhwc else (batch_size, channels, *size)
    builder = GraphBuilder(shape, dtype)
    if is_input_nhwc:
        builder.add("Transpose", perm=[0, 3, 1, 2])
    builder.add("SpaceToDepth", blocksize=multiple).add("DepthToSpace", blocksize=multiple)
    builder.add_negative_upscale(scale, channel_count)
    if is_output_nhwc:
        builder.add("Transpose", perm=[0, 2, 3, 1])
    pixels = make_noise(*image_size, 3)
    assert np.array_equal(Upscaler(builder.save())(pixels), compute_expected(pixels, scale))


@pytest.mark.parametrize("multiple", [1, 3, 7, 9, 16, 40, 64])
def test_onnx_size_multiple_is_exact(multiple):
    builder = GraphBuilder().add("SpaceToDepth", blocksize=multiple)
    path = builder.add("DepthToSpace", blocksize=multiple).save()
    assert get_descriptor(path).size_requirements == SizeRequirements(multiple, multiple)


def test_onnx_minimum_size_is_exact():
    path = GraphBuilder().add("Conv", np.zeros((3, 3, 7, 7), np.float32))
    path = path.add("Pad", [0, 0, 3, 3, 0, 0, 3, 3]).save()
    assert get_descriptor(path).size_requirements == SizeRequirements(minimum=7)
    assert Upscaler(path)(make_noise(2, 1, 3)).shape == (2, 1, 3)


def test_onnx_size_fixed_by_tracing_is_detected():
    path = GraphBuilder().add("Reshape", [1, 3, 64, 64]).add_negative_upscale(2).save()
    pixels = make_noise(70, 90, 3)
    assert np.array_equal(Upscaler(path)(pixels), compute_expected(pixels, 2))


@pytest.mark.parametrize("size", [(24, 40), (40, 8)])
@pytest.mark.parametrize("seamless", [False, True])
def test_onnx_fixed_rectangle_supports_self_ensemble(size, seamless):
    path = GraphBuilder((1, 3, *size)).add_negative_upscale(2).save()
    upscaler = Upscaler(path, ensemble=True, seamless=seamless)
    for pixels in (make_noise(*size, 3), make_noise(27, 45, 3)):
        assert np.array_equal(upscaler(pixels), compute_expected(pixels, 2))


def test_onnx_failure_at_one_size_does_not_end_batch(dbdn):
    # The output has one column too many from a width of 100.
    path = GraphBuilder().add("Resize", "", np.float32([1, 1, 2.01, 2.01])).save()
    Path("input").mkdir()
    save_image("input/a.png", make_photo(9, 120)), save_image("input/b.png", make_photo(9, 9))
    files = dbdn("batch", "input", "-m", path, "--json", check=False).json["files"]
    assert [file["status"] for file in files] == ["failed", "done"]
    assert "120×9" in files[0]["error"]


def test_onnx_square_requirement_is_detected():
    path = GraphBuilder().add("Transpose", perm=[0, 1, 3, 2]).add("Max", "input.1").save()
    assert get_descriptor(path).size_requirements.square


@settings(max_examples=10)
@given(
    layers=st.lists(
        st.tuples(st.sampled_from([1, 3, 5]), st.integers(1, 2), st.booleans()),
        min_size=1,
        max_size=3,
    )
)
def test_onnx_convolutional_graph_is_tiled_exactly(layers):
    builder, rng = GraphBuilder(), np.random.default_rng(0)
    for size, dilation, is_upscaled in layers:
        weight = rng.normal(0, 0.5 / size, (3, 3, size, size)).astype(np.float32)
        geometry = {"pads": [size // 2 * dilation] * 4, "dilations": [dilation] * 2}
        builder.add("Conv", weight, np.full(3, 0.2, np.float32), **geometry)
        builder.add("PRelu", rng.normal(size=(3, 1, 1)).astype(np.float32))
        if is_upscaled:
            builder.add("Resize", "", np.float32([1, 1, 2, 2]), mode="cubic")
    path, pixels = builder.save(), make_noise(40, 50, 3)
    assert get_descriptor(path).receptive_radius is not None
    actual = Upscaler(path, tile=16)(pixels)
    assert compute_max_difference(actual, run_onnx_runtime(path, pixels)) <= 1


@pytest.mark.parametrize("thread_count", [1, 4])
def test_onnx_global_pooling_sees_entire_image(thread_count):
    path = GraphBuilder().add("GlobalAveragePool").add("Mul", "input.1").save()
    pixels = make_photo(300, 300)
    actual = Upscaler(path, threads=thread_count)(pixels)
    assert compute_max_difference(actual, run_onnx_runtime(path, pixels)) <= 1
    assert get_descriptor(path).receptive_radius is None


def test_onnx_upscaled_axes_named_like_input_axes_are_independent():
    builder = GraphBuilder((1, 3, "h", "w")).add("Neg").add("Abs").add_negative_upscale(2)
    pixels = make_noise(9, 11, 3)
    declaration = (builder.output, onnx.TensorProto.FLOAT, (1, 3, "h", "w"))
    model = onnx.load(path := builder.add("Neg").add("Abs").save())
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(*declaration))
    onnx.save(model, path)
    assert np.array_equal(Upscaler(path)(pixels), compute_expected(pixels, 2))


def test_onnx_keeps_16_bits_and_alpha():
    pixels = make_noise(20, 30, 4, dtype=np.uint16)
    pixels[..., 3] = 40_000
    actual = Upscaler(GraphBuilder().add_negative_upscale(2).save())(pixels)
    assert np.array_equal(actual[..., :3], compute_expected(pixels[..., :3], 2))
    assert (actual[..., 3] == 40_000).all()


def test_onnx_command_uses_file_scale_and_imports_no_torch():
    GraphBuilder().add_negative_upscale(3).save(), save_image("a.png")
    code = "import sys; from dbdn_cli import cli; cli.run(['upscale', 'a.png', '-m', 'm.onnx']); "
    subprocess.run([sys.executable, "-c", code + "sys.exit('torch' in sys.modules)"], check=True)
    assert np.array_equal(load_image("a_x3.png"), compute_expected(make_photo(), 3))


def test_onnx_url_is_cached_until_cleared(dbdn, server):
    url = server.add_file("m.onnx", GraphBuilder().add_negative_upscale(3).save().read_bytes())
    dbdn("models", "download", url)
    server.files.clear()
    dbdn("upscale", save_image("a.png"), "-m", url)
    assert np.array_equal(load_image("a_x3.png"), compute_expected(make_photo(), 3))
    assert dbdn("models", "clear", "--json").json["removed"] == 1


def test_onnx_external_data_is_read_once_from_beside_graph(dbdn, server):
    Path("models").mkdir()
    options = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    path = GraphBuilder().add_negative_upscale(2).save("models/m.onnx", **options)
    upscaler = Upscaler(path)
    url = server.add_file("m.onnx", path.read_bytes())
    dbdn("models", "download", url, check=False).assert_error("another file", "m.data")
    Path("models/m.data").unlink()
    copy = pickle.loads(pickle.dumps(upscaler))
    assert np.array_equal(copy(make_photo()), compute_expected(make_photo(), 2))
    dbdn("upscale", save_image("a.png"), "-m", path, check=False).assert_error("m.data")


@pytest.mark.parametrize(
    ("builder", "cause"),
    [
        (GraphBuilder().add("GlobalAveragePool").add("Flatten"), "to (1, 3)"),
        (GraphBuilder((1, 3, 8, 8)).add("Flatten"), "to (1, 192)"),
        (GraphBuilder(("n", 10)).add("Relu"), "(?, 10)"),
        (GraphBuilder(("n", 4, "h", "w")).add("Relu"), "(?, 4, ?, ?)"),
        (GraphBuilder(dtype=np.int64).add("Abs"), "floating-point"),
        (GraphBuilder().add("Conv", np.ones((21, 3, 1, 1), np.float32)), "(1, 21, 32, 32)"),
        (GraphBuilder().add("MaxPool", kernel_shape=[2, 2], strides=[2, 2]), "integer scale"),
        # Its output has the size of its input only at 32 × 32.
        (GraphBuilder().add("MaxPool", kernel_shape=[17, 17]).add_negative_upscale(2), "scale"),
    ],
)
def test_onnx_graph_that_is_no_image_model_is_rejected(dbdn, builder, cause):
    result = dbdn("upscale", save_image("a.png"), "-m", builder.save(), check=False)
    result.assert_error("m.onnx", "not an image-to-image model", cause)


@pytest.mark.parametrize("defect", ["truncated", "empty", "text", "operator", "nan"])
def test_onnx_corrupt_file_is_rejected(dbdn, defect):
    builder = GraphBuilder().add("Unknown" if defect == "operator" else "Mul", np.float32("nan"))
    content = builder.save().read_bytes()
    replacements = {"truncated": content[:-30], "empty": b"", "text": b"<html>"}
    Path("m.onnx").write_bytes(replacements.get(defect, content))
    dbdn("upscale", save_image("a.png"), "-m", "m.onnx", check=False).assert_error("m.onnx", "corr")
    assert not Path("a_x1.png").exists()
