from pathlib import Path

import pytest

from dbdn_cli.commands.console import ConsoleReporter
from dbdn_cli.datasets.local import find_local_images


@pytest.mark.parametrize(
    ("expected", "skipped"),
    [
        ("Flickr2K_HR/1.png", "Flickr2K_LR_bicubic/X2/1x2.png Flickr2K_LR_unknown/X4/1x4.png"),
        ("DIV2K_train_HR/1.png DIV2K_valid_HR/8.png mine/a.jpg", "DIV2K_train_LR_x8/1x8.png"),
        ("Set5/GTmod12/a.png", "Set5/LRbicx2/a.png Set5/original/a.png"),
        ("gt/0/a.png", "lq/0/a.png"),
        ("high_res/a.png", "low_res/a.png LowResolution/a.png"),
        ("HR/a.png", "other/a.png b.png"),
        ("lr_hr/gt/a.png", "lr_hr/lq/a.png"),
        ("img_001_SRF_2_HR.png", "img_001_SRF_2_LR.png"),
        ("a.jpg a.png", "a_x2.png a_jpg_x1.5.jpg a_w600h400.webp b_x2_compare.png"),
        ("a.jpg", "upscaled_x2/a.jpg"),
        ("curves.png", "run/curves.png"),
        ("LR_exports/a.jpg b-LR.jpg bmw_x5.jpg three/a.jpg", ""),
    ],
)
def test_find_local_images_lists_only_ground_truth(expected, skipped):
    for name in f"{expected} {skipped} run/log.csv".split():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).touch()
    paths = find_local_images(Path("data"), reporter := ConsoleReporter(silent=True))
    assert set(paths) == {Path("data", name) for name in expected.split()}
    assert bool(reporter.messages) == bool(skipped)
