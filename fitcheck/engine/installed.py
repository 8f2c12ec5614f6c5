"""Where the patched programs are, and the environment that they run in."""

import importlib.util
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import MappingProxyType

from fitcheck.engine import config
from fitcheck.engine.cards import Card, backend_setting

Variables = Mapping[str, str | None]  # laid over the environment, where None unsets one
NO_VARIABLES: Variables = MappingProxyType({})
PROGRAMS = ("llama-server", "llama-bench", "llama-fit-params")

# Variables, and keys of config.ini. The parser empties a log on reading its name, even for --help.
_LOG_FILE = re.compile(r"log-file|log-prompts-dir|LLAMA_ARG_LOG_FILE")
_LOG_OR_SECRET = re.compile(
    r"log-.*|api-key.*|hf-token|hft|connect.*|LLAMA_(ARG_)?(LOG_|API_KEY|CONNECT).*|HF_TOKEN"
)


@cache
def install_dir() -> Path:
    """The folder of the built files, which in an editable install is not this file's."""
    spec = importlib.util.find_spec("fitcheck.engine._core")
    assert spec and spec.origin
    return Path(spec.origin).parent


def lib_dir() -> Path:
    return install_dir() / "llama"


def program_path(name: str, cards: Sequence[Card] = ()) -> Path:
    return lib_dir() / "simulated" / name if cards else lib_dir() / name


def environment(
    cards: Sequence[Card] = (), without: Callable[[str], bool] = lambda _: False
) -> dict[str, str]:
    """For a program that we run: the user's settings, less logs, keys and those `without` picks.

    What `LLAMA_ARG_*` set reaches it as flags, if at all.
    """

    def is_hidden(key: str) -> bool:
        return bool(_LOG_OR_SECRET.fullmatch(key)) or without(key)

    config.refuse_system_keys(_LOG_FILE.fullmatch)
    users = overlaid({**os.environ, "GGML_NO_BACKTRACE": "1"}, simulating(cards))
    kept = {
        name: value
        for name, value in users.items()
        if not (name.startswith("LLAMA_ARG_") or is_hidden(name))
    }
    return kept | config.hiding(is_hidden)


def overlaid(environment: Mapping[str, str], variables: Variables) -> dict[str, str]:
    return {name: text for name, text in {**environment, **variables}.items() if text is not None}


def simulating(cards: Sequence[Card]) -> Variables:
    """What a program needs to find these cards, and no others."""
    if not cards:
        return NO_VARIABLES
    return {
        "FITCHECK_SIM_CARDS": backend_setting(cards),
        "FITCHECK_LIB_DIR": str(lib_dir()),
        "GGML_BACKEND_PATH": None,
        "GGML_NO_BACKTRACE": "1",
    }
