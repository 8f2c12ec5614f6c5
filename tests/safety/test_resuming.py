"""A saved run takes more passes, and only its own request."""

import json
import shutil

import pytest

from fitcheck import BadInputError
from fitcheck.base.console import silent
from fitcheck.base.turn import Turn
from fitcheck.commands.bench import bench
from fitcheck.commands.cost import cost
from fitcheck.commands.tune import sweeps
from fitcheck.commands.tune.tuner import arms_of, tune, verdict
from fitcheck.evidence.verify.shapes import cut_model
from fitcheck.fit.rig import Machine, Rig
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.resolve import resolve
from fitcheck.timing import campaign
from fitcheck.timing.arms import open_timed
from fitcheck.timing.campaign import Question
from fitcheck.timing.request_words import identity
from fitcheck.timing.results import Sample, load
from fitcheck.timing.timer import Timer
from tests.flow import FIXTURES

RIG = Rig.of(Machine(vram="150MiB"))


@pytest.fixture
def started(monkeypatch):
    """The turns taken. Two threads are the faster, until the fourth pass."""

    def time(_, arm, pass_index):
        turns.append((arm.name, pass_index))
        is_fast = arm.setting and arm.setting.threads == 2 and pass_index < 3
        return [Sample(pass_index, depth, 1 if is_fast else 9, 1) for depth in arm.depths]

    turns = []
    monkeypatch.setattr(Timer, "time", time)
    return turns


def line(flags=""):
    model = cut_model("tinyllama-1.1b-q4_k_m", 4)
    return resolve([str(model), *f"-c 1024 -fitt 0 -t 1 {flags}".split()], {})


@pytest.mark.parametrize(("kind", "measure"), [("depth", bench), ("cost", cost)])
def test_more_passes_are_added_and_fewer_lose_nothing(started, tmp_path, kind, measure):
    def run(passes):
        started.clear()
        question = Question(kind, ["ffn"], passes=passes, quick=True, out=tmp_path / "out.json")
        return measure(question, RIG, line(), silent)

    run(3)
    longer = run(5)
    assert {pass_index for _, pass_index in started} == {3, 4}
    assert all(len(arm.samples) == 5 * len(arm.depths) for arm in longer.arms)
    assert run(3) == longer == load(tmp_path / "out.json")
    assert (longer.method.passes, started) == (5, [])


def test_more_passes_that_change_a_winner_redo_the_later_sweeps(started, tmp_path, monkeypatch):
    monkeypatch.setattr(sweeps, "thread_counts", lambda: [2])
    monkeypatch.setattr(sweeps, "_EXTRA_LAYERS", [0])
    with open_timed(RIG, line()) as request:

        def run(passes):
            question = Question("tune", passes=passes, out=tmp_path / "out.json")
            return tune(question, Turn(256), request, None, silent)[0]

        assert verdict(run(3)) == "faster"
        results = run(4)
    assert verdict(results) == "unchanged"
    assert {arm.setting.threads for arm in arms_of(results, "ubatch")} == {1}
    assert started.count(("-t 2", 0)) == 1
    assert all(len(arm.samples) == 4 for arm in results.arms if arm.depths)


def test_swapped_values_or_another_config_are_another_run(started, tmp_path, users_file):
    def run(flags):
        question = Question("depth", ["ffn"], quick=True, out=tmp_path / "out.json")
        return bench(question, RIG, line(flags), silent)

    users_file.write_text("np = 2\n")
    (arm,) = run("-ctk q8_0 -ctv f16").arms
    assert arm.context == 512 and "-np 2" in " ".join(arm.args)
    assert run("-ctv f16 --alias new -ctk q8_0").arms == [arm]
    with pytest.raises(BadInputError, match="another request"):
        run("-ctk f16 -ctv q8_0")
    users_file.unlink()
    with pytest.raises(BadInputError, match=r"another config\.ini"):
        run("-ctk q8_0 -ctv f16")


def test_the_order_of_one_options_repeats_counts():
    first, second = ["-ot", "up=CPU"], ["--override-tensor", "ffn=CUDA0"]
    assert identity([*first, "-t", "1", *second], []) == identity(["-t", "1", *first, *second], [])
    assert identity([*first, *second], []) != identity([*second, *first], [])


@pytest.mark.parametrize(
    "asked",
    [("depth", ["mine=-c 17M"]), ("depth", ["mine=-np 257"]), ("context", ["ffn"], [17 * 2**20])],
)
def test_arms_and_sizes_have_a_requests_limits(started, tmp_path, asked):
    with pytest.raises(BadInputError, match="past the limit"):
        bench(Question(*asked, out=tmp_path / "out.json"), RIG, line(), silent)


def test_a_run_of_the_last_release_resumes_and_loses_its_secret(started, tmp_path, monkeypatch):
    out = shutil.copy(FIXTURES / "results_format_1.json", tmp_path / "out.json")
    old = json.loads(out.read_text())
    for words in (old["request"], *(arm["args"] for arm in old["arms"])):
        words[:0] = ["--hf-token", "hf_marked", "--temp", "0.7"]
    out.write_text(json.dumps(old))
    machine = load(out).machine
    monkeypatch.setattr(campaign, "machine_of", lambda _: machine)
    monkeypatch.setattr(campaign, "weights_file", lambda *_: None)
    monkeypatch.setattr(campaign, "require_ram", lambda _: None)
    question = Question("depth", ["ffn", "layers"], [0, 2048, 8192, 32768], 4, 16, out=out)
    words = [old["model"], "-c", "32k", "--hf-token", "hf_marked", "--temp", "0.7"]

    bench(question, Rig.of(Machine(vram="7500MiB")), CommandLine.parse(words), silent)

    assert started == [("layers", 3), ("ffn", 3)]
    assert "marked" not in out.read_text()
