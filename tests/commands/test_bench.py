import functools
import json
import signal
import subprocess
import sys

import psutil
import pytest

from fitcheck import BadInputError, Card
from fitcheck.base.console import silent
from fitcheck.base.units import MIB
from fitcheck.commands.bench import ARM_NAMES, by_depth
from fitcheck.commands.bench import bench as run_bench
from fitcheck.evidence.verify.shapes import projector_skeleton, small_spec
from fitcheck.fit.rig import Machine, Rig
from fitcheck.flags.command_line import CommandLine
from fitcheck.models.skeletons import skeleton
from fitcheck.models.weights import generated
from fitcheck.timing.campaign import Question
from fitcheck.timing.results import Method, load
from tests.builds import starts_of, stock_build
from tests.flow import read_request
from tests.lending.log import LENDING_LINE

CARD_MIB = 100


@pytest.fixture
def words(engine):
    return [str(generated(engine, small_spec())), "-c", "2048", "-fitt", "0", "-t", "1"]


@pytest.fixture
def bench(words, tmp_path):
    def run(kind="depth", more=(), **question):
        asked = Question(kind, quick=True, out=tmp_path / "out.json", **question)
        rig = Rig.of(Machine(vram=f"{CARD_MIB}MiB"))
        return run_bench(asked, rig, CommandLine.parse([*words, *more]), silent)

    return run


def test_every_arm_meets_at_equal_vram(engine):
    engine.use_cards([Card(7500 * MIB)])
    request = read_request(engine, ["llama-3.1-8b-q4_k_m", "-c", "32k", "-np", "1"])
    arms = by_depth(request, ARM_NAMES, [], Method(3, 8, 512))

    largest_step_mib = 270  # a layer with its cache
    assert all(0 <= 7500 - 1024 - arm.vram_mib < largest_step_mib for arm in arms)
    assert [arm.name for arm in arms if arm.cpu_kv_mib] == ["layers"]
    assert all("-fit off" in " ".join(arm.args) for arm in arms)

    by_name = {arm.name: arm for arm in arms}
    ffn, lend, pinned = (by_name[name] for name in ("ffn", "lend", "pinned"))
    assert lend.args == [*ffn.args, "--kv-lend", "on"]
    assert (ffn.lent_mib, lend.lent_mib) == (0, lend.cpu_weights_mib)
    assert set(pinned.args) - set(ffn.args) == {"--load-mode", "none"}
    assert [name for name, arm in by_name.items() if arm.layer_map[-1] == "w"] == ["output-first"]


def test_on_several_cards_the_arm_lend_keeps_the_cache_on_them_and_lends_it(engine):
    request = read_request(engine, ["llama-3.1-8b-q4_k_m", "-c", "32k"], vram="5GiB,5GiB")
    lend, stock = by_depth(request, ["lend", "layers"], [], Method(3, 8, 512))
    assert (lend.cards, lend.slots, lend.fits) == (2, 4, True)
    assert lend.cpu_kv_mib == 0 < stock.cpu_kv_mib
    assert lend.lent_mib > 0.9 * lend.cpu_weights_mib > 0


def test_only_an_arm_that_lends_keeps_the_projector_in_ram(engine):
    words = ["llama-3.1-8b-q4_k_m", "-c", "32k", "--mmproj", str(projector_skeleton(4096))]
    request = read_request(engine, words, vram="7500MiB")
    arms = by_depth(request, ["lend", "pr-ladder", "layers"], [], Method(3, 8, 512))
    assert ["--mmproj-ram" in arm.args for arm in arms] == [True, False, False]
    assert all(arm.has_projector and arm.fits for arm in arms)
    assert arms[0].cpu_weights_mib < arms[1].cpu_weights_mib - 200


