import http.server
import sys
import threading
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import color, data, metrics

FIXTURES = Path(__file__).with_name("fixtures")
DBDN_COMMAND = [sys.executable, "-m", "dbdn_cli"]


def make_photo(height=48, width=64, top=60, left=170):
    """A crop of a public-domain photo that no model was trained on."""
    return data.astronaut()[top : top + height, left : left + width].copy()


def make_noise(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(np.iinfo(dtype).max + 1, size=shape, dtype=dtype)


def save_image(name, pixels=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_photo() if pixels is None else pixels).save(name, **options)
    return Path(name)


def load_image(name, mode=None):
    with Image.open(name) as image:
        return np.asarray(image.convert(mode) if mode else image)


def compute_max_difference(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).max()


def compute_mean_difference(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


def compute_reference_scores(hr, sr, border):
    """PSNR and SSIM by scikit-image."""
    pair = [np.atleast_3d(pixels)[border:-border, border:-border] for pixels in (hr, sr)]
    lumas = [(color.rgb2ycbcr(p) if p.shape[2] == 3 else p)[..., 0].astype(float) for p in pair]
    window = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    return (
        metrics.peak_signal_noise_ratio(*lumas, data_range=255),
        metrics.structural_similarity(*lumas, data_range=255, **window),
    )


def list_files(directory="."):
    """Every file but the markers and manifests of output directories."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    excluded = {".dbdn-output", ".dbdn-manifest", ".dbdn-manifest.lock"}
    return sorted(p.relative_to(directory).as_posix() for p in paths if p.name not in excluded)


def save_random_weights(path, config, scale):
    import torch

    from dbdn_cli.models.dbdn.network import DBDN
    from dbdn_cli.models.dbdn.serialization import get_network_tensors
    from dbdn_cli.models.dbdn.weights import Header, save_weights

    torch.manual_seed(0)
    save_weights(
        Path(path), Header(config, scale), network=get_network_tensors(DBDN(config, scale))
    )
    return Path(path)


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _send_status(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        server = self.server
        range_header = self.headers.get("Range")
        server.requests.append((self.path, range_header))
        if server.errors or self.path not in server.files:
            self._send_status(server.errors.pop(0) if server.errors else 404, server.error_headers)
            return
        if server.stall:
            server.closing.wait(5)
            return
        body = server.files[self.path]
        validator = self.headers.get("If-Range")
        is_current = not validator or (validator == server.etag and not validator.startswith("W/"))
        start = (
            int(range_header[6:-1]) if range_header and server.supports_ranges and is_current else 0
        )
        if start >= len(body) > 0:
            self._send_status(416, {"Content-Range": f"bytes */{len(body)}"})
            return
        self.send_response(206 if start else 200)
        if start:
            total, body = len(body), body[: start + server.max_range_length]
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{total}")
        if server.etag:
            self.send_header("ETag", server.etag)
        self.send_header("Content-Type", server.content_type)
        self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        while server.byte_interval and not server.closing.wait(server.byte_interval):
            self.wfile.write(b"x")
        self.wfile.write(body[start:][: server.truncations.pop(0) if server.truncations else None])


class LoopbackServer(http.server.ThreadingHTTPServer):
    """Injects failures: each request consumes one of `truncations` or `errors`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.requests, self.truncations, self.errors = {}, [], [], []
        self.supports_ranges, self.stall, self.etag = True, False, None
        self.error_headers, self.max_range_length, self.byte_interval = {}, sys.maxsize, 0
        self.content_type = "application/octet-stream"
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def add_file(self, name, body):
        self.files[f"/{name}"] = body
        return f"{self.url}/{name}"

    def handle_error(self, request, address):
        pass

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *details):
        self.closing.set()
        self.shutdown()
        self.server_close()
