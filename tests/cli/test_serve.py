"""`fitcheck serve` as a process. tests/commands/test_serve.py has what it decides."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import openai
import psutil
import pytest

from fitcheck import Card
from fitcheck.base.units import GIB
from fitcheck.evidence.verify.shapes import MTP_FAMILY, cut_model
from tests.builds import stock_build
from tests.flow import wait_until
from tests.lending.log import LENDING_LINE

SERVE = [sys.executable, "-P", "-m", "fitcheck", "serve"]
KEY = "it's a key"


@pytest.fixture
def env(tmp_path):
    """With a config.ini of which the workers get a copy, in `tmp_path`."""
    (tmp_path / "config" / "llama.cpp").mkdir(parents=True)
    (tmp_path / "config" / "llama.cpp" / "config.ini").write_text("[*]\nlog-colors = off\n")
    (tmp_path / "tmp").mkdir()
    folders = {"FITCHECK_CACHE": "cache", "XDG_CONFIG_HOME": "config", "TMPDIR": "tmp"}
    return os.environ | {name: str(tmp_path / folder) for name, folder in folders.items()}


@contextmanager
def running(words, env, log):
    with (
        log.open("w") as file,
        subprocess.Popen(
            [*SERVE, *map(str, words)],
            env=env,
            stdout=subprocess.PIPE,
            stderr=file,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def left_of(process):
    left = []
    for each in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(each.pid) == process.pid and each.status() != psutil.STATUS_ZOMBIE:
                left.append(each)
    return left


def test_smollm2_answers_with_lending_from_the_process_that_was_started(
    smollm2_model, env, tmp_path, cli
):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    typed_path = os.path.relpath(smollm2_model)
    words = [typed_path, "--vram", "160MiB", "-fitt", "0", "-c", "1k", "--threads", "2"]
    words += ["--port", port, "--api-key", KEY]
    log = tmp_path / "log"
    with running(words, env, log) as process, httpx.Client(trust_env=False) as http:
        wait_until(lambda: "listening on" in log.read_text(), process)
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, http_client=http
        )
        question = {"role": "user", "content": "What is the capital of France?"}
        reply = client.chat.completions.create(
            model="any", messages=[question], temperature=0, max_tokens=12
        )
        assert [each.id for each in client.models.list()] == [typed_path]
        assert "Paris" in reply.choices[0].message.content
        server = psutil.Process(process.pid)
        assert (server.name(), server.children()) == ("llama-server", [])
        printed = cli("serve", *words, "--dry-run", env=env).stdout
        assert shlex.split(printed)[-len(server.cmdline()) :] == server.cmdline()
        process.terminate()
        assert (process.wait(), process.stdout.read(), left_of(process)) == (0, b"", [])
    assert LENDING_LINE in log.read_text()
    assert f"listening on http://127.0.0.1:{port}" in log.read_text()
    assert KEY not in log.read_text()
    assert list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.parametrize("delay_s", [0, 0.5])
@pytest.mark.parametrize("how", ["ctrl-c", "terminate"])
def test_a_signal_during_planning_ends_everything(env, tmp_path, how, delay_s):
    words = [cut_model(MTP_FAMILY, 64), "--vram", "15500MiB", "-c", "60k", "--dry-run"]
    with running(words, env, tmp_path / "log") as process:
        wait_until(psutil.Process(process.pid).children, process)
        time.sleep(delay_s)
        if how == "ctrl-c":
            os.killpg(process.pid, number := signal.SIGINT)
        else:
            process.send_signal(number := signal.SIGTERM)
        assert (process.wait(), process.stdout.read()) == (-number, b"")
        wait_until(lambda: not left_of(process))  # a worker that is only starting ends by itself
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_signal_whose_exception_is_lost_still_keeps_the_server_from_starting():
    program = """
import signal
from fitcheck.programs import handover
handover.unwind_on_signals()
try:
    signal.raise_signal(signal.SIGTERM)
except SystemExit:
    handover.become("/bin/true", [])
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGTERM


def test_the_server_gets_the_signals_of_a_direct_start_and_gives_the_exit_code(cli, env, tmp_path):
    script = "grep -E '^Sig(Blk|Ign)' /proc/self/status; exit 7"
    folder = stock_build(tmp_path / "build", [Card(GIB)], serving=script)
    direct = subprocess.run([folder / "llama-server"], capture_output=True, text=True)
    model = cut_model("tinyllama-1.1b-q4_k_m", 2)
    done = cli("serve", model, "-fitt", "0", "--llama-bin", folder, env=env)
    assert "SigIgn" in direct.stdout
    assert (done.returncode, done.stdout) == (7, direct.stdout)


def test_the_printed_command_runs_and_a_second_start_imports_no_search(cli, env):
    words = [cut_model("tinyllama-1.1b-q4_k_m", 2), "--vram", "1", "GB", "-fitt", "0", "--dry-run"]
    env |= {"PYTHONPROFILEIMPORTTIME": "1"}
    first, again = (cli("serve", *words, env=env) for _ in range(2))
    heavy = re.compile(r"(?m)\| +(fitcheck\.changes|fitcheck\.api|numpy|httpx)$")
    assert heavy.search(first.stderr) and not heavy.search(again.stderr)
    assert first.stdout == again.stdout
    listing = f"{again.stdout.strip()} --list-devices"
    assert "SIM0" in subprocess.run(listing, shell=True, capture_output=True, text=True).stdout


def test_a_quant_that_is_only_planned_is_refused(cli):
    done = cli("serve", "model.gguf", "--quant", "IQ4_XS")
    assert (done.returncode, done.stdout) == (2, "")
    assert "--quant does not apply" in done.stderr


def test_a_number_that_would_be_misread_is_one_line_and_starts_nothing(cli):
    done = cli("serve", "model.gguf", "-c", "60kb")
    message = "fitcheck: -c: '60kb' is not a whole number; write it like 4096 or 64k\n"
    assert (done.returncode, done.stdout, done.stderr) == (2, "", message)


@pytest.mark.parametrize("flags", ["--threads 2 -t 1", "--threads=2 -t 1", "-t 2 --threads 1"])
def test_the_last_count_of_threads_wins(cli, flags):
    assert cli("serve", *flags.split(), "--dry-run").stdout.split()[-1] == "1"


def test_the_help_leads_to_serve_and_to_the_version(cli):
    text = cli("--help").stdout
    assert "Start with `fitcheck serve MODEL`" in text and "--version" in text
