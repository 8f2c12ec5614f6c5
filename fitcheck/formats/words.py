"""A command's words, which remember what they took from outside their launcher.

A plan needs the values that bear on memory. Every other such value is written back as the
reference that it was, so that no secret is ever spelt out.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

from fitcheck.base.errors import BadInputError

NAME = r"[A-Za-z_][A-Za-z\d_]*"
ASSIGNMENT = re.compile(rf"({NAME})=")

_STAND_INS = range(0xD800, 0xDC00)  # halves of surrogate pairs, which no decoded text holds


@dataclass(frozen=True)
class Reference:
    """A variable from outside, or what only a running shell can work out, such as $(nproc)."""

    name: str = ""
    typed: str = ""  # as `syntax` writes it
    syntax: str = ""
    value: str | None = None  # None if it is unset or unknown
    is_unset: bool = False
    default: "Word | None" = None  # stands in for it here
    where: str = ""  # such as "line 3"
    file: str = ""  # that sets it
    is_quoted: bool = False  # so that it is one word, even if it is empty or has spaces

    def __str__(self) -> str:
        """For a message. A command or a default may hold a secret."""
        if self.name.isdigit():
            return f"the script's argument {self.name}"
        return f"the variable {self.name}" if self.name else "a value that the shell works out"

    @property
    def shown(self) -> str:
        return self.typed.strip('"') or f"${self.name or '(...)'}"

    def or_else(self, default: "Word", typed: str) -> Self:
        """As in ${NAME:-default}."""
        if self.value or (self.value is None and not self.is_unset):
            return replace(self, typed=typed)
        value = None if default.missing else str(default)
        is_unset = default.value is not None
        return replace(self, typed=typed, value=value, is_unset=is_unset, default=default)


class Word(str):
    """As text it has every value that is known here, and the other references as typed."""

    parts: tuple[str | Reference, ...]

    def __new__(cls, *pieces: str | Reference) -> Self:
        flat = (p for each in pieces for p in (each.parts if isinstance(each, Word) else [each]))
        parts: list[str | Reference] = []
        for is_text, run in groupby(filter(None, flat), lambda part: isinstance(part, str)):
            alike = list(run)
            parts += ["".join(map(str, alike))] if is_text else alike
        word = super().__new__(cls, "".join(map(_text, parts)))
        word.parts = tuple(parts)
        return word

    @property
    def references(self) -> list[Reference]:
        return [part for part in self.parts if isinstance(part, Reference)]

    @property
    def missing(self) -> list[Reference]:
        return [each for each in self.references if each.value is None]

    @property
    def value(self) -> str | None:
        """What a shell makes of it, to which an unset variable is empty. None if unknown."""
        if not all(each.is_unset for each in self.missing):
            return None
        return "".join(p if isinstance(p, str) else p.value or "" for p in self.parts)

    @property
    def typed(self) -> str:
        return "".join(p if isinstance(p, str) else p.shown for p in self.parts)

    @property
    def is_quoted(self) -> bool:
        return any(each.is_quoted for each in self.references)

    def quoted(self, *, is_quoted: bool = True) -> "Word":
        return Word(
            *(p if isinstance(p, str) else replace(p, is_quoted=is_quoted) for p in self.parts)
        )

    def with_text(self, change: Callable[[str], str]) -> "Word":
        """With what stands between its references changed."""
        return Word(*(change(p) if isinstance(p, str) else p for p in self.parts))

    def cut(self, start: int, end: int | None = None) -> "Word":
        """A slice. Part of a variable's value is a reference that has no spelling."""
        pieces: list[str | Reference] = []
        end = len(self) if end is None else end
        for part in self.parts:
            text = _text(part)
            kept = text[max(0, start) : max(0, end)]
            if isinstance(part, str) or (start <= 0 and len(text) <= end):
                pieces.append(kept if isinstance(part, str) else part)
            elif kept:
                pieces.append(part if part.value is None else Reference(value=kept))
            start, end = start - len(text), end - len(text)
        return Word(*pieces)

    def split_by(self, split: Callable[[str], Iterable[str]]) -> list["Word"]:
        """By the rules of `split`, which sees each reference as one letter."""
        stencil = Stencil()
        return [stencil.word(text) for text in split(stencil.text(self))]

    def needed(self, user: str) -> str:
        """Its text, for a `user` that cannot do without."""
        for each in self.missing:
            lack = "has no value here; set it, or" if each.is_unset else "cannot be known here;"
            where = f"{each.where}: " if each.where else ""
            raise BadInputError(f"{where}{user} takes {each}, which {lack} write the value out")
        return str(self)

    def in_syntax(self, syntax: str, spelling: str) -> "Word | None":
        """With other syntaxes' variables as `spelling` formats a name. None if one has no name."""
        pieces: list[str | Reference | None] = []
        for part in self.parts:
            if isinstance(part, str) or part.syntax == syntax:
                pieces.append(part)
            elif part.default is not None:
                pieces.append(part.default.in_syntax(syntax, spelling))
            elif spelling and re.fullmatch(NAME, part.name):
                pieces.append(replace(part, typed=spelling.format(part.name), syntax=syntax))
            else:
                return None
        return None if None in pieces else Word(*filter(None, pieces))


class Stencil:
    """Lets references pass through a parser of plain text, each as one character."""

    def __init__(self) -> None:
        self._references: list[Reference] = []

    def text(self, word: Word) -> str:
        self._references += (r for r in dict.fromkeys(word.references) if r not in self._references)
        if len(self._references) > len(_STAND_INS):
            raise BadInputError(f"it is past the limit of {len(_STAND_INS):,} variables")
        return "".join(
            part if isinstance(part, str) else chr(_STAND_INS[self._references.index(part)])
            for part in word.parts
        )

    def word(self, text: str) -> Word:
        known = _STAND_INS[: len(self._references)]
        pieces = re.split("([\ud800-\udbff])", text)
        return Word(
            *(
                self._references[known.index(ord(p))] if len(p) == 1 and ord(p) in known else p
                for p in pieces
            )
        )


def substituted(
    pattern: re.Pattern[str], text: str, value: Callable[[re.Match[str]], Word]
) -> Word:
    """As `re.sub`, for values that are words."""
    pieces: list[str] = []
    end = 0
    for found in pattern.finditer(text):
        pieces += [text[end : found.start()], value(found)]
        end = found.end()
    return Word(*pieces, text[end:])


def joined(words: Iterable[Word], separator: str = " ") -> Word:
    return Word(*[piece for word in words for piece in (separator, word)][1:])


def assigned(words: Iterable[Word]) -> dict[str, Word]:
    """Those of the form NAME=value."""
    found = ((ASSIGNMENT.match(word), word) for word in words)
    return {name[1]: word.cut(name.end()) for name, word in found if name}


def kept_outside(name: str, value: Word, file: str) -> Word:
    """A variable that another file sets."""
    return Word(Reference(name, f'"${{{name}}}"', "sh", value.value, file=file))


def set_by_files(words: Iterable[Word]) -> str:
    """For people: the variables in these words that are set only while their launcher runs."""
    references = (each for word in words for each in word.references if each.file)
    return ", ".join(dict.fromkeys(f"{each.name} ({each.file})" for each in references))


def _text(part: str | Reference) -> str:
    if isinstance(part, str):
        return part
    return part.shown if part.value is None else part.value
