"""Named models by other authors. The URLs, sizes and checksums are from OpenModelDB."""

from dataclasses import dataclass

_REAL_ESRGAN_RELEASES = "https://github.com/xinntao/Real-ESRGAN/releases/download"


@dataclass(frozen=True)
class ExternalModel:
    purpose: str
    url: str
    size: int
    sha256: str
    scale: int = 4
    author: str = "Xintao Wang"
    license: str = "BSD-3-Clause"
    required_extra: str = "spandrel"


EXTERNAL_MODELS = {
    "realesr-general": ExternalModel(
        "Real-ESRGAN: degraded photos",
        f"{_REAL_ESRGAN_RELEASES}/v0.2.5.0/realesr-general-x4v3.pth",
        4_885_111,
        "8dc7edb9ac80ccdc30c3a5dca6616509367f05fbc184ad95b731f05bece96292",
    ),
    "realesr-anime": ExternalModel(
        "Real-ESRGAN: anime video",
        f"{_REAL_ESRGAN_RELEASES}/v0.2.5.0/realesr-animevideov3.pth",
        2_504_012,
        "b8a8376811077954d82ca3fcf476f1ac3da3e8a68a4f4d71363008000a18b75d",
    ),
    "realesrgan-x4plus": ExternalModel(
        "Real-ESRGAN: degraded photos, slow",
        f"{_REAL_ESRGAN_RELEASES}/v0.1.0/RealESRGAN_x4plus.pth",
        67_040_989,
        "4fa0d38905f75ac06eb49a7951b426670021be3018265fd191d2125df9d682f1",
    ),
    "realesrgan-x4plus-anime": ExternalModel(
        "Real-ESRGAN: anime stills, slow",
        f"{_REAL_ESRGAN_RELEASES}/v0.2.2.4/RealESRGAN_x4plus_anime_6B.pth",
        17_938_799,
        "f872d837d3c90ed2e05227bed711af5671a6fd1c9f7d7e91c911a61f155e99da",
    ),
}
