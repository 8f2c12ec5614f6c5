"""What `serve` has decided for a request, kept for as long as all that it stood on is the same."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from fitcheck.base.cache import cache_dir, digest, file_identity
from fitcheck.base.saved import write_saved
from fitcheck.base.units import MIB
from fitcheck.engine.installed import install_dir, lib_dir, overlaid
from fitcheck.engine.results import Settings
from fitcheck.fit.rig import Rig
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import FETCHING_FLAGS, INERT_FLAGS, LOADED_FILE_FLAGS, SCALED_FLAGS
from fitcheck.models.files import shard_names
from fitcheck.speed.profile import profile_path

JITTER_BYTES = 128 * MIB  # by which a desktop's own use of a card varies

_OF_A_BACKEND = re.compile(r"GGML_\w+|\w+_VISIBLE_DEVICES")


class Decision(msgspec.Struct, frozen=True, kw_only=True):
    """It holds none of the user's own words, and so none of their secrets."""

    added: list[str] = []  # flags
    replaced: list[str] = []  # flags that name a file in a way that llama-server cannot fetch
    login_file: str | None = None  # has the token that the hub asks for
    lines: list[str]  # for people
    files_bytes: list[int] = []  # the sizes of the files that were planned, downloaded or not
    # How much less than was planned with may be free. Only --fit adapts to it.
    slack_bytes: int = JITTER_BYTES


class _Remembered(msgspec.Struct, frozen=True):
    free_bytes: list[int]  # of each card
    decision: Decision


def entry_path(rig: Rig, line: CommandLine, depth: int | None) -> Path:
    """Flags that cannot change memory do not count, as llama-swap gives each start a new port."""
    flags = CommandLine(line.inherited + line.arguments).without(*INERT_FLAGS)
    variables = overlaid(os.environ, rig.variables)
    key = [
        [flags.words, depth],
        [rig.stated, rig.ram_bytes, rig.ram_limit_bytes, os.cpu_count()],
        [(each.name, each.description, each.total_bytes) for each in rig.devices],
        sorted(each for each in variables.items() if _OF_A_BACKEND.fullmatch(each[0])),
        [file_identity(path) for path in _files(rig, line) if path.is_file()],
    ]
    return cache_dir() / "serve" / f"{digest(key, 32)}.json"


def sizes_bytes(settings: Settings) -> list[int]:
    """Of those of the model's files that are here. A fetched header has its whole file's size."""
    names = (settings.model, settings.draft, settings.projector)
    paths = (Path(shard) for name in names for shard in shard_names(name))
    return [path.stat().st_size for path in paths if path.is_file()]


def downloads_bytes(rig: Rig, line: CommandLine) -> list[int]:
    """The server downloads after the first decision, so these files are no part of its path."""
    if not line.has(*FETCHING_FLAGS):
        return []
    with rig.engine() as engine:
        return sizes_bytes(engine.resolve(line.for_engine))


def recall(path: Path, rig: Rig, downloaded_bytes: Iterable[int] = ()) -> Decision | None:
    with suppress(OSError, ValueError, RecursionError):  # what cannot be read is decided anew
        entry = msgspec.json.decode(path.read_bytes(), type=_Remembered)
        if not set(downloaded_bytes) <= set(entry.decision.files_bytes):
            return None
        gains_bytes = (a - b for a, b in zip(_free_bytes(rig), entry.free_bytes, strict=True))
        if all(-entry.decision.slack_bytes <= gain <= JITTER_BYTES for gain in gains_bytes):
            return entry.decision
    return None


def remember(path: Path, rig: Rig, decision: Decision) -> None:
    write_saved(path, msgspec.json.encode(_Remembered(_free_bytes(rig), decision)))


def _free_bytes(rig: Rig) -> list[int]:
    return [card.free_bytes for card in rig.cards or rig.devices]


def _files(rig: Rig, line: CommandLine) -> Iterator[Path]:
    """The model's, the profile, and the programs' own: a checkout's version never changes."""
    values = [value for flag in LOADED_FILE_FLAGS for value in line.values(flag)]
    names = [*values, *",".join(values).split(",")]
    for flag in SCALED_FLAGS:
        names += [each.rpartition(":")[0] for each in ",".join(line.values(flag)).split(",")]
    yield from (Path(shard) for name in names for shard in shard_names(name))
    yield profile_path()
    yield from sorted(Path(__file__).parents[2].rglob("*.py"))
    for folder in filter(None, (install_dir(), lib_dir(), rig.bin_dir)):
        yield from sorted(folder.iterdir())
