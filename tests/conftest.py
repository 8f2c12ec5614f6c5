import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fitcheck import Card, Engine
from fitcheck.base.units import GIB
from fitcheck.engine import config as engine_config
from fitcheck.fit.placed import place
from tests.flow import read_request
from tests.real_model import converted

BUILD_DIR = Path(__file__).parent.parent / "build"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Also run the tests marked slow.")


def pytest_collection_modifyitems(config, items):
    def is_slow(item):
        marks = item.iter_markers("slow")
        return any(not re.search(mark.kwargs.get("but", "^$"), item.name) for mark in marks)

    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=list(filter(is_slow, items)))
        items[:] = [item for item in items if not is_slow(item)]


def pytest_configure(config):
    # The tests see neither the user's settings nor their cache.
    for name in [name for name in os.environ if name.startswith("LLAMA_")]:
        del os.environ[name]
    os.environ["LLAMA_ARG_OFFLINE"] = "1"  # a test of -hf lifts this, and brings its own hub
    os.environ["OMP_WAIT_POLICY"] = "passive"  # a thread that spins starves the tests beside it
    os.environ["FITCHECK_CACHE"] = str(BUILD_DIR / "test-cache")
    os.environ["XDG_CONFIG_HOME"] = str(BUILD_DIR / "test-config")


@pytest.fixture(scope="session")
def _engine():
    with Engine([Card(80 * GIB)]) as engine:
        yield engine


@pytest.fixture
def engine(_engine):
    """A running engine with one large card. A test may change the cards."""
    _engine.use_cards([Card(80 * GIB)])
    return _engine


@pytest.fixture(scope="session")
def cli():
    """Runs `fitcheck WORDS` as a user does, and returns the finished process."""

    def run(*words, env=None, cwd=None):
        command = [sys.executable, "-P", "-m", "fitcheck", *map(str, words)]
        env = {**os.environ, **(env or {})}
        return subprocess.run(command, capture_output=True, text=True, env=env, cwd=cwd)

    return run


@pytest.fixture
def users_file(tmp_path, monkeypatch):
    """Where llama.cpp looks for the user's config.ini in this test."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    engine_config.users_file().parent.mkdir(parents=True)
    return engine_config.users_file()


@pytest.fixture(scope="session")
def llama_source():
    """The patched llama.cpp that was built."""
    return next(BUILD_DIR.glob("*/llama.cpp/stock")).parent


@pytest.fixture(scope="session")
def smollm2_model(llama_source):
    return converted(llama_source, BUILD_DIR / "real-model")


@pytest.fixture
def traced(engine):
    """The traced test load of a model under llama-server's flags."""
    return lambda model, flags: (
        place(read_request(engine, [model, *flags.split()]), trace=True).loaded
    )
