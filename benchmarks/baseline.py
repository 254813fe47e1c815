"""Runs one baseline like its own tool. Requires OpenCV contrib and ncnn, or spandrel.

python baseline.py WEIGHTS_DIRECTORY NAME SCALE INPUT_DIRECTORY OUTPUT_DIRECTORY

WEIGHTS_DIRECTORY contains waifu2x/, realesrgan/ and opencv/.
"""

import sys
from pathlib import Path

import cv2
import numpy as np

WAIFU2X_MODELS = {"waifu2x": "scale2.0x_model", "waifu2x-denoise": "noise1_scale2.0x_model"}
REAL_ESRGAN = "realesr-general-x4v3"
BASELINE_SCALES = {
    "waifu2x": [2],
    "waifu2x-denoise": [2],
    "fsrcnn": [2, 3, 4],
    "espcn": [2, 3, 4],
    REAL_ESRGAN: [4],
}
TILE_SIZE = 200


def load_ncnn_model(model_path, scale, padding, output_padding):
    """`output_padding` is the part of a tile's `padding` that remains in the network's output."""
    import ncnn

    net = ncnn.Net()
    net.opt.use_vulkan_compute = False
    net.load_param(f"{model_path}.param")
    net.load_model(f"{model_path}.bin")

    def upscale(bgr):
        height, width = bgr.shape[:2]
        padded = cv2.copyMakeBorder(bgr, padding, padding, padding, padding, cv2.BORDER_REPLICATE)
        padded_size, offset = TILE_SIZE + 2 * padding, scale * output_padding
        sr = np.empty((scale * height, scale * width, 3), np.uint8)
        for top in range(0, height, TILE_SIZE):
            for left in range(0, width, TILE_SIZE):
                tile = padded[top : top + padded_size, left : left + padded_size, ::-1]
                planes = np.ascontiguousarray(tile.transpose(2, 0, 1), np.float32) / 255
                extractor = net.create_extractor()
                extractor.input(net.input_names()[0], ncnn.Mat(planes))
                sr_planes = np.array(extractor.extract(net.output_names()[0])[1])
                window = sr[scale * top :, scale * left :][: scale * TILE_SIZE, : scale * TILE_SIZE]
                valid = sr_planes[::-1, offset:, offset:][:, : window.shape[0], : window.shape[1]]
                window[:] = (valid.transpose(1, 2, 0) * 255 + 0.5).clip(0, 255)
        return sr

    return upscale


def load_opencv_model(directory, name, scale):
    net = cv2.dnn_superres.DnnSuperResImpl_create()
    net.readModel(str(directory / f"{name.upper()}_x{scale}.pb"))
    net.setModel(name, scale)
    return net.upsample


def load_spandrel_model(path):
    import spandrel
    import torch

    model = spandrel.ModelLoader().load_from_file(path).eval()

    def upscale(bgr):
        lr = torch.from_numpy(bgr[..., ::-1].copy()).permute(2, 0, 1)[None].contiguous() / 255
        return (model(lr)[0] * 255).round().byte().permute(1, 2, 0).numpy()[..., ::-1]

    return upscale


def main(weights_directory, name, scale, input_directory, output_directory):
    if name in WAIFU2X_MODELS:
        model_path = Path(weights_directory, "waifu2x", WAIFU2X_MODELS[name])
        upscale = load_ncnn_model(model_path, scale=2, padding=7, output_padding=0)
    elif name == REAL_ESRGAN:
        model_path = Path(weights_directory, "realesrgan", name)
        upscale = load_ncnn_model(model_path, scale=4, padding=10, output_padding=10)
    elif name == "spandrel":
        upscale = load_spandrel_model(Path(weights_directory, "realesrgan", f"{REAL_ESRGAN}.pth"))
    else:
        upscale = load_opencv_model(Path(weights_directory, "opencv"), name, int(scale))
    Path(output_directory).mkdir(exist_ok=True)
    for path in sorted(Path(input_directory).iterdir()):
        options = [cv2.IMWRITE_JPEG_QUALITY, 95] if path.suffix == ".jpg" else []
        cv2.imwrite(f"{output_directory}/{path.name}", upscale(cv2.imread(str(path))), options)


if __name__ == "__main__":
    main(*sys.argv[1:])
