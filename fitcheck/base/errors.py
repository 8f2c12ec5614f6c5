"""The errors that fitcheck raises. A model that does not fit is a result, not an error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, Self

from fitcheck.base.redaction import redacted

ErrorKind = Literal[
    "bad-input", "refused", "file", "crash", "timeout", "server", "out-of-memory", "failed", "bug"
]


def shown(message: str) -> str:
    """It may quote a command, a server's log, or the name of a file that is not UTF-8."""
    return redacted(message).encode(errors="surrogateescape").decode(errors="backslashreplace")


def one_line(message: str) -> str:
    return shown(" ".join(message.splitlines()))


class FitcheckError(Exception):
    """The request could not be carried out. The message is one line, written for the user."""

    kind: ErrorKind = "failed"

    def __init__(self, message: str = "") -> None:
        super().__init__(shown(message))
        self.cause = str(self)  # without the names that `about` puts in front

    def about(self, subject: object) -> Self:
        """The same error, said of a file, a flag or a variable."""
        error = type(self)(f"{subject}: {self}")
        error.cause = self.cause
        return error

    def reworded(self, change: Callable[[str], str]) -> Self:
        error = type(self)(change(str(self)))
        error.cause = change(self.cause)
        return error


class BadInputError(FitcheckError):
    """A file, flag or value is unusable."""

    kind: ErrorKind = "bad-input"


class RefusedError(BadInputError):
    """llama.cpp itself refuses these flags, or to load the model under them."""

    kind: ErrorKind = "refused"


class EngineCrashError(FitcheckError):
    """llama.cpp aborted or hung."""

    kind: ErrorKind = "crash"


class EngineTimeoutError(EngineCrashError):
    """It hung."""

    kind: ErrorKind = "timeout"


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """An error in the block is said of this file, flag or variable."""
    try:
        yield
    except FitcheckError as error:
        raise error.about(subject) from error
