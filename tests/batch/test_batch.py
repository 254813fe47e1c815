import errno
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import DBDN_COMMAND, list_files, load_image, make_photo, save_image

from dbdn_cli.batch import runner
from dbdn_cli.models.dbdn import onnx_engine

# With few threads, it lasts long enough to be interrupted on any machine.
LARGE_BATCH = ("batch", "in", "-m", "fast", "--threads", "2")


def get_statuses(result):
    return {Path(file["input"]).name: file["status"] for file in result.json["files"]}


def test_batch_second_run_processes_only_missing_outputs(dbdn):
    for name in ("a.png", "B.JPG", ".hidden.png", "sub/c.png"):
        save_image(f"in/{name}")
    for name in ("._a.png", "notes.txt", "bad.png"):
        Path("in", name).write_text("not an image")
    result = dbdn("batch", "in", check=False)
    result.assert_error("bad.png")
    assert "2 done, 0 skipped, 1 failed" in result.stdout and "upscaled_x2" in result.stdout
    assert list_files("in/upscaled_x2") == ["B.JPG", "a.png"]
    Path("in/upscaled_x2/a.png").unlink()
    second_result = dbdn("batch", "in", "--json", check=False)
    assert get_statuses(second_result) == {"B.JPG": "skipped", "a.png": "done", "bad.png": "failed"}
    assert (
        get_statuses(dbdn("batch", "in", "--json", "--overwrite", check=False))["B.JPG"] == "done"
    )


def test_batch_recursive_mirrors_subdirectories_and_ignores_outputs(dbdn):
    save_image("in/a.png"), save_image("in/sub/nested/b.png"), save_image("elsewhere/c.png")
    Path("in/sub/loop").symlink_to("..")
    Path("in/sub/up").symlink_to("../..")
    Path("in/cycle").symlink_to("cycle")
    Path("in/linked").symlink_to("../elsewhere")
    for flags in ([], ["-o", "in/out"], ["--width", 200], ["-s", 3]):
        dbdn("batch", "in", "-r", *flags)
    assert list_files("in/upscaled_x3") == ["a.png", "linked/c.png", "sub/nested/b.png"]


def test_batch_colliding_names_get_unique_outputs(dbdn):
    names = ["a.jpg", "a.png", "a_jpg.png", "A.PNG", "a_x2_compare.png"]
    for index, name in enumerate(names):
        save_image(f"in/{name}", make_photo(10 + index, 10))
    files = dbdn("batch", "in", "--format", "png", "--compare", "--json").json["files"]
    assert len({name.lower() for name in list_files("in/upscaled_x2")}) == 2 * len(files)
    assert all(
        len(load_image(file["output"])) == 2 * len(load_image(file["input"])) for file in files
    )


def test_batch_processes_new_input_with_same_stem(dbdn):
    dbdn("batch", save_image("in/a.jpg").parent, "--format", "png")
    save_image("in/a.png", make_photo(9, 9))
    files = dbdn("batch", "in", "--format", "png", "--json").json["files"]
    assert [len(load_image(file["output"])) for file in files] == [96, 18]


def test_batch_shards_cover_every_file_once(dbdn):
    for index in range(7):
        save_image(f"in/{index}.png", make_photo(8, 8))
    shards = [get_statuses(dbdn("batch", "in", "--shard", f"{i}/3", "--json")) for i in (1, 2, 3)]
    assert sorted(name for shard in shards for name in shard) == list_files("in/upscaled_x2")
    assert [status for shard in shards for status in shard.values()] == ["done"] * 7
    assert all(shards)
    for invalid_shard in ("0/3", "4/3", "x"):
        dbdn("batch", "in", "--shard", invalid_shard, check=False).assert_error(
            "--shard", exit_code=2
        )


