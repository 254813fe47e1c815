import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import DBDN_COMMAND, list_files, load_image, make_noise, save_image

from dbdn_cli.batch import tracking
from dbdn_cli.models import catalog
from dbdn_cli.upscaling import file_conversion

MANIFEST = Path("out/.dbdn-manifest")


def save_noise(name, seed=0, size=8):
    return save_image(name, make_noise(size, size, 3, seed=seed))


def replace_keeping_mtime(path, seed, size=8):
    """With BMP, the file size stays the same too."""
    status = os.stat(path)
    save_noise(path, seed, size)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture(autouse=True)
def trust_recent_timestamps(monkeypatch):
    """Otherwise every input here would be hashed on every run, because it is new."""
    monkeypatch.setattr(tracking, "_TIMESTAMP_RESOLUTION_SECONDS", 0)


@pytest.fixture
def run_batch(dbdn):
    """Returns each input's status, with "outdated" for a failure of that kind."""

    def run(*flags, directory="in", output="out"):
        result = dbdn("batch", directory, "-o", output, "--json", *flags, check=False)
        files = result.json["files"]
        assert result.exit_code == any(file["status"] == "failed" for file in files)
        return {Path(f["input"]).name: "outdated" if f["outdated"] else f["status"] for f in files}

    return run


def test_replaced_input_is_outdated_until_update(dbdn, run_batch):
    save_noise("in/a.bmp"), save_noise("in/b.bmp")
    run_batch()
    before = Path("out/a.bmp").read_bytes()
    replace_keeping_mtime("in/a.bmp", seed=1)
    result = dbdn("batch", "in", "-o", "out", check=False)
    result.assert_error("out/a.bmp is out of date: the input changed", "--update")
    assert "1 failed (1 out of date)" in result.stdout and Path("out/a.bmp").read_bytes() == before
    assert run_batch("--update") == {"a.bmp": "done", "b.bmp": "skipped"}
    dbdn("upscale", "in/a.bmp", "-o", "expected.bmp")
    assert Path("out/a.bmp").read_bytes() == Path("expected.bmp").read_bytes()
    assert run_batch() == {"a.bmp": "skipped", "b.bmp": "skipped"}


@pytest.mark.parametrize(
    "flags",
    [
        *("--model fast", "--scale 3", "--width 16", "--height 16", "--quality 50"),
        *("--strength 0.5", "--strength 0", "--strip", "--ensemble", "--seamless"),
        "--full-precision",
    ],
)
def test_changed_setting_is_outdated_until_update(dbdn, run_batch, flags):
    save_noise("in/a.jpg")
    run_batch()
    flags = flags.split()
    dbdn("batch", "in", "-o", "out", *flags, check=False).assert_error("out of date", flags[0])
    assert run_batch(*flags, "--update") == {"a.jpg": "done"}
    assert run_batch(*flags) == {"a.jpg": "skipped"}
    assert run_batch() == {"a.jpg": "outdated"}


def test_equivalent_settings_are_up_to_date(run_batch):
    save_noise("in/a.png")
    run_batch()
    flags = "-s 2.0 -m photo --strength 1 --format png --tile 64 --threads 1 --device cpu"
    assert run_batch(*flags.split()) == {"a.png": "skipped"}


def test_model_file_is_identified_by_content(run_batch):
    save_noise("in/a.png")
    shutil.copy(catalog.BUNDLED_DIRECTORY / "fast_x2.safetensors", "first.safetensors")
    run_batch("-m", "first.safetensors")
    Path("first.safetensors").rename("second.safetensors")
    assert run_batch("-m", "second.safetensors") == {"a.png": "skipped"}
    shutil.copy(catalog.BUNDLED_DIRECTORY / "photo_x2.safetensors", "second.safetensors")
    assert run_batch("-m", "second.safetensors") == {"a.png": "outdated"}


