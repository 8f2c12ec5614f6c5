"""One section of the INI file that llama-server's router reads with --models-preset."""

import re
from pathlib import Path

from fitcheck.engine.command_line import Argument
from fitcheck.engine.flags import ADDING_FLAGS, ADDRESS_FLAGS, OVERRIDE_FLAGS
from fitcheck.errors import BadInputError
from fitcheck.report.exports.export import Export, Source

_UNWRITABLE = re.compile(r"[;#\r\n]|^\s|\s$")  # the format has no quotes and no escapes


def preset(source: Source) -> Export:
    line = source.line
    alias = (line.value("--alias") or "").partition(",")[0]
    name = re.sub(r"[^\w./-]+", "-", alias or Path(source.plan.model).name.removesuffix(".gguf"))

    entries: dict[str, tuple[str, str]] = {}
    for argument in line.without(*ADDRESS_FLAGS, "--alias", *OVERRIDE_FLAGS).arguments:
        flag = argument.option.flags[0]
        # A key counts once, so flags that add up become one list.
        values = line.values(flag) if argument.is_any(ADDING_FLAGS) else argument.values
        if argument.option.n_values > 1:
            raise BadInputError(f"--to preset: {argument.flag} has two values, and a key has one")
        entries[flag] = _key(argument), ",".join(values) if values else "true"
    if source.overrides:  # the router sorts its keys, and the order of overrides matters
        entries["-ot"] = "override-tensor", ",".join(source.overrides)

    for key, value in entries.values():
        if sign := _UNWRITABLE.search(value):
            raise BadInputError(f"--to preset: a preset cannot hold the {sign[0]!r} in {key}")
    text = "\n".join([f"[{name}]", *(f"{key} = {value}" for key, value in entries.values())])
    flags = [flag for flag in ADDRESS_FLAGS if line.has(flag)]
    return Export(text, [f"Pass {', '.join(flags)} to the router itself."] if flags else [])


def _key(argument: Argument) -> str:
    """A switch keeps its spelling, which may be the negative one."""
    flag = argument.option.flags[-1] if argument.values else argument.flag
    return flag.lstrip("-")