def test_batch_shard_depends_only_on_relative_path(dbdn):
    for index in range(8):
        save_image(f"in/sub/{index}.png", make_photo(8, 8))
    first = get_statuses(dbdn("batch", "in", "-r", "--shard", "1/2", "--json"))
    save_image("in/sub/!first.png", make_photo(8, 8))
    Path("in").rename("moved")
    second = get_statuses(dbdn("batch", Path("moved").resolve(), "-r", "--shard", "2/2", "--json"))
    # The parity of the last byte of `printf sub/0.png | sha256sum`, and so on.
    assert list(first) == ["1.png", "2.png", "4.png"]
    assert set(second) - {"!first.png"} == {f"{index}.png" for index in range(8)} - set(first)


def test_batch_counts_ignored_files_and_subdirectories(dbdn):
    for name in ("a.png", "b.pcx", "c.sgi", "sub/d.png", "upscaled_x4/a.png", ".git/e.png"):
        save_image(f"in/{name}")
    Path("in/.DS_Store").touch()
    summary = dbdn("batch", "in").stdout
    assert "2 files of other types: b.pcx, c.sgi." in summary
    assert "1 subdirectory: sub. Add -r" in summary and "1 output directory: upscaled_x4" in summary
    document = dbdn("batch", "in", "--json").json
    assert document["ignored"] == {"files": 2, "subdirectories": 1, "output_directories": 1}
    assert any("Add -r" in notice for notice in document["notices"])
    assert "Add -r" not in dbdn("batch", "in", "-r").stdout


@pytest.mark.parametrize(
    "command",
    ["batch other -o in/out", "batch other -o in/x/out", "upscale other/b.png -o in/out/"],
)
def test_output_directory_of_another_command_is_not_input(dbdn, command):
    save_image("in/a.png"), save_image("other/b.png")
    dbdn(*command.split())
    assert get_statuses(dbdn("batch", "in", "-r", "--json")) == {"a.png": "done"}


def test_batch_ignores_symlink_into_another_output_directory(dbdn):
    save_image("in/a.png"), save_image("other/sub/b.png")
    dbdn("batch", "other", "-r", "-o", "out")
    Path("in/linked").symlink_to("../out/sub")
    assert get_statuses(dbdn("batch", "in", "-r", "--json")) == {"a.png": "done"}


def test_batch_existing_directory_with_other_images_remains_input(dbdn):
    save_image("in/photos/a.png"), save_image("other/b.png")
    dbdn("batch", "other", "-o", "in/photos")
    assert "a.png" in get_statuses(dbdn("batch", "in", "-r", "--json"))


@pytest.mark.parametrize(("flags", "resumes"), [([], True), (["--overwrite"], False)])
def test_batch_interrupt_message_promises_resumption_only_if_true(
    dbdn, monkeypatch, flags, resumes
):
    def raise_interrupt(directory):
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "remove_stale_temporary_files", raise_interrupt)
    result = dbdn("batch", save_image("in/a.png").parent, *flags, check=False)
    assert result.exit_code == 130 and ("same command resumes" in result.stderr) == resumes
    assert dbdn("batch", "in", *flags, "--json", check=False).json == {"error": "Interrupted."}


def test_batch_output_overlapping_inputs_is_rejected(dbdn):
    before = save_image("top/in/a.png").read_bytes()
    save_image("top/in/in/a.png", make_photo(9, 9))
    dbdn("batch", "top/in", "-o", "top/in", "--overwrite", check=False).assert_error(
        "inputs", exit_code=2
    )
    dbdn("batch", "top/in", "-r", "-o", "top", "--overwrite", check=False).assert_error(
        "is an input"
    )
    assert Path("top/in/a.png").read_bytes() == before


def test_batch_without_images_fails(dbdn):
    dbdn("batch", "nowhere", check=False).assert_error("nowhere")
    dbdn("batch", save_image("in/sub/a.png"), check=False).assert_error("dbdn upscale")
    dbdn("batch", "in", check=False).assert_error("no images", "--recursive")


