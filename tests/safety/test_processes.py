"""Nothing outlives fitcheck, and fitcheck ends only when it is meant to."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from fitcheck import Card, Engine
from fitcheck.base.units import GIB, MIB
from fitcheck.evidence.verify.shapes import cut_model
from fitcheck.programs import children
from fitcheck.programs.children import output_of, started
from tests.builds import stock_build
from tests.flow import wait_until

FITCHECK = [sys.executable, "-P", "-m", "fitcheck"]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def kill_and_see_all_end(process):
    family = psutil.Process(process.pid).children(recursive=True)
    assert family
    process.kill()
    wait_until(lambda: not any(map(is_alive, family)))


def bench_words(tmp_path, serving):
    build = stock_build(tmp_path / "bin", [Card(100 * MIB, idle=True)], serving)
    model = cut_model("tinyllama-1.1b-q4_k_m", 2, vocabulary=True)
    flags = ("-c", "1024", "-fitt", "0", "-t", "1", "--arm", "ffn", "--at", "0")
    return ["bench", model, *flags, "--llama-bin", build, "--out", tmp_path / "out.json"]


def test_a_second_run_is_refused_until_the_first_is_killed_with_all_it_started(cli, tmp_path):
    # `timeout` leaves the script's process group, and the subshell orphans its `sleep`.
    serving = f"(sleep 999 & echo $! > '{tmp_path}/orphan'); timeout 999 sleep 999; exit"
    words = bench_words(tmp_path, serving)
    with running([*FITCHECK, *words], stderr=subprocess.DEVNULL) as first:
        wait_until(lambda: (tmp_path / "orphan").exists() or first.poll() is not None)
        saved = (tmp_path / "out.json").read_bytes()
        (tmp_path / "link.json").symlink_to("out.json")

        second = cli(*words[:-1], tmp_path / "link.json")

        assert (second.returncode, len(second.stderr.splitlines())) == (2, 1)
        assert f"process {first.pid}, since" in second.stderr
        assert (tmp_path / "out.json").read_bytes() == saved
        orphan = psutil.Process(int((tmp_path / "orphan").read_text()))
        kill_and_see_all_end(first)
        wait_until(lambda: not is_alive(orphan))


def test_a_worker_ends_with_its_parent_in_the_middle_of_a_call(tmp_path):
    os.mkfifo(tmp_path / "model")
    script = "import sys, fitcheck; fitcheck.Engine().read_header(sys.argv[1])"
    with (
        running([sys.executable, "-P", "-c", script, tmp_path / "model"]) as parent,
        (tmp_path / "model").open("wb"),  # returns once the worker is reading, which it never ends
    ):
        kill_and_see_all_end(parent)


def test_children_outlive_the_thread_that_started_them():
    with Engine([Card(GIB)]) as engine, ExitStack() as stack:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(engine.devices).result()
            child = thread.submit(stack.enter_context, started(["sleep", "999"])).result()
        worker = engine._worker.process
        assert engine.devices()[0].free_bytes == GIB
        assert (engine._worker.process, child.poll()) == (worker, None)
    assert child.returncode == -signal.SIGKILL


def test_a_signal_during_the_killing_leaves_nothing_running(monkeypatch):
    monkeypatch.setattr(children, "_family", lambda _: sys.exit(129))  # a second hangup
    with pytest.raises(SystemExit), started(["sleep", "60"]) as child:
        pass
    assert child.returncode == -signal.SIGKILL


def test_what_a_script_starts_during_the_killing_ends_too(monkeypatch):
    with started(["sh", "-c", "sleep 999 & echo $!; wait"], stdout=subprocess.PIPE) as script:
        late = psutil.Process(int(script.stdout.readline()))
        listed = children._family(os.getpgid(script.pid)) - {late}
        monkeypatch.setattr(children, "_family", lambda _: listed)
    wait_until(lambda: not is_alive(late))


def test_a_program_that_prints_without_end_does_not_fill_the_ram():
    with pytest.raises(OSError, match="without end"):
        output_of(["yes"], timeout_s=10)
    with pytest.raises(subprocess.TimeoutExpired):
        output_of(["sleep", "60"], timeout_s=0.1)
    assert output_of(["sh", "-c", "echo a; sleep 0.3; echo b"]).stdout == "a\nb\n"


def test_under_nohup_a_hangup_ends_nothing(tmp_path):
    words = bench_words(tmp_path, '"$server" "$@"')
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "process_group": 0}
    with running(["nohup", *FITCHECK, *words, "--tokens", "1"], **options) as run:
        wait_until(lambda: (tmp_path / "bin" / "starts").exists() or run.poll() is not None)
        os.killpg(run.pid, signal.SIGHUP)
        errors = run.communicate()[1]
    assert run.returncode == 0, errors


@pytest.mark.parametrize("words", [["models"], ["models", "--json"], ["--version"]])
def test_a_closed_pipe_is_no_verdict(words):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*FITCHECK, *words], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


def test_closed_streams_change_no_status():
    assert (
        subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "-", *FITCHECK, "--version"]).returncode == 0
    )


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="there is no /dev/full")
def test_output_to_a_full_disk_is_one_line():
    done = subprocess.run(["sh", "-c", '"$@" >/dev/full', "-", *FITCHECK, "--version"], stderr=-1)
    assert (done.returncode, done.stderr) == (2, b"fitcheck: [Errno 28] No space left on device\n")
