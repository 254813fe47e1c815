"""Small random weights in the layouts of VGG16, LPIPS and DISTS, and NumPy references."""

import hashlib
import io

import numpy as np
import safetensors.torch
import torch
from numpy.lib.stride_tricks import sliding_window_view

from dbdn_cli.metrics import pretrained
from dbdn_cli.utils.download import RemoteFile

# torchvision's notation: channel counts, and "M" for pooling.
LAYERS = [6, 6, "M", 8, 8, "M", 8, 8, 8, "M", 10, 10, 10, "M", 12, 12, 12]
STAGE_CHANNELS = [6, 8, 8, 10, 12]


class PerceptualWeights:
    def __init__(self):
        rng = np.random.default_rng(0)
        self.vgg, index, input_count = {}, 0, 3
        for layer in LAYERS:
            if layer != "M":
                shape, deviation = (layer, input_count, 3, 3), (2 / 9 / input_count) ** 0.5
                self.vgg[f"features.{index}.weight"] = rng.normal(0, deviation, shape)
                self.vgg[f"features.{index}.bias"] = rng.uniform(0, 0.2, layer)
                input_count = layer
            index += 1 if layer == "M" else 2
        self.lpips = {
            f"lin{index}.model.1.weight": rng.random((1, count, 1, 1))
            for index, count in enumerate(STAGE_CHANNELS)
        }
        self.dists = {
            key: rng.random((1, 3 + sum(STAGE_CHANNELS), 1, 1)) for key in ("alpha", "beta")
        }

    def serve(self, server, monkeypatch):
        """Pin these weights instead of the real ones, and make `server` their mirror."""
        files = {"vgg16.safetensors": self.vgg, "lpips.pth": self.lpips, "dists.pth": self.dists}
        for name, arrays in files.items():
            tensors = {key: torch.tensor(array).float() for key, array in arrays.items()}
            if name.endswith(".pth"):
                torch.save(tensors, file := io.BytesIO(), _use_new_zipfile_serialization=False)
                content = file.getvalue()
            else:
                content = safetensors.torch.save(tensors)
            server.add_file(name, content)
            sha256 = hashlib.sha256(content).hexdigest()
            remote = RemoteFile(f"{server.url}/origin/{name}", len(content), sha256)
            monkeypatch.setitem(pretrained.REMOTE_FILES, name, remote)
        monkeypatch.setenv("DBDN_WEIGHTS_URL", server.url)
        return self

    def _compute_features(self, image, pool):
        x = (image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        parameters, features = iter(self.vgg.values()), []
        for layer in LAYERS:
            if layer == "M":
                features.append(x)
                x = pool(x)
            else:
                x = np.tensordot(_get_windows(x), next(parameters), ([2, 3, 4], [1, 2, 3]))
                x = np.maximum(x + next(parameters), 0)
        return [*features, x]

    def compute_lpips(self, sr, hr):
        def pool(x):
            return sliding_window_view(x, (2, 2), (0, 1))[::2, ::2].max((3, 4))

        total, features = 0, [self._compute_features(image, pool) for image in (sr, hr)]
        for weight, *pair in zip(self.lpips.values(), *features, strict=True):
            x, y = (f / (np.linalg.norm(f, axis=2, keepdims=True) + 1e-10) for f in pair)
            total += ((x - y) ** 2 @ weight.ravel()).mean()
        return total

    def compute_dists(self, sr, hr):
        def pool(x):
            hann = np.outer([1, 2, 1], [1, 2, 1]) / 16
            return np.sqrt((_get_windows(x**2)[::2, ::2] * hann).sum((3, 4)) + 1e-12)

        features = [
            [np.broadcast_to(i / 255, (*i.shape[:2], 3)), *self._compute_features(i, pool)]
            for i in (sr, hr)
        ]
        texture, structure = [], []
        for x, y in zip(*features, strict=True):
            x_mean, y_mean = x.mean((0, 1)), y.mean((0, 1))
            covariance = (x * y).mean((0, 1)) - x_mean * y_mean
            texture.extend((2 * x_mean * y_mean + 1e-6) / (x_mean**2 + y_mean**2 + 1e-6))
            structure.extend((2 * covariance + 1e-6) / (x.var((0, 1)) + y.var((0, 1)) + 1e-6))
        weights = np.concatenate([self.dists["alpha"].ravel(), self.dists["beta"].ravel()])
        return 1 - np.average(texture + structure, weights=weights)


def _get_windows(x):
    return sliding_window_view(np.pad(x, [(1, 1), (1, 1), (0, 0)]), (3, 3), (0, 1))
