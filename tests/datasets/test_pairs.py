import shutil
from pathlib import Path

import pytest
from helpers import make_photo, save_image

from dbdn_cli.datasets.pairs import find_image_pairs
from dbdn_cli.utils.errors import DbdnError
from dbdn_cli.utils.progress import Reporter


class CollectingReporter(Reporter):
    def __init__(self):
        self.warnings = []

    def warning(self, message):
        self.warnings.append(message)


def save_pair(hr_name, lr_name, scale=4):
    hr_path = save_image(hr_name, make_photo(50, 67))
    return hr_path, save_image(lr_name, make_photo(50 // scale, 67 // scale))


def find_pairs(hr_source="sharp", lr_source="soft", scale=None):
    reporter = CollectingReporter()
    return *find_image_pairs(Path(hr_source), Path(lr_source), scale, reporter), reporter.warnings


def test_find_image_pairs_ignores_extensions_case_and_suffixes():
    names = {
        "0001.png": "0001x4.png",
        "0002.png": "0002_x4.jpg",
        "Canon_1_HR.png": "canon_1_LR4.png",
        "Canon_2_LR4.png": "Canon_2_LR4.png",
        "box2.png": "box2.png",
        "box4.png": "box4x4.png",
        "a/same.png": "a/same_LR_x4.png",
        "b/same.png": "X4/b/same.png",
        "v1.2.png": "v1.2.webp",
    }
    expected = dict(save_pair(f"sharp/{hr}", f"soft/{lr}") for hr, lr in names.items())
    assert find_pairs() == (4, expected, [])


@pytest.mark.parametrize(
    ("hr_source", "lr_source", "hr_name", "lr_name"),
    [
        ("set", "set/LR_bicubic/X4", "set/HR/a.png", "set/LR_bicubic/X4/ax4.png"),
        ("set", "set", "set/HR/a.png", "set/LR/a.png"),
        ("set", "set", "set/a_HR.png", "set/a_LR4.png"),
        ("set", "set/soft", "set/a.png", "set/soft/a.png"),
        ("set/sharp", "set", "set/sharp/a.png", "set/a.png"),
        ("a.png", "ax4.png", "a.png", "ax4.png"),
    ],
)
def test_find_image_pairs_separates_overlapping_sources(hr_source, lr_source, hr_name, lr_name):
    expected = dict([save_pair(hr_name, lr_name)])
    assert find_pairs(hr_source, lr_source) == (4, expected, [])


def test_find_image_pairs_reads_archives():
    save_pair("sharp/a.png", "soft/a.png", 3)
    scale, pairs, _ = find_pairs(
        *(shutil.make_archive(n, "zip", ".", n) for n in ("sharp", "soft"))
    )
    assert scale == 3 and [(hr.name, lr.name) for hr, lr in pairs.items()] == [("a.png", "a.png")]


def test_find_image_pairs_names_each_skipped_image():
    expected = dict(save_pair(f"sharp/{name}.png", f"soft/{name}.png") for name in ("b", "c"))
    half = save_pair("sharp/a_half.png", "soft/a_half.png", 2)
    save_pair("sharp/only_sharp.png", "soft/only_soft.png")
    save_pair("sharp/corrupt.png", "soft/corrupt.png")[1].write_bytes(b"text")
    save_image(save_pair("sharp/square.png", "soft/square.png")[1], make_photo(16, 16))
    scale, pairs, warnings = find_pairs()
    assert (scale, pairs, len(warnings)) == (4, expected, 5)
    for text in (
        "only_sharp",
        "only_soft",
        "corrupt.png",
        "a_half.png: 33×25",
        "square.png: 16×16",
    ):
        assert any(text in warning for warning in warnings)
    assert find_pairs(scale=2)[:2] == (2, dict([half]))


@pytest.mark.parametrize("name", ["sharp/a.jpg", "sharp/a_HR.png", "soft/a_x2.png"])
def test_find_image_pairs_ambiguous_name_raises(name):
    save_pair("sharp/a.png", "soft/a.png")
    path = save_image(name)
    with pytest.raises(DbdnError) as error:
        find_pairs()
    assert str(path) in str(error.value) and str(path.with_name("a.png")) in str(error.value)


def test_find_image_pairs_without_valid_pair_raises():
    save_pair("sharp/a.png", "soft/b.png")
    with pytest.raises(DbdnError, match="lr_data=soft: no readable image has the name"):
        find_pairs()
    save_pair("sharp/a.png", "soft/a.png")
    with pytest.raises(DbdnError, match="1/3"):
        find_pairs(scale=3)
    with pytest.raises(DbdnError, match="1/N"):
        find_pairs("soft", "sharp")
