"""A llama-server that we start on loopback, and always stop."""

import json
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import httpx
import psutil

from fitcheck.engine.cards import Card
from fitcheck.engine.flags import SERVING_FLAGS, variables_of
from fitcheck.engine.programs import environment, program_path
from fitcheck.errors import FitcheckError

# How CUDA, HIP, Vulkan, Metal and the simulated card say it; then cuBLAS; then SYCL.
_OUT_OF_MEMORY = re.compile(
    r"out[ _]?of[ _]?(device_?)?memory"
    r"|blas_status_alloc_failed|the resource allocation failed"
    r"|bytes of memory on device",
    re.IGNORECASE,
)
# Information, such as a file's name, and the host's failure to pin memory, which is survived.
_HARMLESS = re.compile(r"^[\d.]+ [ID] |pinned memory")


class ServerError(FitcheckError):
    """The server ended, hung or refused a request."""


class OutOfMemoryError(ServerError):
    """It did so because a card was full."""


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    client: httpx.Client
    log_path: Path

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return self._request(path, body).json()

    def post_streamed(self, path: str, body: dict[str, Any]) -> list[Any]:
        """The events of a streamed answer, once it is complete."""
        lines = self._request(path, body | {"stream": True}).content.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

    def _request(self, path: str, body: dict[str, Any]) -> httpx.Response:
        try:
            response = self.client.post(path, json=body)
        except httpx.TimeoutException:
            raise self._failure("gave no answer in time") from None
        except httpx.TransportError:
            raise self._failure("ended during a request") from None
        if response.is_error:
            raise self._failure(f"refused a request ({response.text})")
        return response

    def wait_until_ready(self, timeout_s: float) -> None:
        deadline_s = time.monotonic() + timeout_s
        while self.process.poll() is None:
            try:
                if self.client.get("/health", timeout=5).is_success:
                    return
            except httpx.TransportError:
                pass
            if time.monotonic() > deadline_s:
                raise self._failure(f"was not ready after {timeout_s:g} s")
            time.sleep(0.05)
        raise self._failure("ended while loading")

    def _failure(self, what: str) -> ServerError:
        lines = self.log().splitlines()
        for line in lines:
            if _OUT_OF_MEMORY.search(line) and not _HARMLESS.search(line):
                return OutOfMemoryError(f"llama-server ran out of memory: {line.strip()}")
        with suppress(subprocess.TimeoutExpired):
            if self.process.wait(timeout=0.5) == -signal.SIGKILL:
                return ServerError("llama-server was killed, as happens when the RAM runs out")
        errors = [line for line in lines if " E " in line or "error" in line] or lines[-1:]
        return ServerError(f"llama-server {what}: {errors[0].strip() if errors else 'no log'}")


@contextmanager
def serve(
    args: Sequence[str],
    cards: Sequence[Card] = (),
    *,
    bin_dir: Path | None = None,
    timeout_s: float = 900,
    variables: Mapping[str, str] = MappingProxyType({}),
) -> Iterator[Server]:
    """Run our llama-server, or the one in `bin_dir`, until the block ends."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = bin_dir / "llama-server" if bin_dir else program_path("llama-server", cards)
    serving = variables_of(SERVING_FLAGS)
    env = {name: value for name, value in environment(cards).items() if name not in serving}
    env |= variables
    if not cards:
        # CUDA hands "out of memory" to the logging thread and aborts. Only the time that a
        # backtrace takes lets that thread write it.
        del env["GGML_NO_BACKTRACE"]
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as log,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=timeout_s, trust_env=False
        ) as client,
        subprocess.Popen(
            [program, *args, "--host", "127.0.0.1", "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=env,
        ) as process,
    ):
        try:
            server = Server(process, client, Path(log.name))
            server.wait_until_ready(timeout_s)
            yield server
        finally:
            _kill_with_children(process)


def _kill_with_children(process: subprocess.Popen[bytes]) -> None:
    """A user's llama-server may be a script around the real one, which holds the card."""
    children = []
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process(process.pid).children(True) if process.poll() is None else []
    process.kill()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    deadline_s = time.monotonic() + 5
    while any(map(_may_hold_a_card, children)) and time.monotonic() < deadline_s:
        time.sleep(0.01)


def _may_hold_a_card(process: psutil.Process) -> bool:
    """An orphan that has ended may wait long to be reaped, above all in a container."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