def test_only_the_arm_lend_lends(cli, words, tmp_path):
    serving = '"$server" "$@" 2>> "$(dirname "$0")/log"'
    build = stock_build(tmp_path / "bin", [Card(CARD_MIB * MIB, idle=True)], serving, lends=True)
    words += ["--kv-lend", "on"]  # as pasted from a plan
    done = cli("bench", *words, "--llama-bin", build, "--quick", "--out", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    assert [arm.name for arm in load(tmp_path / "out.json").arms] == ["ffn", "layers", "lend"]
    assert (build / "log").read_text().count(LENDING_LINE) == 3


def test_stock_and_the_pr_run_as_an_unpatched_build_does(cli, words, tmp_path):
    serving = 'echo "${GGML_CPU_NO_FEW:-0}" >> "$(dirname "$0")/kernels"; "$server" "$@"'
    build = stock_build(tmp_path / "bin", [Card(CARD_MIB * MIB, idle=True)], serving, lends=True)
    words += ["--arm", "layers,pr-ladder,lend,lend+no-kernel,lend+no-pinning", "--one-start"]
    done = cli("bench", *words, "--llama-bin", build, "--quick", "--out", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    assert (build / "kernels").read_text().split() == ["1", "1", "0", "1", "0"]
    assert ["mmap" in start for start in starts_of(build)] == [True, True, False, False, True]
    assert all(len(arm.samples) == 6 for arm in load(tmp_path / "out.json").arms)
    assert done.stdout.index("an agent's step") < done.stdout.index("generation as")


def test_a_sample_is_cut_short_at_its_time(bench):
    (arm,) = bench(arms=["ffn"], sizes=[0], tokens=200, sample_s=1e-6, one_start=True).arms
    assert [sample.rounds for sample in arm.samples] == [2, 2, 2]


@pytest.mark.parametrize(("name", "cause"), [("ffn+mtp", "no MTP layer"), ("ffn+x", "no-kernel")])
def test_a_suffix_that_does_not_apply_is_refused(bench, name, cause):
    with pytest.raises(BadInputError, match=cause):
        bench(arms=[name])


def test_where_nothing_can_be_lent_the_arm_is_left_out_or_refused(bench, caplog):
    with pytest.raises(BadInputError, match=r"--arm lend: .*-kvu"):
        bench(more=["-np", "2"], arms=["lend"])
    assert [arm.name for arm in bench(more=["-np", "2"]).arms] == ["ffn", "layers"]
    assert "-kvu" in caplog.text


def test_an_arm_that_runs_out_of_memory_is_a_result(bench):
    ours, greedy = bench(arms=["ffn", "greedy=-ngl 99"]).arms
    assert (len(ours.samples), ours.failure) == (6, None)
    assert "out of memory" in greedy.failure


def test_the_context_view_refits_at_each_size(bench):
    results = bench("context", arms=["ffn"], sizes=[1024, 2048])
    small, large = results.arms
    assert (small.context, large.context) == (1024, 2048)
    assert small.cpu_weights_mib < large.cpu_weights_mib
    assert {sample.depth for sample in large.samples} == {2048 - 256}
    assert results.label == "measured, host share"


def test_the_memory_view_loads_for_real(bench):
    arms = bench("memory").arms
    assert [arm.name for arm in arms] == ["ffn", "layers"]
    for arm in arms:
        assert arm.real_memory.allocated_mib == arm.vram_mib
        assert arm.real_memory.same_placement


def test_ctrl_c_loses_nothing_and_the_same_command_resumes(cli, words, tmp_path):
    out = tmp_path / "out.json"
    words = ["bench", *words, "--vram", f"{CARD_MIB}MiB", "--quick", "--out", str(out), "--json"]
    command = [sys.executable, "-P", "-m", "fitcheck", *words]
    # A test run in the background inherits an ignored SIGINT.
    heeding = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heeding) as run:
        next(line for line in run.stderr if line.startswith("[2/9]"))
        run.send_signal(signal.SIGINT)
        assert "resumes" in run.stderr.read()
    kept = [sample for arm in load(out).arms for sample in arm.samples]
    assert 4 <= len(kept) < 18

    done = cli(*words)

    final = [sample for arm in load(out).arms for sample in arm.samples]
    assert len(final) == 18 and set(kept) < set(final)
    assert "figures are kept" in done.stderr
    assert json.loads(done.stdout)["against_stock"][0]["arm"] == "ffn"


def test_another_runs_file_is_not_overwritten(bench, tmp_path):
    bench("memory")
    before = (tmp_path / "out.json").read_bytes()
    with pytest.raises(BadInputError, match="another request"):
        bench("memory", more=["-ub", "256"])
    assert (tmp_path / "out.json").read_bytes() == before


def test_another_model_of_the_same_name_does_not_resume(cli, tmp_path):
    def run(n_layers):
        model = tmp_path / str(n_layers) / "model.gguf"
        model.parent.mkdir()
        model.symlink_to(skeleton(small_spec(n_layers=n_layers)))
        return cli("bench", model, "-fitt", "0", "--view", "map", cwd=tmp_path)

    assert run(2).returncode == 0
    assert "another request" in run(3).stderr


def test_too_little_ram_is_refused_before_anything_runs(bench, tmp_path, monkeypatch):
    short = psutil.virtual_memory()._replace(available=MIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: short)
    with pytest.raises(BadInputError, match="MiB of RAM"):
        bench()
    assert not (tmp_path / "out.json").exists()


def test_a_users_stock_build_gets_fixed_flags(cli, words, tmp_path):
    build = stock_build(tmp_path / "bin", [Card(CARD_MIB * MIB, idle=True)])
    done = cli("bench", *words, "--llama-bin", build, "--quick", "--out", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    assert ["-fit off" in start for start in starts_of(build)] == [True] * 6
    assert "has no --kv-lend" in done.stderr
    assert "tokens/s" not in done.stdout  # its card is idle, so this is still the host's share