def test_new_bundled_weights_are_not_a_change(run_batch, monkeypatch):
    save_noise("in/a.png")
    run_batch()
    Path("weights").mkdir()
    shutil.copy(catalog.BUNDLED_DIRECTORY / "fast_x2.safetensors", "weights/photo_x2.safetensors")
    monkeypatch.setitem(catalog.load_catalog(), "photo", catalog.load_catalog()["fast"])
    monkeypatch.setattr(catalog, "BUNDLED_DIRECTORY", Path("weights"))
    assert run_batch() == {"a.png": "skipped"}


def test_edited_output_is_replaced_only_by_overwrite(dbdn, run_batch):
    save_noise("in/a.bmp")
    run_batch()
    edited = save_noise("out/a.bmp", size=16).read_bytes()
    assert "was edited" in dbdn("batch", "in", "-o", "out", "--update").stderr
    save_noise("in/a.bmp", seed=1)
    dbdn("batch", "in", "-o", "out", "--update", check=False).assert_error("edited", "--overwrite")
    assert Path("out/a.bmp").read_bytes() == edited
    assert run_batch("--overwrite") == {"a.bmp": "done"}
    replace_keeping_mtime("out/a.bmp", seed=2, size=16)
    assert run_batch("--update", "-m", "fast") == {"a.bmp": "outdated"}
    Path("out/a.bmp").write_bytes(b"")
    assert run_batch("--update") == {"a.bmp": "failed"}


def test_output_without_record_is_checked_by_size(dbdn, run_batch):
    for name in "abcd":
        save_noise(f"in/{name}.png")
    save_noise("out/a.png", size=16), save_noise("out/b.png", size=24)
    Path("out/c.png").write_text("not an image")
    before = [Path("out", name).read_bytes() for name in list_files("out")]
    expected = {"a.png": "skipped", "b.png": "outdated", "c.png": "failed", "d.png": "done"}
    assert run_batch("--update") == expected
    save_noise("in/a.png", seed=1)
    assert run_batch("--update") == expected | {"a.png": "outdated", "d.png": "skipped"}
    assert [Path("out", name).read_bytes() for name in list_files("out")[:3]] == before


def test_copied_directories_keep_their_records(run_batch):
    save_noise("in/sub/a.bmp"), save_noise("in/sub/b.bmp")
    run_batch("-r")
    for name in ("in", "out"):
        shutil.copytree(name, f"copy/{name}", copy_function=shutil.copyfile)
    save_noise("copy/in/sub/a.bmp", seed=1)
    os.utime("copy/in/sub/a.bmp", (0, 0))
    statuses = run_batch("-r", directory="copy/in", output="copy/out")
    assert statuses == {"a.bmp": "outdated", "b.bmp": "skipped"}
    statuses = run_batch("--update", directory="copy/in/sub", output="copy/out/sub")
    assert statuses == {"a.bmp": "done", "b.bmp": "skipped"}


def test_unchanged_rerun_hashes_and_writes_nothing(run_batch, monkeypatch):
    save_noise("in/a.png"), save_noise(os.fsdecode(b"in/\xff.png"))
    run_batch()
    for path in ("in/a.png", "out/a.png"):
        os.utime(path, (0, 0))
    run_batch()
    before = MANIFEST.read_bytes()
    monkeypatch.setattr(tracking, "compute_sha256", None)
    assert list(run_batch().values()) == ["skipped"] * 2 and MANIFEST.read_bytes() == before


def test_recent_input_status_is_not_trusted(monkeypatch):
    monkeypatch.setattr(tracking, "_TIMESTAMP_RESOLUTION_SECONDS", 3600)
    assert tracking.fingerprint_input(save_noise("a.png")).stat_key is None


@pytest.mark.parametrize(
    ("first", "second"), [("hat.jpg", "hat.png"), ("hat.png", "hat.jpg"), ("hat.png", "HAT.png")]
)
def test_output_keeps_name_when_inputs_come_and_go(run_batch, first, second):
    save_noise(f"in/{first}")
    run_batch("--format", "png")
    save_noise(f"in/{second}", size=9)
    assert run_batch("--format", "png") == {first: "skipped", second: "done"}
    assert len(load_image("out/hat.png")) == 16
    Path("in", first).unlink()
    assert run_batch("--format", "png") == {second: "skipped"} and len(list_files("out")) == 2


