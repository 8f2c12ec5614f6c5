"""llama.cpp's config.ini, which each of its programs reads before its flags.

No flag undoes a log file or a key that it sets, so our processes get a copy without such lines.
"""

import atexit
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from fitcheck.base.errors import BadInputError
from fitcheck.base.locks import scratch
from fitcheck.base.redaction import note_secrets

SYSTEM_FILE = Path("/etc/llama.cpp/config.ini")
_USERS_FILE = Path("llama.cpp", "config.ini")
_SETTING = re.compile(r"([A-Za-z_][\w.-]*)[ \t]*=")  # as in llama.cpp's common/preset.cpp
_ROUTERS_SECTION = re.compile(r"(?ms)^\[(?![ \t]*(\*|default)\]).*?(?=^\[|\Z)")

_copies = ExitStack()


@atexit.register
def remove_copies() -> None:
    _copies.close()
    _home_with.cache_clear()


def users_file() -> Path:
    return _config_home() / _USERS_FILE


def text_of(path: Path) -> str:
    """Empty where there is no file. A BOM stays, since llama.cpp stumbles over it."""
    if not os.access(path, os.R_OK):
        return ""
    text = path.read_text(encoding="utf-8", errors="surrogateescape")
    note_secrets(text.split("\n"))
    return text


def system_keys() -> list[str]:
    """Known before any process of llama.cpp's starts. Named sections are for a router."""
    applying = _ROUTERS_SECTION.sub("", text_of(SYSTEM_FILE))
    return [key[1] for line in applying.split("\n") if (key := _SETTING.match(line))]


def hiding(is_hidden: Callable[[str], object]) -> dict[str, str]:
    """The variables under which llama.cpp reads the user's file without these keys."""
    lines = text_of(users_file()).split("\n")
    kept = [line for line in lines if not ((key := _SETTING.match(line)) and is_hidden(key[1]))]
    if kept == lines:
        return {}
    return {"XDG_CONFIG_HOME": str(_home_with(_config_home(), "\n".join(kept)))}


def refuse_system_keys(is_harmful: Callable[[str], object]) -> None:
    """llama.cpp has the path of the system's file built in, so no copy can stand in for it."""
    if keys := [key for key in system_keys() if is_harmful(key)]:
        raise BadInputError(
            f"{SYSTEM_FILE} sets {keys[0]}, which fitcheck's own runs of llama.cpp would obey; "
            f"move that line to {users_file()}, which they are shielded from"
        )


def with_users_path(message: str) -> str:
    """llama.cpp names the copy where it finds fault with the file."""
    return re.sub(rf"/\S+/config-home/{_USERS_FILE}", lambda _: str(users_file()), message)


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config").absolute()


@cache
def _home_with(real_home: Path, config: str) -> Path:
    """All else is linked, as Vulkan's loader and a user's script find their settings there too."""
    home = _copies.enter_context(scratch()) / "config-home"
    (home / _USERS_FILE).parent.mkdir(parents=True)
    (home / _USERS_FILE).write_text(config, encoding="utf-8", errors="surrogateescape")
    for entry in (*real_home.iterdir(), *(real_home / _USERS_FILE).parent.iterdir()):
        if not (link := home / entry.relative_to(real_home)).exists():
            link.symlink_to(entry)
    return home
