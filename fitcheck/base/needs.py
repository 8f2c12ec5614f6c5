"""Work that takes gigabytes of disk or many minutes says so before it starts."""

import logging
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from fitcheck.base.cache import cache_dir
from fitcheck.base.errors import BadInputError
from fitcheck.base.locks import sweep
from fitcheck.base.units import GIB, MIB

_MUCH_DISK_BYTES = GIB // 4
_MANY_MINUTES = 1.5
_TRIAL_HOLE_BYTES = 4 * MIB
_BLOCK_BYTES = 512  # the unit of st_blocks

Writes = Mapping[str, int]  # the bytes that go to the cache, by what they are


def announce(duration: str = "", writes: Writes | None = None) -> None:
    """Say on stderr how long it takes and what it writes, or refuse if the cache has no room."""
    sentences = [duration] if duration else []
    if sizes := {what: size_bytes for what, size_bytes in (writes or {}).items() if size_bytes}:
        folder, total_bytes = cache_dir().absolute(), sum(sizes.values())
        folder.mkdir(parents=True, exist_ok=True)
        sweep(folder)  # what a killed run left is no reason to refuse
        free_bytes = shutil.disk_usage(folder).free
        listed = " and ".join(f"{_size(size_bytes)} for {w}" for w, size_bytes in sizes.items())
        if total_bytes > free_bytes:
            raise BadInputError(
                f"this needs {listed}, and the disk of {folder} has {_size(free_bytes)} free; "
                "make room, or set FITCHECK_CACHE to another folder"
            )
        if total_bytes >= _MUCH_DISK_BYTES:
            sentences.append(f"In {folder}, this takes {listed}.")
    for sentence in sentences:
        logging.getLogger(__name__).warning("%s", sentence)


def announce_cpu_time(minutes: float) -> None:
    """`minutes` are those of one core of a Zen 3 EPYC."""
    if minutes >= _MANY_MINUTES:
        announce(f"This takes about {minutes:.0f} minutes of CPU time.")


def extend_with_hole(path: Path, file_bytes: int) -> None:
    """A hole takes no room, except where a file system has none, such as exFAT."""
    header_bytes = path.stat().st_size
    if file_bytes > (trial_bytes := header_bytes + _TRIAL_HOLE_BYTES):
        os.truncate(path, trial_bytes)
        if _allocated_bytes(path) >= trial_bytes:
            what = f"{path.name} (this disk has no sparse files)"
            announce(writes={what: file_bytes - trial_bytes})
    os.truncate(path, file_bytes)


def _allocated_bytes(path: Path) -> int:
    return path.stat().st_blocks * _BLOCK_BYTES


def _size(size_bytes: int) -> str:
    return f"{size_bytes / GIB:.1f} GiB" if size_bytes >= GIB else f"{size_bytes / MIB:.0f} MiB"
