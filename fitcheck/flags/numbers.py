"""The numbers in flags. llama.cpp reads as far as it can: to it, 100k is 100 and 0,7 is 0."""

import re
from contextlib import suppress

from fitcheck.base.errors import BadInputError
from fitcheck.base.units import MIB, parse_count, parse_size_bytes
from fitcheck.engine.results import Option
from fitcheck.flags.table import FRACTION_FLAGS, INERT_FLAGS, MIB_FLAGS, SECONDS_FLAGS, WHOLE_FLAGS

UNFILLED = re.compile(r"[$%`(]")  # of a variable or a command, such as $(nproc)
_STARTS_AS_NUMBER = re.compile(r"\s*[-+]?\.?\d")
_WHOLE = re.compile(r"\s*[-+]?\d+\s*", re.ASCII)
_FRACTION = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", re.ASCII)


class MisreadError(BadInputError):
    """llama-server would start, with another number than was meant."""


def spell_out(option: Option, flag: str, value: str) -> str:
    """The value as llama-server reads it rightly. One that no plan needs may stay unread."""
    if not option.is_any(INERT_FLAGS):
        return _in_digits(option, flag, value)
    with suppress(BadInputError):
        return _in_digits(option, flag, value)
    return value


def check_read_rightly(option: Option, name: str, value: str) -> None:
    """What does not even start as a number is for llama-server to judge."""
    parts = [value]
    if "-ts" in option.flags:
        parts = re.split("[,/]", value)
    elif "--override-kv" in option.flags:
        parts = re.findall(r"=(?:int|float):([^,]*)", value)
    for part in filter(_STARTS_AS_NUMBER.match, parts):
        if _WHOLE.fullmatch(part):
            continue
        if option.is_any(FRACTION_FLAGS) and not _FRACTION.fullmatch(part):
            raise MisreadError(f"{name}: {part!r} is not a number; write it like 3 or 0.7")
        if option.is_any(WHOLE_FLAGS):
            raise MisreadError(f"{name}: {part!r} is not a whole number; write it in digits")
        try:
            digits = _in_digits(option, name, part)
        except BadInputError as error:
            raise MisreadError(str(error)) from error
        if digits.replace("/", ",") != part.replace("/", ","):
            raise MisreadError(f"{name}: llama-server would misread {part!r}; write {digits}")


def _in_digits(option: Option, flag: str, value: str) -> str:
    if "-fitt" in option.flags:
        return _margins_mib(flag, value)
    if "-t" in option.flags and UNFILLED.search(value):
        return value
    if option.is_any(MIB_FLAGS) and re.search("[a-zA-Z]", value):
        return str(_size_mib(flag, re.sub(r"(?<=\d),(?=\d{3} ?[mM])", "", value)))
    if option.is_any(SECONDS_FLAGS):
        if not (seconds := re.fullmatch(r"\s*([-+]?[\d,]+k?) ?s?\s*", value)):
            raise BadInputError(f"{flag}: {value!r} is not in seconds; write it like 600")
        value = seconds[1]
    if option.is_integer or (option.is_any(("-ngl", "-ngld")) and value not in ("auto", "all")):
        count = parse_count(value, flag)
        if count < 0 and option.is_any(("-c", "-b", "-ub", "-fitc")):
            raise BadInputError(f"{flag}: {value} is negative")
        if count == 0 and "-b" in option.flags:
            raise BadInputError(f"{flag}: a batch holds at least one token")
        return str(count)
    return value


def _size_mib(flag: str, text: str) -> int:
    size_bytes = parse_size_bytes(text, flag, MIB)
    if size_bytes and text.strip().lower().endswith("k"):
        raise BadInputError(f"{flag}: {text} is ambiguous, as it counts MiB; write it like 8G")
    return round(size_bytes / MIB)


def _margins_mib(flag: str, value: str) -> str:
    """A comma parts the cards' margins, but people also write one into 1,024."""
    value = re.sub(r"(?<![\d.])([1-9]\d?),(0\d\d)(?!\d)", r"\1\2", value.strip())
    if re.fullmatch(r"-?[1-9](,\d{3} ?[a-zA-Z]*|,\d\d? ?[gG]\w*|\.\d+)", value):
        raise BadInputError(
            f"{flag}: {value} is ambiguous; write one margin like 1536 or 1.5G, "
            "and two like 1536/512"
        )
    margins_mib = [_size_mib(flag, part) for part in re.split("[,/]", value)]
    # llama.cpp takes either sign, and the slash cannot be taken for part of a number.
    return ("/" if 0 < abs(margins_mib[0]) < 10 else ",").join(map(str, margins_mib))
