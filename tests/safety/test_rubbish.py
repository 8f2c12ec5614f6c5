"""Whatever a user's llama-server answers, the result is one line."""

import json
import shlex
import sys

import pytest

from fitcheck import Card
from fitcheck.base.units import MIB
from fitcheck.evidence.verify.shapes import cut_model
from fitcheck.programs import server as server_module
from fitcheck.programs.server import ServerError, serve
from fitcheck.timing.results import Method
from fitcheck.timing.timer import Timer, _Chat
from tests.builds import stock_build

# Sends the file `health` or `answer` as it is, and closes.
_SERVER = """
import pathlib, socket, sys
listener = socket.create_server(("127.0.0.1", int(sys.argv[-1])))
while True:
    with listener.accept()[0] as peer:
        name = "health" if peer.recv(65536).startswith(b"GET") else "answer"
        try:
            peer.sendall(pathlib.Path(__file__).with_name(name).read_bytes())
            peer.shutdown(socket.SHUT_WR)
            while peer.recv(65536):
                pass
        except OSError:
            pass
"""
OK = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"


def reply(**changes):
    timings = {"prompt_n": 8, "prompt_ms": 4.0, "predicted_n": 3, "predicted_ms": 5.0} | changes
    return json.dumps({"tokens": [1, 2, 3], "timings": timings}).encode()


BODIES = [
    *(b"", b"<html>\n\x1b[2J" * 999, b"\xff\xfe", b"null", b"[]", b"{}", b"[" * 9999, b"x" * MIB),
    *(b'{"timings": 3}', b'{"timings": {}}', b'{"error": {"message": "no"}}', reply()[:-5]),
    *(reply(prompt_n=0), reply(prompt_ms=0), reply(predicted_n=1), reply(predicted_n="3")),
    *(reply(predicted_ms=-1), reply(predicted_ms=None), reply(predicted_ms=float("nan"))),
    *(reply(predicted_ms=1e-9), reply(predicted_ms=1e308), reply(draft_n_accepted=-5)),
]
NOT_HTTP = [
    b"SSH-2.0\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\nplain",
    b"HTTP/1.1 302 Found\r\nLocation: /elsewhere\r\n\r\n",
    b"HTTP/1.1 404 Not Found\r\n\r\n" + b"<p>\n" * 999,
]


@pytest.fixture
def build(tmp_path):
    (tmp_path / "server.py").write_text(_SERVER)
    (tmp_path / "health").write_bytes(OK)
    serving = shlex.join([sys.executable, "-S", str(tmp_path / "server.py")])
    return stock_build(tmp_path, [Card(100 * MIB, idle=True)], f'{serving} "$@"')


@pytest.mark.parametrize("speculates", [False, True])
def test_only_true_timings_become_a_sample(build, monkeypatch, speculates):
    def sample(answer):
        (build / "answer").write_bytes(answer)
        return Timer(None, None, Method(1, 2, 8))._sample(_Chat(server, None, speculates), 8, 0)

    monkeypatch.setattr(server_module, "_LONGEST_ANSWER_BYTES", MIB // 2)
    front = OK + b"data: " * speculates
    with serve([], bin_dir=build) as server:
        assert sample(front + reply()).round_ms == 2.5
        for answer in [*(front + body for body in BODIES), *NOT_HTTP]:
            with pytest.raises(ServerError) as caught:
                sample(answer)
            assert str(caught.value).isprintable() and len(str(caught.value)) < 500


@pytest.mark.parametrize("answer", NOT_HTTP, ids=lambda answer: answer[:12].decode().strip())
def test_rubbish_while_loading_is_not_waited_out(build, answer):
    (build / "health").write_bytes(answer)
    with pytest.raises(ServerError, match="answer"), serve([], bin_dir=build, timeout_s=60):
        pass


@pytest.mark.parametrize("cause", ["error", "out of memory"])
def test_rubbish_in_its_log_is_short_and_plain(tmp_path, cause):
    (tmp_path / "log").write_bytes(b"\x1b[31m%b \x1b[2J" % cause.encode() + b"\0\xff" * 9999)
    build = stock_build(tmp_path, [Card(100 * MIB)], f"cat '{tmp_path}/log'")
    with pytest.raises(ServerError, match=f": {cause}") as caught, serve([], bin_dir=build):
        pass
    assert str(caught.value).isprintable() and len(str(caught.value)) < 1100


def test_the_command_ends_in_one_line(cli, build):
    (build / "answer").write_bytes(OK + b"<html>")
    model = cut_model("tinyllama-1.1b-q4_k_m", 2)
    done = cli("bench", model, "-fitt", "0", "--arm", "ffn", "--llama-bin", build, cwd=build)
    announcement, line = [line for line in done.stderr.splitlines() if not line.startswith("[")]
    assert announcement.startswith("This starts llama-server")
    assert (done.returncode, "not llama-server's" in line) == (2, True)
