from queue import SimpleQueue

from dbdn_cli.commands import progress_display


def test_step_without_updates_is_shown(monkeypatch):
    monkeypatch.setattr(progress_display, "_FIRST_LINE_DELAY", 0)
    lines = SimpleQueue()
    with progress_display.display_progress("Loading \x1b[2J", None, "fraction", lines.put):
        line = lines.get(timeout=30)
    assert line.startswith("Loading \\x1b[2J: ") and line.endswith(" elapsed")


def test_short_step_is_not_shown(monkeypatch):
    monkeypatch.setattr(progress_display, "_FIRST_LINE_DELAY", 3600)
    lines = []
    with progress_display.display_progress("Checking", 2, "files", lines.append) as update:
        update(1, "")
    assert lines == []