@pytest.mark.parametrize("difference", ["size", "pixels", "ctime"])
@pytest.mark.parametrize(
    ("first", "second"), [("hat.bmp", "hat.png"), ("hat.png", "hat.bmp"), ("hat.png", "HAT.png")]
)
def test_output_without_record_keeps_name_when_input_appears(run_batch, first, second, difference):
    save_noise(f"in/{first}", size=16)
    run_batch("--format", "png")
    MANIFEST.unlink()
    before = Path("out/hat.png").read_bytes()
    save_noise(f"in/{second}", int(difference == "pixels"), 17 if difference == "size" else 16)
    os.utime(f"in/{second}", (0, 0))
    # Only the ctime case has timestamps that identify the input.
    mtime = os.stat(f"in/{first}").st_ctime_ns if difference == "ctime" else 0
    os.utime("out/hat.png", ns=(mtime, mtime))
    assert run_batch("--format", "png") == {first: "skipped", second: "done"}
    assert run_batch("--format", "png") == {first: "skipped", second: "skipped"}
    assert Path("out/hat.png").read_bytes() == before and len(list_files("out")) == 2


@pytest.mark.parametrize("seeds", [(0, 0), (1, 2)], ids=["both match", "neither matches"])
def test_ambiguous_output_without_record_is_attributed_to_no_input(run_batch, seeds):
    save_noise("in/hat.bmp", size=16)
    run_batch("--format", "png")
    MANIFEST.unlink()
    save_noise("in/hat.bmp", seeds[0], 16), save_noise("in/hat.png", seeds[1], 16)
    os.utime("out/hat.png", (0, 0))
    assert run_batch("--format", "png") == {"hat.bmp": "done", "hat.png": "done"}
    assert list_files("out") == ["hat.png", "hat_bmp.png", "hat_png.png"]


def test_comparison_is_tracked_like_an_output(run_batch):
    save_noise("in/a.png")
    run_batch()
    assert run_batch("--compare") == {"a.png": "done"}
    before = Path("out/a_x2_compare.png").read_bytes()
    save_noise("in/a.png", seed=1)
    run_batch("--update")
    assert run_batch("--compare") == {"a.png": "outdated"}
    assert run_batch("--compare", "--update") == {"a.png": "done"}
    assert Path("out/a_x2_compare.png").read_bytes() != before
    save_noise("in/a_x2_compare.png")
    assert run_batch("--compare") == {"a.png": "skipped", "a_x2_compare.png": "done"}


def call_after_encoding(monkeypatch, callback):
    """Call `callback` once, between encoding an output and publishing it."""
    write_image = file_conversion.write_image

    def write_and_call(*arguments):
        monkeypatch.setattr(file_conversion, "write_image", write_image)
        warnings = write_image(*arguments)
        callback()
        return warnings

    monkeypatch.setattr(file_conversion, "write_image", write_and_call)


def test_input_replaced_during_job_fails(run_batch, monkeypatch):
    save_noise("in/a.png")
    call_after_encoding(monkeypatch, lambda: save_noise("in/a.png", size=9))
    assert run_batch() == {"a.png": "failed"} and list_files("out") == []


def test_output_edited_during_update_is_kept(run_batch, monkeypatch):
    save_noise("in/a.png")
    run_batch()
    call_after_encoding(monkeypatch, lambda: save_noise("out/a.png", size=5))
    assert run_batch("--update", "-m", "fast") == {"a.png": "outdated"}
    assert len(load_image("out/a.png")) == 5


