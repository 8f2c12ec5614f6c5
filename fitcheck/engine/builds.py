"""Asking a llama.cpp build, ours or the user's, what it is and which cards it sees."""

import re
import subprocess
from functools import cache
from pathlib import Path

from fitcheck.engine.programs import environment
from fitcheck.engine.results import Device
from fitcheck.errors import BadInputError
from fitcheck.units import MIB

_DEVICE_LINE = re.compile(r"^\s+(\S+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)


def find_bin_dir(path: Path) -> Path:
    """The folder with llama-server, given that, the program, a build folder or a checkout."""
    path = path.expanduser().absolute()
    for folder in (path.parent if path.is_file() else path, path / "bin", path / "build" / "bin"):
        if (folder / "llama-server").is_file():
            return folder
    raise BadInputError(f"--llama-bin: there is no llama-server in {path}")


def list_cards(bin_dir: Path) -> list[Device]:
    """Accelerators such as BLAS are listed too, with no memory; they are left out."""
    return [
        Device(name, description, int(free_mib) * MIB, int(total_mib) * MIB)
        for name, description, total_mib, free_mib in _DEVICE_LINE.findall(
            _ask(bin_dir, "--list-devices")
        )
        if int(total_mib)
    ]


def version(bin_dir: Path) -> str:
    match = re.search(r"^version: (.*)", _ask(bin_dir, "--version"), re.MULTILINE)
    return match[1].strip() if match else "unknown"


@cache
def can_lend(bin_dir: Path) -> bool:
    return "--kv-lend" in _ask(bin_dir, "--help")


def _ask(bin_dir: Path, flag: str) -> str:
    program = bin_dir / "llama-server"
    try:
        done = subprocess.run(
            [program, flag], capture_output=True, errors="replace", env=environment(), timeout=60
        )
    except subprocess.TimeoutExpired:
        raise BadInputError(f"{program} {flag} gave no answer in a minute") from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise BadInputError(f"{program} {flag} failed: {cause}")
    return done.stdout + done.stderr
