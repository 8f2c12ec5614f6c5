"""Finds where a GGUF's header ends, which the file does not say, by reading little else."""

import os
import re
import struct
from collections.abc import Callable
from pathlib import Path

from fitcheck.base.errors import BadInputError, naming
from fitcheck.base.needs import extend_with_hole
from fitcheck.base.units import KIB, MIB

MAX_TENSORS = 65_536
MAX_KEYS = 65_536
OPENING_BYTES = 64
MAX_HEADER_BYTES = 128 * MIB  # with a vocabulary of 262,144 tokens, one has about 15 MiB
SMALLEST_READ_BYTES = 256 * KIB  # and so the most that is read past the header

# Gives that many bytes from an offset, or fewer where the file ends.
ReadRange = Callable[[int, int], bytes]

_CUT = "the file is truncated inside its header, so too little of it has been downloaded"
_STRING, _ARRAY = 8, 9
_NUMBER_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


def header_bytes(read: ReadRange) -> bytes:
    data = bytearray(read(0, SMALLEST_READ_BYTES))
    check_opening(bytes(data[:OPENING_BYTES]))
    cursor = _Cursor(read, data, offset=8)
    tensors, keys = cursor.number(_U64), cursor.number(_U64)
    for _ in range(keys):
        cursor.skip_values(_STRING, 1)
        kind, count = cursor.number(_U32), 1
        if kind == _ARRAY:
            kind, count = cursor.number(_U32), cursor.number(_U64)
        cursor.skip_values(kind, count)
    for _ in range(tensors):
        cursor.skip_values(_STRING, 1)
        cursor.skip(8 * cursor.number(_U32) + 12)  # the shape, the type and the offset
    return bytes(data[: cursor.offset])


def header_of(path: Path) -> bytes:
    with path.open("rb") as file, naming(path):
        return header_bytes(lambda offset, size: os.pread(file.fileno(), size, offset))


def check_opening(opening: bytes) -> None:
    """Name what failed downloads leave behind, and refuse counts that would take long to refute."""
    if not opening:
        raise BadInputError("the file is empty")
    if opening.startswith(b"version https://git-lfs"):
        raise BadInputError("this is a Git LFS pointer; fetch the model with `git lfs pull`")
    if re.search(rb"<(!doctype|html)", opening, re.IGNORECASE):
        raise BadInputError("this is an HTML page; download the model from its direct link")
    if not b"GGUF".startswith(opening[:4]):
        raise BadInputError("not a GGUF file")
    if len(opening) < 24:
        raise BadInputError(_CUT)
    tensors, keys = struct.unpack_from("<QQ", opening, 8)
    if tensors > MAX_TENSORS:
        raise BadInputError(f"its tensor count of {tensors:,} is past the limit of {MAX_TENSORS:,}")
    if keys > MAX_KEYS:
        raise BadInputError(f"its key count of {keys:,} is past the limit of {MAX_KEYS:,}")


def write_with_hole(path: Path, header: bytes, file_bytes: int) -> None:
    """llama.cpp wants the file at its full length, even where it reads no weights."""
    path.write_bytes(header)
    extend_with_hole(path, file_bytes)


class _Cursor:
    def __init__(self, read: ReadRange, data: bytearray, offset: int) -> None:
        self._read, self._data, self.offset = read, data, offset

    def number(self, layout: struct.Struct) -> int:
        self.skip(layout.size)
        return int(layout.unpack_from(self._data, self.offset - layout.size)[0])

    def skip(self, size_bytes: int) -> None:
        self.offset += size_bytes
        self._reach(self.offset)

    def skip_values(self, kind: int, count: int) -> None:
        if kind in _NUMBER_BYTES:
            self.skip(count * _NUMBER_BYTES[kind])
            return
        if kind != _STRING:
            raise BadInputError(f"its header holds a value of the unknown type {kind}")
        data, offset = self._data, self.offset
        for left in range(count, 0, -1):
            if offset + 8 > len(data):
                self._reach(offset + 8 * left)  # each string that is left has its length at least
            offset += 8 + _U64.unpack_from(data, offset)[0]
        self.skip(offset - self.offset)

    def _reach(self, end: int) -> None:
        if (missing_bytes := end - len(self._data)) <= 0:
            return
        if end > MAX_HEADER_BYTES:
            raise BadInputError(f"its header is past the limit of {MAX_HEADER_BYTES // MIB} MiB")
        self._data += self._read(len(self._data), max(missing_bytes, SMALLEST_READ_BYTES))
        if end > len(self._data):
            raise BadInputError(_CUT)
