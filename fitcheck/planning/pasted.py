"""Finds llama-server's flags in a pasted command and in the environment."""

import os
import re
import shlex
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from fitcheck.engine.command_line import CommandLine
from fitcheck.engine.flags import MEMORY_FLAGS, OFF, ON, server_options
from fitcheck.errors import BadInputError
from fitcheck.planning.rig import Rig
from fitcheck.planning.shell import ASSIGNMENT, commands_in

_SERVER = re.compile(r"([^=]*/)?llama-server|[^=]*llama-server\.exe")
_OF_THE_SHELL = ("$", "cd", "env", "exec", "export", "set")
_LAUNCHERS = ("sudo", "nohup", "time", "nice", "taskset", "numactl", "prime-run")


@dataclass(frozen=True)
class Pasted:
    line: CommandLine
    notes: list[str]
    server: str = "llama-server"  # as the command starts it

    def command(self, rig: Rig, args: Sequence[str], program: str = "llama-server") -> str:
        """A line for the user's shell, which starts that program of their build."""
        return shlex.join([rig.program(program) if rig.bin_dir else self.program(program), *args])

    def program(self, name: str) -> str:
        """What starts another program of the same build."""
        return name.join(self.server.rsplit("llama-server", 1))


def read_pasted(words: Sequence[str], environment: MutableMapping[str, str] = os.environ) -> Pasted:
    """What becomes a flag leaves `environment`."""
    front, server, words = _around_server(_split(words, environment))
    inherited = list(_as_flags(dict(environment)))
    in_front = {each[1]: each[2] for each in filter(None, map(ASSIGNMENT.fullmatch, front))}
    # Others, such as LD_LIBRARY_PATH, are meant for the user's build and would break this one.
    environment.update(
        {n: v for n, v in in_front.items() if re.fullmatch(r"LLAMA_ARG_.*|.*_VISIBLE_DEVICES", n)}
    )
    spelt_out = _as_flags(environment)
    line = CommandLine.parse([*(word for each in spelt_out.values() for word in each), *words])

    notes = list(line.notes)
    if inherited:
        notes.append(
            f"The commands here spell out {', '.join(inherited)} as flags. "
            "Run them with that unset."
        )
    kept = [name for name in in_front if name not in (*spelt_out, "LLAMA_ARG_MODEL")]
    if kept := kept + [word for word in front if word in _LAUNCHERS]:
        notes.append(f"Keep your {', '.join(kept)} in front of the commands here.")
    return Pasted(line, notes, server) if server and "\\" not in server else Pasted(line, notes)


def _split(words: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """A whole command may come in one pair of quotes. So may a file whose name has spaces."""
    first, rest = words[0] if words else "", list(words[1:])
    has_server = re.search(r"llama-server\S*\s|\s\S*llama-server", first)
    is_variable = ASSIGNMENT.match(first) and rest
    if _is_file(first) or not (has_server or (re.search(r"\s--?[a-z]", first) and not is_variable)):
        return list(words)
    commands = list(commands_in(first, environment))
    index = next((n for n, each in enumerate(commands) if any(map(_SERVER.fullmatch, each))), 0)
    variables = [word for each in commands[:index] for word in each if ASSIGNMENT.match(word)]
    return variables + commands[index] + rest


def _around_server(words: list[str]) -> tuple[list[str], str | None, list[str]]:
    """What stands before the program, the program if it is there, and its flags."""
    n_variables = len(list(takewhile(lambda w: w in ("$", "env") or ASSIGNMENT.match(w), words)))
    first = next(iter(words[n_variables:]), "")
    for word in takewhile(lambda word: not word.startswith("-"), words[n_variables:]):
        if word in ("docker", "podman"):
            raise BadInputError(
                f"{word}: paste llama-server's own flags, which follow the image's name, "
                "with the files' paths outside the container"
            )
        if re.fullmatch(r"llama-(cli|bench|completion)(\.exe)?|koboldcpp(\.py)?", Path(word).name):
            raise BadInputError(f"{word}: fitcheck reads only llama-server's command lines")
    if _SERVER.fullmatch(first) or first in _OF_THE_SHELL + _LAUNCHERS:
        for index, word in enumerate(words[n_variables:], n_variables):
            if _SERVER.fullmatch(word):
                return words[:index], word, words[index + 1 :]
    return words[:n_variables], None, words[n_variables:]


def _is_file(word: str) -> bool:
    return os.path.isfile(os.path.expanduser(word))  # noqa: PTH111, PTH113 - pathlib can raise


def _as_flags(environment: MutableMapping[str, str]) -> dict[str, list[str]]:
    """Take the variables out of `environment`, in the order in which llama.cpp reads them."""
    flags = {}
    for flag, option in server_options().items():
        if flag not in MEMORY_FLAGS:
            continue
        for name in (name for name in option.variables if name in environment):
            value = environment.pop(name)
            if name != option.variables[0]:  # such as LLAMA_ARG_NO_KV_OFFLOAD, with any value
                value = "off"
            if option.n_values:
                flags[name] = [flag, value]
            elif option.negations and value not in ON + OFF:
                raise BadInputError(f"{name}: {value!r} is neither on nor off")
            else:
                flags[name] = [flag] if value in ON else option.negations[:1]
    return flags
