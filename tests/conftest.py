import os
import tempfile
from pathlib import Path

_TESTS = Path(__file__).parent
os.environ["HF_ASSETS_CACHE"] = (_ASSETS := tempfile.TemporaryDirectory()).name  # conversions note their sources there
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (_TESTS.parent, _TESTS / "support")))  # for child processes
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from more, and child processes must round alike

import functools
import shutil

import pytest
import tiny
from hypothesis import HealthCheck, settings

from qkconvert.cli import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def source_of(tmp_path_factory):
    """A shared checkpoint of a family. Tests that damage one use `source`."""
    saved = functools.cache(lambda family: tiny.save(tmp_path_factory.mktemp(family), family))
    return lambda family="llama": saved(family)


@pytest.fixture(scope="session")
def converted_of(source_of, tmp_path_factory):
    @functools.cache
    def converted(family, style, init, **options):
        out = tmp_path_factory.mktemp("converted") / "out"
        tiny.convert(source_of(family), out, style=style, init=init, **options)
        return out

    return lambda family="llama", style="qwen3", init="ballast", **options: converted(family, style, init, **options)


@pytest.fixture
def source(source_of, tmp_path):
    return shutil.copytree(source_of(), tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def cli(capsys):
    """Run the command in this process: (exit code, stdout, stderr)."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def refused(cli, tmp_path):
    """Assert a clean refusal, with nothing written, and return its message."""

    def run(*arguments):
        before = sorted(tmp_path.iterdir())
        code, stdout, stderr = cli(*arguments)
        assert (code, stdout, stderr.count("Error: ")) == (2, "", 1), stderr
        assert sorted(tmp_path.iterdir()) == before
        return stderr[stderr.index("Error: ") :]

    return run
