"""Downloads and loads the pretrained weights of the perceptual metrics."""

import hashlib
import io
from dataclasses import replace
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from dbdn_cli.utils.cache import get_mirror_url, get_weights_directory
from dbdn_cli.utils.download import DownloadError, RemoteFile, download_file
from dbdn_cli.utils.errors import DbdnError
from dbdn_cli.utils.formatting import format_bytes
from dbdn_cli.utils.progress import Reporter

# The keys are the file names in the cache and on a mirror.
REMOTE_FILES = {
    "vgg16.safetensors": RemoteFile(
        "https://huggingface.co/timm/vgg16.tv_in1k/resolve/"
        "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f/model.safetensors",
        553_432_986,
        "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
    ),
    "lpips.pth": RemoteFile(
        "https://raw.githubusercontent.com/richzhang/PerceptualSimilarity/"
        "082bb24f84c091ea94de2867d34c4544f68e0963/lpips/weights/v0.1/vgg.pth",
        7_289,
        "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868",
    ),
    "dists.pth": RemoteFile(
        "https://raw.githubusercontent.com/dingkeyan93/DISTS/"
        "1267d8cb626c98706db3697422701c56a85ebf2e/DISTS_pytorch/weights.pt",
        12_288,
        "f5e65c96230b7f6ca995691647d482237e4cab8a50c5c4a5784f219ef0748218",
    ),
}


def _download_weights(name: str, reporter: Reporter) -> Path:
    """Return the path of the verified file."""
    remote, path = REMOTE_FILES[name], get_weights_directory() / name
    remote = replace(remote, url=get_mirror_url(name) or remote.url)
    if not path.exists() and (size := remote.size or 0) > 1e6:
        reporter.info(f"Downloading {name} ({format_bytes(size)}).")
    try:
        return download_file(remote, path, reporter)
    except DownloadError as error:
        raise DbdnError(f"{error}\nIf you have that file, copy it to {path}.") from error


def load_vgg16_tensors(reporter: Reporter) -> dict[str, Tensor]:
    """Return the weights of the convolutions, under torchvision's names."""
    path = _download_weights("vgg16.safetensors", reporter)
    with safetensors.safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names if name.startswith("features.")}


def load_pickled_tensors(name: str, reporter: Reporter) -> dict[str, Tensor]:
    path = _download_weights(name, reporter)
    content = path.read_bytes()
    # `weights_only` cannot read this pre-1.6 format, so unpickle only the exact pinned bytes.
    if hashlib.sha256(content).hexdigest() != REMOTE_FILES[name].sha256:
        raise DbdnError(f"{path}: the file changed after it was verified. Try again.")
    tensors = torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
    return {key: tensor.detach() for key, tensor in tensors.items()}
