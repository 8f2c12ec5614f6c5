"""Files that are made on demand, and kept."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import platformdirs

from fitcheck.base.locks import scratch


def cache_dir() -> Path:
    return Path(os.environ.get("FITCHECK_CACHE") or platformdirs.user_cache_dir("fitcheck"))


def digest(value: object, length: int = 8) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:length]


def file_identity(path: Path) -> tuple[str, int, int]:
    """A key that changes when the file does."""
    stat = path.stat()
    return str(path.absolute()), stat.st_size, stat.st_mtime_ns


def cache_path(kind: str, key: object, name: str) -> Path:
    return cache_dir().absolute() / f"{kind}-{digest(key)}" / name


def cached(kind: str, key: object, name: str, write: Callable[[Path], None]) -> Path:
    """The file or folder that `write` makes for this `key`. It appears whole or not at all."""
    path = cache_path(kind, key, name)
    if not path.exists():
        with scratch(cache_dir()) as folder:
            write(folder / name)
            path.parent.mkdir(exist_ok=True)
            try:
                if not path.exists():
                    (folder / name).replace(path)
            except OSError:
                if not path.exists():  # else another process was quicker
                    raise
    return path


def discard_other_versions(kind: str, version: str) -> None:
    """Of what is `cached` as KIND-VERSION, where the version is a `digest`."""
    of_kind = re.compile(rf"{re.escape(kind)}(-[\da-f]{{8}})+")
    with scratch(cache_dir()) as trash:  # a folder that is half deleted must not pass for whole
        for folder in cache_dir().iterdir():
            if of_kind.fullmatch(folder.name) and not folder.name.startswith(f"{kind}-{version}-"):
                with suppress(OSError):  # another user's, or another process was quicker
                    folder.rename(trash / folder.name)
