"""`Engine`: the extension's functions, typed, and called in a worker process."""

import copy
import json
import os
import re
import select
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self, TypeVar

import msgspec

from fitcheck.base.errors import EngineCrashError, EngineTimeoutError, RefusedError
from fitcheck.base.redaction import note_secrets
from fitcheck.base.typed import check_utf8
from fitcheck.engine.cards import Card, backend_setting
from fitcheck.engine.config import with_users_path
from fitcheck.engine.installed import (
    NO_VARIABLES,
    Variables,
    environment,
    install_dir,
    lib_dir,
    overlaid,
)
from fitcheck.engine.results import (
    Device,
    Fit,
    Header,
    Inspection,
    Lending,
    Option,
    Preset,
    Run,
    Settings,
)
from fitcheck.engine.sessions import Session, Step

Program = Literal["llama-server", "llama-fit-params"]
Result = TypeVar("Result")

# Each test load frees its graphs, and glibc would return them only to fault them in again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**28), "MALLOC_TRIM_THRESHOLD_": str(2**29)}


class Engine:
    """llama.cpp in a worker process, on simulated cards or, given none, on the real ones.

    Arguments are the words of a command line. After a crash, the next call starts a new worker.
    Calls from several threads take turns.
    """

    def __init__(
        self,
        cards: Sequence[Card] = (),
        *,
        timeout_s: float = 300,
        variables: Variables = NO_VARIABLES,
    ) -> None:
        self._worker = _Worker(timeout_s, variables)
        self.use_cards(cards)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._worker.close()

    def on(self, cards: Sequence[Card]) -> Self:
        """An engine with these cards that shares this one's worker."""
        view = copy.copy(self)
        view.use_cards(cards)
        return view

    def another(self) -> Self:
        """An engine like this one, with a worker of its own."""
        worker = self._worker
        return type(self)(self.cards, timeout_s=worker.timeout_s, variables=worker.variables)

    def use_cards(self, cards: Sequence[Card]) -> None:
        """Change the cards. From simulated to simulated, this costs no new process."""
        self.cards, self._setting = tuple(cards), backend_setting(cards)

    def fit(
        self, args: Sequence[str], *, program: Program = "llama-server", upstream: bool = False
    ) -> Fit:
        """Run --fit as `program` would. With `upstream`, run the unpatched fit.cpp."""
        as_server = program == "llama-server"
        return self._call(Fit, "fit", args=list(args), as_server=as_server, upstream=upstream)

    def inspect(
        self, args: Sequence[str], *, program: Program = "llama-server", trace: bool = False
    ) -> Inspection:
        """Test-load the placement that `args` state, without fitting and without allocating."""
        as_server = program == "llama-server"
        return self._call(
            Inspection, "inspect", args=list(args), as_server=as_server, with_trace=trace
        )

    def devices(self) -> list[Device]:
        """Every device, the CPU included, with its free memory now."""
        return self._call(list[Device], "devices")

    def occupy(self, device: str, size_bytes: int) -> None:
        """Hold this much of a card until the next such call, or until the engine closes."""
        self._call(type(None), "occupy", device=device, size_bytes=size_bytes)

    def server_options(self) -> list[Option]:
        """llama-server's own table of options."""
        return self._call(list[Option], "server_options")

    def read_preset(self, path: Path, *, skips_unknown_keys: bool) -> list[Preset]:
        """The sections of an INI file, as llama-server reads them."""
        details = {"path": str(path), "skips_unknown_keys": skips_unknown_keys}
        return self._call(list[Preset], "read_preset", **details)

    def read_header(self, path: Path) -> Header:
        """The header of one GGUF file."""
        return self._call(Header, "read_header", path=str(path))

    def noise(self, tensor_type: str, n_values: int, deviation: float) -> bytes:
        """Normally distributed values, quantized by ggml as real weights are."""
        with tempfile.NamedTemporaryFile() as file:
            details = {"type": tensor_type, "n_values": n_values, "deviation": deviation}
            self._call(type(None), "write_noise", path=file.name, **details)
            return file.read()

    def requantize(self, shards: Sequence[Path], file_type: int, path: Path) -> None:
        """Write to `path` the header that llama-quantize would give a model for this type."""
        details = {"shards": list(map(str, shards)), "file_type": file_type}
        self._call(type(None), "requantize", path=str(path), **details)

    def is_quick_pattern(self, pattern: str, names: Sequence[str]) -> bool:
        """Whether a load could match this pattern of -ot against these names in good time."""
        return self._call(bool, "is_quick_pattern", pattern=pattern, names=list(names))

    def resolve(self, args: Sequence[str]) -> Settings:
        """Parse a llama-server command line. Loads no model and downloads nothing."""
        return self._call(Settings, "resolve", args=list(args))

    def run(self, args: Sequence[str]) -> Run:
        """Really load the placement, then process one full batch and one token."""
        return self._call(Run, "run", args=list(args))

    def lending(self, args: Sequence[str], depths: Sequence[int] = ()) -> Lending:
        """Test-load the placement with lending on, and trace the tiers that serve `depths`."""
        return self._call(Lending, "lending", args=list(args), depths=list(depths))

    def play(self, args: Sequence[str], steps: Sequence[Step]) -> Session:
        """Really load the placement, then take these steps on its cache."""
        encoded = msgspec.json.encode(steps).decode()
        return self._call(Session, "play", args=list(args), steps=encoded)

    def _call(self, result: type[Result], function: str, **arguments: object) -> Result:
        if isinstance(args := arguments.get("args"), list):
            note_secrets(args)  # the parser quotes what it refuses
        for value in arguments.values():
            for text in value if isinstance(value, list) else [value]:
                check_utf8(str(text))
        return msgspec.json.decode(
            self._worker.call(self._setting, function, arguments), type=result
        )


