"""The JSON files that carry a format version, and the migrations between versions."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from fitcheck.errors import BadInputError

Saved = TypeVar("Saved")
SavedKind = Literal["results", "profile", "study"]
Migration = Callable[[dict[str, Any]], dict[str, Any]]

# The first turns format 1 into 2, and so on. A field that is added with a default needs none.
MIGRATIONS: dict[SavedKind, list[Migration]] = {"results": [], "profile": [], "study": []}
_CALLED = {
    "results": "a file of fitcheck results",
    "profile": "a profile",
    "study": "a saved study",
}


class _Versioned(msgspec.Struct):
    format: int


def current_format(kind: SavedKind) -> int:
    return 1 + len(MIGRATIONS[kind])


def write_saved(path: Path, content: bytes) -> None:
    """Replace the file in one step, so that a crash leaves the previous state whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(content + b"\n")
    partial.replace(path)


def read_saved(path: Path, kind: SavedKind, struct: type[Saved]) -> Saved:
    """Read a file of any released format, as the current one."""
    current = current_format(kind)
    try:
        text = path.read_text(encoding="utf-8-sig")
        version = msgspec.json.decode(text, type=_Versioned).format
        if not 1 <= version <= current:
            raise BadInputError(f"{path}: its format is {version}; this fitcheck reads {current}")
        content = msgspec.json.decode(text)
        for migrate in MIGRATIONS[kind][version - 1 :]:
            content = migrate(content)
        return msgspec.convert(content | {"format": current}, struct)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadInputError(f"{path}: not {_CALLED[kind]}: {error}") from error
