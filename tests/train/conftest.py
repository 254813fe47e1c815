import signal
from pathlib import Path

import pytest
from helpers import make_photo, save_image
from train_helpers import TINY

from dbdn_train.trainer import Trainer


@pytest.fixture
def images():
    """The training images of the runs in tests/fixtures."""
    for top in (0, 100, 200, 300):
        save_image(f"images/{top}.png", make_photo(100, 100, top))


@pytest.fixture
def tiny_recipe(images):
    Path("tiny.toml").write_text(TINY.format(""))


@pytest.fixture
def run_one_step(dbdn, monkeypatch):
    """Runs a train command, and stops it with SIGTERM during its first step."""
    forward_backward = Trainer.forward_backward

    def forward_backward_with_signal(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return forward_backward(*arguments)

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr("dbdn_train.run.measure_step_seconds", lambda *arguments: 1)
            patch.setattr(Trainer, "forward_backward", forward_backward_with_signal)
            result = dbdn(*arguments, check=False)
        assert result.exit_code == 130, result.stderr

    return run
