"""This process's signals, and its end: it unwinds, or it becomes one of llama.cpp's programs."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from fitcheck.base.errors import EngineTimeoutError
from fitcheck.engine import config
from fitcheck.engine.installed import NO_VARIABLES, Variables, overlaid

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)

# A handler's exception is lost inside a finalizer, and an error in the unwinding replaces it.
_received: list[int] = []


class _Overdue(BaseException):
    """No handler of errors may take it for one of its own."""


def unwind_on_signals() -> None:
    """As on Ctrl-C, so that workers, locks and scratch files go too."""

    def unwind(number: int, _: object) -> NoReturn:
        _received.append(number)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    for ending in _ENDINGS:
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, unwind)


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """For the main thread. It interrupts a wait for a worker or for the network too."""

    def interrupt(*_: object) -> NoReturn:
        raise _Overdue

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _Overdue:
        raise EngineTimeoutError(f"it took over {seconds:g} s") from None
    finally:
        signal.signal(signal.SIGALRM, before)


def let_go() -> None:
    """From here on a signal ends the process, as it does any program. So does one that has come."""
    config.remove_copies()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDINGS)
    for ending in _ENDINGS:
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    for number in _received:
        signal.raise_signal(number)
        sys.exit(128 + number)  # a container's first process outlives such a signal


def become(program: Path, words: Sequence[str], variables: Variables = NO_VARIABLES) -> NoReturn:
    """Run `program` in place of this process, in the user's environment under `variables`."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    let_go()
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    os.execve(program, [str(program), *words], overlaid(os.environ, variables))
