"""What tests start from: a request on a running engine, a released file, a program."""

import os
import shutil
import time
from pathlib import Path

import pytest

from fitcheck.fit.request import Request
from fitcheck.fit.rig import Machine, Rig
from fitcheck.flags.resolve import resolve

FIXTURES = Path(__file__).parent / "released" / "fixtures"


def read_request(engine, words, **stated):
    """On the engine's cards, or on the machine of these options."""
    rig = Rig.of(Machine(**stated)) if stated else None
    return Request.read(engine, resolve(list(map(str, words)), os.environ), rig)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def wait_until(is_so, process=None):
    """It fails after two minutes, or once `process` has ended."""
    deadline_s = time.monotonic() + 120
    while not is_so():
        assert time.monotonic() < deadline_s and not (process and process.poll() is not None)
        time.sleep(0.01)


def holds(loaded, saved):
    """Whether all that was saved is there. A later version may add fields, and lengthen a row."""
    if isinstance(saved, dict):
        return all(holds(loaded[key], value) for key, value in saved.items() if key != "format")
    if isinstance(saved, list):
        return len(loaded) >= len(saved) and all(map(holds, loaded, saved))
    return loaded == saved
