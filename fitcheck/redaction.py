"""Keeps keys, tokens and passwords out of messages."""

import os
import re
from collections.abc import Iterable
from itertools import pairwise

HIDDEN = "***"

_FLAG = r"(?:--api[-_]key|--hf[-_]token|-hft|--connect[-_]code)"
_NAME = r"[\w-]*(?i:api[-_]key|token|secret|password|connect[-_]code)|hft"  # of a variable or a key
_VALUE = r"""(?:'[^']*'|"[^"]*"|[^\s'"]+)"""
# In each, the first group stays and the second is the secret.
_PATTERNS = (
    re.compile(rf"((?<![\w-]){_FLAG}=)({_VALUE})"),
    re.compile(rf"((?<![\w-])(?:{_NAME})[ \t]*=[ \t]*)({_VALUE})"),
    re.compile(r"(\bBearer )([^\s'\"]+)"),
    re.compile(r"(://)([^/\s]+)(?=@)"),
    re.compile(r"(://[^\s?#'\"]+[?#])([^\s'\"]*[^\s'\":,;])"),
)
# Only in what the user gave: in a message, the next word is prose, as in "--api-key needs a value".
_AFTER_FLAG = re.compile(rf"((?<![\w-]){_FLAG}['\"]?[\s\\,]+)({_VALUE})")
# Shorter ones are too much like the words of a message.
_SHORTEST_SECRET = 6

_known: set[str] = set()


def note_secrets(texts: Iterable[str]) -> None:
    """Learn the secrets in a command's words or a file's lines, so as to know them anywhere."""
    for text, following in pairwise([*texts, ""]):
        found = [match[2] for each in (*_PATTERNS, _AFTER_FLAG) for match in each.finditer(text)]
        _learn([*found, following] if re.fullmatch(_FLAG, text) else found)


def redacted(text: str) -> str:
    _learn(value for name, value in os.environ.items() if re.fullmatch(_NAME, name))
    for secret in sorted(_known, key=len, reverse=True):
        if secret in text:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", HIDDEN, text)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def _learn(values: Iterable[str]) -> None:
    for value in (value.strip("'\"") for value in values):
        keys = [value, *value.split(",")]  # --api-key takes a list
        _known.update(key for key in keys if len(key) >= _SHORTEST_SECRET and key[0] not in "$-")
