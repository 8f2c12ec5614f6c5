"""A command says that it takes gigabytes or many minutes before it starts, or refuses."""

import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from fitcheck import BadInputError, Card
from fitcheck.base import needs
from fitcheck.base.units import GIB, MIB
from fitcheck.cli import build_app
from fitcheck.engine.pool import Pool
from fitcheck.evidence.validate import scores
from fitcheck.evidence.validate.tables import PUBLISHED, read_tables
from fitcheck.evidence.verify import architectures
from fitcheck.evidence.verify.shapes import MTP_FAMILY, small_spec
from fitcheck.fit.rig import Machine, Rig
from fitcheck.flags.command_line import CommandLine
from fitcheck.models import builtin_spec, weights
from fitcheck.models.skeletons import skeleton
from fitcheck.timing.arms import make_arm, open_timed
from fitcheck.timing.results import Method
from fitcheck.timing.timer import Timer, saved_chats_bytes
from tests.builds import stock_build

TINY = "tinyllama-1.1b-q4_k_m"
SMALL_CARD = f"{TINY} -c 2048 -fitt 0 --vram 500MiB"
WEIGHTS = "636 MiB for generated weights"
TEST_MODELS = "1.2 GiB for llama.cpp's test models"
WRITES = {
    f"bench {SMALL_CARD} --arm ffn,layers": WEIGHTS,
    f"bench {SMALL_CARD} --view memory": WEIGHTS,
    f"cost {TINY} -c 2048 --quick": WEIGHTS,
    f"tune {SMALL_CARD}": WEIGHTS,
    f"report --out review --quick {SMALL_CARD}": WEIGHTS,
    "calibrate --host-only": "1.6 GiB for a generated model",
    "calibrate --types": "438 MiB for a generated model",
    "verify architectures": TEST_MODELS,
    "verify lending": TEST_MODELS,
    "verify lending --seed 14": TEST_MODELS,
}
DURATIONS = {
    f"bench {SMALL_CARD} --arm ffn,layers": "llama-server 6 times, with chats of up to 1,792 tok",
    f"bench {SMALL_CARD} --arm ffn,layers --one-start": "llama-server 2 times",
    f"cost {TINY} -c 2048 --quick": "takes many minutes",
    f"tune {SMALL_CARD}": "35 to 50 starts",
    f"headroom {SMALL_CARD}": "llama-server about 8 times",
    f"report --out review --skip cost {SMALL_CARD}": "runs bench, then matrix",
    "calibrate --host-only": "about 2 minutes",
    "calibrate --types": "several minutes",
    "verify": "about 25 minutes",
    "verify generated": "about 3 minutes",
    "matrix": "about 2 minutes",
    "study": "about 4 minutes",
}


class Started(BaseException):
    pass


@pytest.fixture
def run(monkeypatch, tmp_path, caplog):
    """What a command says, with an empty cache, up to its first long or large piece of work."""

    def start(*_, **__):
        raise Started

    def run(command, free_bytes=100 * GIB):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
        words = command.split()
        with pytest.raises(Started):
            build_app(words[:1])(args=words, standalone_mode=False)
        return "\n".join(caplog.messages)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FITCHECK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        "fitcheck.evidence.verify.lending._architectures", architectures.tiny_models
    )
    monkeypatch.setattr("fitcheck.cli.calibrate.is_busy", lambda: False)
    monkeypatch.setattr("fitcheck.cli.exec.become", start)
    for owner, name in [
        (weights, "write_skeleton"),
        (Timer, "_chat"),
        (Pool, "start"),
        (architectures, "output_of"),
        (scores, "replay"),
    ]:
        monkeypatch.setattr(owner, name, start)
    return run


@pytest.mark.parametrize("command", dict.fromkeys([*WRITES, *DURATIONS]))
def test_the_disk_and_the_time_come_before_the_work(run, tmp_path, command):
    said = run(command)
    assert DURATIONS.get(command, "") in said
    if command in WRITES:
        assert f"In {tmp_path / 'cache'}, this takes {WRITES[command]}" in said


@pytest.mark.parametrize("command", WRITES)
def test_a_disk_without_room_is_refused_before_the_work(run, command):
    with pytest.raises(BadInputError, match=f"{WRITES[command]}.* 400 MiB free.*FITCHECK_CACHE"):
        run(command, free_bytes=400 * MIB)


