import json
from dataclasses import dataclass

import pytest
from helpers import LoopbackServer, save_random_weights
from hypothesis import HealthCheck, settings

from dbdn_cli import cli
from dbdn_cli.utils import download

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working directory and an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DBDN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("DBDN_DEBUG", "DBDN_WEIGHTS_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(download, "BACKOFF_SECONDS", 0)


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    def assert_error(self, *words, exit_code=1):
        """Assert `exit_code`, and an error of at most two lines that contains `words`."""
        assert self.exit_code == exit_code, self.stderr
        message = self.stderr[self.stderr.index("Error: ") :]
        assert len(message.splitlines()) <= 2 and "DBDN_DEBUG" not in message, message
        assert all(word in message for word in words), message


@pytest.fixture
def dbdn(capsys):
    """Runs a command line in this process. It must succeed unless `check` is off."""

    def run(*arguments, check=True):
        capsys.readouterr()
        exit_code = cli.run([str(argument) for argument in arguments])
        result = CommandResult(exit_code, *capsys.readouterr())
        assert not (check and exit_code), result.stderr
        return result

    return run


@pytest.fixture
def server():
    with LoopbackServer() as running:
        yield running


@pytest.fixture(scope="session")
def custom_model(tmp_path_factory):
    """Untrained ×2 weights in the shape of a bundled model, so that no graph is exported."""
    from dbdn_cli.models.catalog import Model

    config = Model("photo").get_weights(2).header.network
    return save_random_weights(tmp_path_factory.mktemp("model") / "mine.safetensors", config, 2)
