"""What `fitcheck --version` prints."""

from collections.abc import Iterator
from importlib.metadata import version

from fitcheck.engine.contents import gpu_backends, left_out, why_no_card
from fitcheck.engine.installed import lib_dir
from fitcheck.fit.rig import Machine, Rig
from fitcheck.programs.patching import UPSTREAM_COMMIT, series_digest


def version_lines() -> Iterator[str]:
    yield f"fitcheck {version('fitcheck')}, llama.cpp {UPSTREAM_COMMIT}, patches {series_digest()}"
    yield f"Programs: {lib_dir()}"
    yield f"Backends: {', '.join([*gpu_backends(), 'CPU'])}"
    cards = [device.description for device in Rig.of(Machine()).devices]
    yield f"Cards: {', '.join(cards) or 'none found'}"
    if not cards and (reason := why_no_card()):
        yield reason
    yield from left_out()