class _Worker:
    """The process, which has the cards of the call that it answered last."""

    def __init__(self, timeout_s: float, variables: Variables) -> None:
        self.timeout_s, self.variables = timeout_s, variables
        self._turn = threading.Lock()
        self._setting: str | None = None
        self.process: subprocess.Popen[bytes] | None = None

    def call(self, setting: str, function: str, arguments: dict[str, object]) -> bytes:
        with self._turn:
            if setting != self._setting:
                if not (setting and self._setting):  # a real backend cannot be unloaded
                    self.close()
                    self._start(is_simulated=bool(setting))
                self._exchange("load_backends", {"lib_dir": str(lib_dir()), "cards": setting})
                self._setting = setting
            return self._exchange(function, arguments)

    def close(self) -> None:
        process, self.process, self._setting = self.process, None, None
        if process:
            self._log.close()
            with suppress(BrokenPipeError), process:
                process.kill()

    def _start(self, is_simulated: bool) -> None:
        env = overlaid(environment(), self.variables)
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - see close()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-S", Path(__file__).with_name("worker.py"), install_dir()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=_KEEP_FREED_MEMORY | env if is_simulated else env,
        )

    def _exchange(self, function: str, arguments: dict[str, object]) -> bytes:
        process = self.process
        assert process and process.stdin and process.stdout
        self._log.seek(0)  # the worker writes at this offset too
        self._log.truncate()
        try:
            with suppress(BrokenPipeError):  # it has died, and its log tells why
                process.stdin.write(json.dumps([function, arguments]).encode() + b"\n")
                process.stdin.flush()
            if not select.select([process.stdout], [], [], self.timeout_s)[0]:
                raise EngineTimeoutError(f"llama.cpp gave no answer in {self.timeout_s:g} s")
            answer = process.stdout.readline()
            if not answer:
                cause = self._cause() or f"exit status {process.wait()}"
                raise EngineCrashError(f"llama.cpp aborted: {cause}")
        except BaseException:  # Ctrl-C too: a late answer must not go to the next call
            self.close()
            raise
        if answer.startswith(b"-"):
            parts = [json.loads(answer[1:]), self._cause()]
            raise RefusedError(": ".join(filter(None, parts)))
        return answer[1:]

    def _cause(self) -> str:
        """The line of the worker's log that best says what went wrong."""
        log = os.pread(self._log.fileno(), 2**16, 0).decode(errors="replace")
        chatter = r".*(using config file: |ignoring option '.*not supported by this program).*"
        return with_users_path(_first_error(re.sub(chatter, "", log)))


def _first_error(log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    telling = [line for line in lines if re.search(r"error|assert|\.cp*:\d+:", line, re.IGNORECASE)]
    line = (telling or lines or [""])[0]
    return re.sub(r"^(\S+\.cp*:\d+: |\w+_\w+: |error: )+", "", line)
