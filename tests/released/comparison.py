"""Whether today's JSON still holds what a released version wrote.

A path names a place in a document: `.options[ubatch].plan.args`. A rule is a pattern for paths.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

# An entry of a list is known by these fields, so that others may be added around it.
IDENTIFYING = ("name", "id", "goal", "arm", "order", "aimed_stage", "depth")


@dataclass(frozen=True)
class Rules:
    """What is held less strictly than by value. In a pattern, `*` stands for any text."""

    shape_only: tuple[str, ...] = ()  # fields and types, here and below
    may_be_empty: tuple[str, ...] = ()  # null, or a list without entries
    any_keys: tuple[str, ...] = ()  # a mapping whose keys are data: only its values' shape
    any_number: tuple[str, ...] = ()  # written without a fraction only by chance


@cache
def matches(path, patterns):
    return any(re.fullmatch(re.escape(each).replace(r"\*", ".*"), path) for each in patterns)


def differences(released, today, rules, path="", by_value=True):
    """What `today` lacks or has changed, by path. What it adds is no difference."""
    by_value = by_value and not matches(path, rules.shape_only)
    nothing = [] if isinstance(released, list) else None
    if today == nothing and matches(path, rules.may_be_empty):
        return {}
    if released is None and not by_value:
        return {}
    if not _has_type_of(released, today, matches(path, rules.any_number)):
        return {path: f"{type(released).__name__} became {type(today).__name__}"}
    if isinstance(released, dict):
        if matches(path, rules.any_keys):
            return _of_shapes(list(released.values()), list(today.values()), rules, path)
        return _of_members(_fields(released, path), _fields(today, path), rules, by_value)
    if isinstance(released, list):
        if not by_value:
            return _of_shapes(released, today, rules, path)
        if released and all(isinstance(entry, dict) for entry in released + today):
            return _of_entries(released, today, rules, path)
    if by_value and released != today:
        return {path: f"{released!r} became {today!r}"}
    return {}


def _has_type_of(released, today, is_any_number):
    if type(released) is float or (is_any_number and type(released) is int):
        return type(today) in (int, float)
    return type(today) is type(released)


def _fields(value, path):
    return {f"{path}.{key}": field for key, field in value.items()}


def _of_members(released, today, rules, by_value):
    found = {}
    for path, member in released.items():
        if path in today:
            found |= differences(member, today[path], rules, path, by_value)
        else:
            found[path] = "missing"
    return found


def _of_entries(released, today, rules, path):
    keys = [key for key in IDENTIFYING if key in _subject(released[0])]
    if not keys and len(released) != len(today):
        return {path: f"{len(released)} entries became {len(today)}"}

    def by_path(entries):
        named, seen = {}, defaultdict(int)
        for entry in entries:
            name = " ".join(str(_subject(entry).get(key)) for key in keys)
            place = f"#{seen[name]}" if seen[name] or not keys else ""
            named[f"{path}[{name}{place}]"] = entry
            seen[name] += 1
        return named

    return _of_members(by_path(released), by_path(today), rules, by_value=True)


def _subject(entry):
    """A cost is known by its lever."""
    lever = entry.get("lever")
    return lever if isinstance(lever, dict) else entry


def _of_shapes(released, today, rules, path):
    """Each shape that was released must still occur."""
    if released and not today:
        return {path: "empty"}
    found = {}
    for entry in released:
        found |= min((differences(entry, e, rules, f"{path}[]", False) for e in today), key=len)
    return found