def test_batch_many_images_loads_model_once(dbdn, monkeypatch):
    loads, load_graph = [], onnx_engine.load_graph
    monkeypatch.setattr(
        onnx_engine, "load_graph", lambda *args: loads.append(1) or load_graph(*args)
    )
    for index in range(9):
        save_image(f"in/{index}.png")
    dbdn("batch", "in")
    assert loads == [1]


def test_batch_deleted_input_fails_only_its_job(dbdn, monkeypatch):
    save_image("in/a.png"), save_image("in/b.png")
    monkeypatch.setattr(
        runner, "remove_stale_temporary_files", lambda directory: Path("in/a.png").unlink()
    )
    assert get_statuses(dbdn("batch", "in", "--json", check=False)) == {
        "a.png": "failed",
        "b.png": "done",
    }


def test_batch_read_only_directory_reports_output_path(dbdn, monkeypatch):
    save_image("in/a.png")
    real_open = Path.open

    def open_read_only(path, mode="r", *args, **options):  # permissions do not apply to root
        if "x" in mode:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real_open(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", open_read_only)
    dbdn("batch", "in", check=False).assert_error("upscaled_x2/a.png: Permission denied")


@pytest.mark.parametrize("extension", ["png", "jpg", "tif", "webp"])
def test_batch_full_disk_keeps_existing_output(extension):
    save_image(f"in/a.{extension}", make_photo(200, 200))
    existing = save_image(f"in/upscaled_x2/a.{extension}", make_photo(9, 9)).read_bytes()
    result = subprocess.run(
        [*DBDN_COMMAND, "batch", "in", "--overwrite"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
        capture_output=True,
        text=True,
    )
    assert (
        result.returncode == 1
        and "File too large" in result.stderr
        and "Traceback" not in result.stderr
    )
    assert list_files("in/upscaled_x2") == [f"a.{extension}"]
    assert Path(f"in/upscaled_x2/a.{extension}").read_bytes() == existing


@pytest.fixture
def large_inputs():
    pixels = np.tile(make_photo(300, 300), (2, 1, 1))
    return {
        path: path.read_bytes() for path in (save_image(f"in/{n}.png", pixels) for n in range(5))
    }


def assert_finished(inputs):
    assert list_files("in/upscaled_x2") == [path.name for path in inputs]
    for path, content in inputs.items():
        assert path.read_bytes() == content
        assert load_image(f"in/upscaled_x2/{path.name}").shape == (1200, 600, 3)


@pytest.mark.parametrize(
    ("signal_number", "exit_code"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)],
)
def test_batch_signal_during_write_is_resumable(dbdn, large_inputs, signal_number, exit_code):
    output = Path("in/upscaled_x2")
    with subprocess.Popen(
        [*DBDN_COMMAND, *LARGE_BATCH],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not any(output.glob(".*.part")):
            time.sleep(0.002)
        process.send_signal(signal_number)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == exit_code
    assert any(output.glob(".*.part")) == (signal_number == signal.SIGKILL)
    dbdn(*LARGE_BATCH)
    assert_finished(large_inputs)


def test_batch_concurrent_processes_both_succeed(large_inputs):
    processes = [subprocess.Popen([*DBDN_COMMAND, *LARGE_BATCH, "-q"]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert_finished(large_inputs)


def test_batch_output_subdirectory_with_inputs_is_rejected(dbdn):
    save_image("in/a.png")
    original = save_image("in/holiday/a.png").read_bytes()
    result = dbdn("batch", "in", "-r", "-o", "in/holiday", "--overwrite", check=False)
    result.assert_error("in/holiday", exit_code=2)
    assert Path("in/holiday/a.png").read_bytes() == original


def test_batch_existing_output_subdirectory_is_not_input(dbdn):
    save_image("in/a.png")
    Path("in/out").mkdir()
    for flags in (["-o", "in/out"], ["-o", "in/out"], []):
        assert list(get_statuses(dbdn("batch", "in", "-r", "--json", *flags))) == ["a.png"]
    assert list_files("in/upscaled_x2") == ["a.png"]
