"""Weights for a built-in model. They mean nothing, but take as long to read as real ones.

A skeleton will not do for timing: its hole may be read from one shared page of zeros.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fitcheck.engine import Engine
from fitcheck.models.skeletons import file_for, has_file
from fitcheck.models.spec import Spec
from fitcheck.models.writer import Extent, tensor_bytes, write_skeleton

_KIND = "generated"
_DEVIATION = 0.02
# A prime number of blocks, so that the tile does not line up with the rows of any matrix.
_TILE_VALUES = 2039 * 256


def unwritten_bytes(spec: Spec) -> int:
    """What `generated` has yet to write, for its caller to announce."""
    return 0 if has_file(spec, _KIND) else sum(map(tensor_bytes, spec.each_tensor()))


def generated(engine: Engine, spec: Spec) -> Path:
    """A servable file for `spec`, written on first use and then kept in the cache."""

    def write(path: Path) -> None:
        fill(engine, path, write_skeleton(spec, path, vocabulary=True))

    return file_for(spec, _KIND, write)


def fill(engine: Engine, path: Path, extents: Sequence[Extent]) -> None:
    types = {extent.type.name for extent in extents}
    tiles = {name: engine.noise(name, _TILE_VALUES, _DEVIATION) for name in types}
    with path.open("r+b") as file:
        for extent in extents:
            tile = memoryview(_constant(extent) or tiles[extent.type.name])
            file.seek(extent.offset_bytes)
            for done_bytes in range(0, extent.size_bytes, len(tile)):
                file.write(tile[: extent.size_bytes - done_bytes])
        os.fsync(file.fileno())  # or the disk would still be busy during the first timings


def _constant(extent: Extent) -> bytes | None:
    """Scales are 1 and decay rates negative, which keeps activations finite and of usual size."""
    is_scale = len(extent.shape) == 1 and extent.name.endswith(".weight")
    if extent.type.name != "F32" or not (is_scale or extent.name.endswith(".ssm_a")):
        return None
    return np.full(extent.size_bytes // 4, 1 if is_scale else -1, np.float32).tobytes()