@pytest.mark.parametrize(("model", "expected"), [("photo", "skipped"), ("fast", "outdated")])
def test_output_of_concurrent_batch_is_checked(run_batch, monkeypatch, model, expected):
    save_noise("in/a.png")
    command = [*DBDN_COMMAND, "batch", "in", "-o", "out", "-q", "-m", model]
    call_after_encoding(monkeypatch, lambda: subprocess.run(command, check=True))
    assert run_batch() == {"a.png": expected}
    assert run_batch("-m", model) == {"a.png": "skipped"}


def test_concurrent_shards_record_every_output(run_batch):
    for index in range(24):
        save_noise(f"in/{index}.png")
    command = [*DBDN_COMMAND, "batch", "in", "-o", "out", "-q", "--shard"]
    processes = [subprocess.Popen([*command, f"{number}/2"]) for number in (1, 2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert list(run_batch("-m", "fast").values()) == ["outdated"] * 24


def test_record_of_unpublished_output_does_not_count(run_batch):
    """The state after a kill between appending a record and renaming its output."""
    save_noise("in/a.bmp")
    run_batch()
    old_output = Path("out/a.bmp").read_bytes()
    run_batch("--update", "-m", "fast")
    Path("out/a.bmp").write_bytes(old_output)
    assert run_batch("-m", "fast") == {"a.bmp": "outdated"}
    assert run_batch("-m", "fast", "--update") == {"a.bmp": "done"}


def test_manifest_does_not_grow_with_reruns(run_batch):
    save_noise("in/a.png")
    for _ in range(8):
        run_batch("--overwrite")
    assert len(MANIFEST.read_bytes().splitlines()) <= 4
    assert run_batch("-m", "fast") == {"a.png": "outdated"}


def test_manifest_of_newer_format_is_rejected(dbdn, run_batch):
    save_noise("in/a.png")
    run_batch()
    assert json.loads(MANIFEST.read_text().splitlines()[0])["format"] == 1
    MANIFEST.write_text('{"format": 2}\n')
    dbdn("batch", "in", "-o", "out", check=False).assert_error(str(MANIFEST), "newer dbdn")
    assert MANIFEST.read_text() == '{"format": 2}\n'


@pytest.mark.parametrize("fraction", [0, 0.02, 0.3, 0.8])
@pytest.mark.parametrize("ending", [b"", b"\0\xff\n[1]\n"])
def test_corrupt_manifest_falls_back_to_size_and_recovers(run_batch, fraction, ending):
    save_noise("in/a.png"), save_noise("in/b.png")
    run_batch()
    content = MANIFEST.read_bytes()
    MANIFEST.write_bytes(content[: int(fraction * len(content))] + ending)
    assert run_batch() == {"a.png": "skipped", "b.png": "skipped"}
    assert run_batch("-m", "fast") == {"a.png": "outdated", "b.png": "outdated"}


@pytest.mark.parametrize("seed", range(3))
def test_random_history_matches_reference_model(run_batch, seed):
    rng, inputs, outputs = random.Random(seed), {}, {}
    for step in range(15):
        name = rng.choice(["a.bmp", "b.bmp", "c.bmp"])
        if not inputs or rng.random() < 0.6:
            inputs[name] = rng.randrange(2)
            os.utime(save_noise(f"in/{name}", inputs[name]), (0, 0))
        elif name in outputs:
            del outputs[name]
            Path("out", name).unlink()
        strength, flags = rng.choice([0, 0, 0.5]), rng.choice([[], ["--update"], ["--overwrite"]])
        expected = {}
        for name, content in inputs.items():
            if outputs.get(name) == (content, strength) and flags != ["--overwrite"]:
                expected[name] = "skipped"
            elif name in outputs and not flags:
                expected[name] = "outdated"
            else:
                expected[name], outputs[name] = "done", (content, strength)
        assert run_batch("--strength", strength, *flags) == expected, step


def test_update_with_overwrite_is_usage_error(dbdn):
    result = dbdn("batch", save_noise("in/a.png").parent, "--update", "--overwrite", check=False)
    result.assert_error("--update", "--overwrite", exit_code=2)
