"""Makes an ONNX graph self-contained."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError

from dbdn_cli.utils.errors import ModelError


def embed_external_data(path: Path, content: bytes, is_allowed: bool) -> bytes:
    """Return the graph `content` with the tensors that it stores in files beside `path`."""
    try:
        model = onnx.load_from_string(content)
    except DecodeError as error:
        raise ModelError(f"{path}: corrupt or truncated ONNX file.") from error
    tensors = onnx.external_data_helper._get_all_tensors(model)
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    names = ", ".join(sorted({entry.value for entry in entries if entry.key == "location"})[:3])
    if not names:
        return content
    if not is_allowed:
        raise ModelError(f"{path}: its weights are in another file ({names}). Download both.")
    try:
        # This rejects links, and locations outside the directory.
        onnx.load_external_data_for_model(model, str(path.resolve().parent))
        return bytes(model.SerializeToString())
    except (OSError, ValueError, EncodeError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"{path}: its weights must be complete, under 2 GB, and beside it in {names}."
        ) from error
