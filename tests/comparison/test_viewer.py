"""Drives the pages of `compare` and `benchmark --report` in Chromium."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import load_image, make_noise, make_photo, save_image
from playwright.sync_api import expect, sync_playwright

from dbdn_cli.upscaling import estimation

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
LABEL = '</script><img src onerror="document.title=1"> {{7*7}} 写真 صورة ' + "W" * 80


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def open_page(browser):
    """Opens a file, and fails the test on a script error or a request for anything else."""
    problems = []

    def open_file(path, **options):
        url, page = Path(path).resolve().as_uri(), browser.new_page(offline=True, **options)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda r: r.url.startswith((url, "data:")) or problems.append(r.url))
        page.goto(url)
        return page

    yield open_file
    for context in browser.contexts:
        context.close()
    assert not problems


@pytest.fixture
def page_path(dbdn, monkeypatch):
    """A 480×480 stage: black on the left; on the right, red encodes x and green encodes y."""
    monkeypatch.setattr(estimation, "_MIN_SAMPLE_SECONDS", 0)
    y, x = np.mgrid[:480, :480] // 2
    save_image("ramp.png", np.dstack([x, y, np.full_like(x, 255)]).astype(np.uint8))
    save_image("a&b 写真.png", np.zeros((120, 120, 3), np.uint8))
    flags = ("-s", 4, "-m", "lanczos", "--results", "ramp.png", "--results", f"{LABEL}=ramp.png")
    return dbdn("compare", "a&b 写真.png", *flags).stdout.strip()


def measure_stage(page):
    """Return the divider's percentage, and the image x and y near the top right, from pixels."""
    pixels = load_image(io.BytesIO(page.locator(".stage").screenshot()), "RGB").astype(int)
    return 100 * (pixels[10, :, 2] < 128).mean(), *(2 * pixels[10, -10, :2])


def drag_mouse(page, start, stop):
    box = page.locator(".stage").bounding_box()
    page.mouse.move(box["x"] + start[0], box["y"] + start[1])
    page.mouse.down()
    page.mouse.move(box["x"] + stop[0], box["y"] + stop[1], steps=2)
    page.mouse.up()


def test_viewer_mouse_moves_divider_zooms_pans_and_copies(open_page, page_path):
    page = open_page(page_path, permissions=["clipboard-read", "clipboard-write"])
    assert measure_stage(page) == pytest.approx((50, 470, 10), abs=3)
    drag_mouse(page, (300, 100), (120, 100))
    page.get_by_label("Zoom in").click()
    assert measure_stage(page) == pytest.approx((25, 355, 125), abs=3)
    drag_mouse(page, (400, 100), (300, 200))
    drag_mouse(page, (120, 100), (360, 100))
    assert measure_stage(page) == pytest.approx((75, 405, 75), abs=3)
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    assert "a&b 写真.png" in command and command.endswith("-s 4 -m lanczos")


def test_viewer_keyboard_reaches_every_control(open_page, page_path):
    page = open_page(page_path)
    for key in ("Tab", "Tab", "Tab", "+", "ArrowRight", "ArrowDown", "Tab", "PageDown"):
        page.keyboard.press(key)
    assert measure_stage(page) == pytest.approx((40, 385, 155), abs=3)
    for key in ("Tab", "Enter", "Tab", "Tab", "Enter"):  # zoom out, then select the first panel
        page.keyboard.press(key)
    expect(page.get_by_label("Zoom", exact=True)).to_have_text("1×")
    expect(page.get_by_label("Right", exact=True)).to_have_value("lanczos")
    assert measure_stage(page)[0] == pytest.approx(100, abs=3)


def test_viewer_at_phone_width_fits_responds_to_touch_and_shows_names(open_page, page_path):
    viewport = {"width": 320, "height": 640}
    page = open_page(page_path, viewport=viewport, has_touch=True, is_mobile=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    page.locator(".stage").tap(position={"x": 72, "y": 50})
    assert measure_stage(page)[0] == pytest.approx(25, abs=3)
    assert page.locator(".panels bdi").all_text_contents() == ["lanczos", "ramp.png", LABEL]
    assert page.title().startswith("a&b 写真.png")


def test_report_viewers_are_independent_and_fit_phone_width(open_page, dbdn):
    save_image("set/a.png", make_photo()), save_image("set/b.png", make_noise(40, 40, 3))
    dbdn("benchmark", "--data", "set", "-m", f"{LABEL}=lanczos", "--report", "report.html")
    page = open_page("report.html", viewport={"width": 320, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    page.get_by_label("Zoom in").nth(1).click()
    assert page.locator("output").all_text_contents() == ["1×", "2×", *["1×"] * 4]
    expect(page.get_by_label("Right", exact=True).last).to_have_value(LABEL)