def test_headroom_needs_weights_only_on_a_real_card(run, monkeypatch):
    assert "weights" not in run(f"headroom {SMALL_CARD}", free_bytes=0)
    monkeypatch.setattr("fitcheck.commands.headroom.label_of", lambda _: "measured")
    assert WEIGHTS in run(f"headroom {SMALL_CARD}")


def test_weights_in_the_cache_need_no_room_and_no_word(run):
    weights.file_for(builtin_spec(TINY), "generated", lambda path: path.touch())
    said = run(f"bench {SMALL_CARD} --arm ffn", free_bytes=0)
    assert "3 times" in said and "MiB" not in said


def test_the_chats_that_a_real_card_saves_count_with_the_weights(run, tmp_path):
    build = stock_build(tmp_path / "build", [Card(500 * MIB, idle=True)])
    command = f"bench {TINY} -c 2048 -fitt 0 --arm ffn --llama-bin {build}"
    assert re.search(f"{WEIGHTS}.* and 23 MiB for saved chats", run(command))
    with pytest.raises(BadInputError, match="saved chats"):
        run(command, free_bytes=650 * MIB)


@pytest.mark.parametrize(
    "command",
    [
        "verify unchanged",
        "verify lending --seed 7",
        "validate --leave-out",
        f"matrix {TINY}",
        f"study {TINY}",
        "exec llama-fit-params -m llama-3.3-70b-q4_k_m",
        f"exec llama-server -m {TINY}",
    ],
)
def test_quick_and_small_work_says_nothing_and_writes_little(run, tmp_path, command):
    assert run(command, free_bytes=0) == ""
    assert sum(path.stat().st_blocks * 512 for path in tmp_path.rglob("*")) < 32 * MIB


def test_validate_speaks_of_many_tables(run, tmp_path):
    copies = [shutil.copy(PUBLISHED, tmp_path / f"{n}.json") for n in range(5)]
    assert len(read_tables(copies)) > 50
    assert "minutes of CPU time" in run(f"validate --leave-out {' '.join(map(str, copies))}")


def test_a_header_takes_its_whole_length_where_files_have_no_holes(run, monkeypatch):
    monkeypatch.setattr(needs, "_allocated_bytes", lambda path: path.stat().st_size)
    command = "exec llama-fit-params -m qwen3.8-27b-ud-q4_k_m"
    with pytest.raises(BadInputError, match="no sparse files"):
        run(command, free_bytes=15 * GIB)
    assert "15.3 GiB for qwen3.8-27b-ud-q4_k_m.gguf" in run(command)


def test_it_is_said_on_stderr_while_no_weights_are_written(tmp_path):
    command = [sys.executable, "-m", "fitcheck", "bench", *SMALL_CARD.split(), "--arm", "ffn"]
    env = {**os.environ, "FITCHECK_CACHE": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env, cwd=tmp_path) as run:
        said = next((line for line in run.stderr if "generat" in line), "")
        run.terminate()
    assert WEIGHTS in said


def test_the_size_of_the_weights_is_that_of_their_file(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("FITCHECK_CACHE", str(tmp_path))
    spec = small_spec(n_layers=2)
    expected_bytes = weights.unwritten_bytes(spec)
    assert weights.generated(engine, spec).stat().st_size == pytest.approx(expected_bytes, rel=0.01)
    assert weights.unwritten_bytes(spec) == 0


@pytest.mark.parametrize("family", [TINY, MTP_FAMILY])
def test_the_size_of_the_saved_chats_is_that_of_their_files(tmp_path, family):
    model = skeleton(small_spec(family), vocabulary=True)
    line, method = CommandLine.parse([str(model), "-c", "2048", "-t", "1"]), Method(1, 1, 64)
    with open_timed(Rig.of(Machine(vram="8GB")), line) as request:
        arm, _ = make_arm("", request, [64, 600, 1500])
        expected_bytes = saved_chats_bytes(request, [arm], method)
        Timer(request, model, method, tmp_path).run([arm])
    written_bytes = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert expected_bytes == pytest.approx(written_bytes, rel=0.05)


@pytest.mark.slow
def test_the_size_of_the_test_models_is_that_of_their_files():
    written_bytes = sum(path.stat().st_size for path in architectures.tiny_models())
    assert written_bytes == pytest.approx(architectures.ALL_MODELS_BYTES, rel=0.02)
