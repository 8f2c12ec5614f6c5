"""The Python API gives what the commands give."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

import fitcheck
from fitcheck import BadInputError, Machine
from fitcheck.evidence.verify.shapes import cut_model
from fitcheck.formats import EXPORTS

FLAGS = ["-c", "2k", "-fitt", "0"]
MACHINE = Machine(vram="170MiB", gpu="RTX 3060", threads="4")
OPTIONS = ["--vram", "170MiB", "--gpu", "RTX 3060", "--threads", "4"]


@pytest.fixture(scope="module")
def model():
    return cut_model("tinyllama-1.1b-q4_k_m", 4)


def test_forecast_is_the_json_of_plan(cli, model):
    plan = fitcheck.forecast(model, FLAGS, machine=MACHINE, depth=1024)
    assert isinstance(plan, fitcheck.PredictedPlan)
    assert isinstance(plan, fitcheck.Plan)
    assert plan.cpu_weights_mib > 0
    shown = cli("plan", model, *FLAGS, *OPTIONS, "--depth", "1k", "--json").stdout
    assert json.loads(plan.to_json()) == json.loads(shown)


def test_a_pasted_command_is_diagnosed_and_leaves_no_variable(model):
    before = dict(os.environ)
    pasted = f"CUDA_VISIBLE_DEVICES=0 LLAMA_ARG_UBATCH=256 llama-server -m {model} -c 2k -ngl 99"
    plan = fitcheck.forecast(None, pasted, machine=Machine(vram="150MiB"))
    assert plan.verdict == "does not fit"
    assert plan.diagnosis.problems[0].kind == "over-budget"
    assert "256" in plan.args
    assert dict(os.environ) == before


@pytest.mark.parametrize("vram", ["8GB", [fitcheck.Card(2**33)]])
def test_plan_reads_a_pasted_command_as_forecast_does(model, vram):
    pasted = f"LLAMA_ARG_CTX_SIZE=1k llama-server \\\n -m {model} > log"
    plan = fitcheck.plan(None, pasted, vram=vram)
    assert plan.context == 1024
    assert plan.args == fitcheck.forecast(None, pasted, machine=Machine(vram="8GB")).args


def test_two_threads_each_get_their_own_variables(model):
    def cache_mib(cache_type):
        pasted = f"LLAMA_ARG_CACHE_TYPE_K={cache_type} llama-server -m {model} -c 2k -fitt 0"
        return fitcheck.forecast(None, pasted, machine=Machine(vram="900MiB")).devices[0].cache_mib

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(cache_mib, ["f16", "f32"] * 2)) == [8, 12] * 2


def test_threads_that_share_a_worker_each_get_their_own_cards(engine):
    def free_bytes(size_bytes):
        return engine.on([fitcheck.Card(size_bytes)]).devices()[0].free_bytes

    sizes_bytes = [2**20 * n for n in range(1, 21)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(free_bytes, sizes_bytes)) == sizes_bytes


def test_a_launcher_is_read(model, tmp_path):
    path = tmp_path / "models.ini"
    path.write_text(f"[*]\nmodel = {model}\n[short]\nc = 512\n[long]\nc = 2048\n")
    assert sorted(fitcheck.launcher_names(path)) == ["long", "short"]
    assert fitcheck.forecast("long", launcher=path, machine=Machine(vram="2GB")).context == 2048
    written = fitcheck.export("short", "-c 1k", launcher=path, to="preset", machine=MACHINE)
    assert "[short]" in written.text and "= 1024" in written.text
    with pytest.raises(BadInputError, match="has 2 models; name one"):
        fitcheck.forecast(None, launcher=path, machine=MACHINE)


@pytest.mark.parametrize(
    "flags", ["--kv-lend off", "--kv-lend on", "--fit-order weights", "-fitc 512", "--temp 0.6"]
)
def test_the_printed_command_keeps_each_flag_that_was_given(model, flags):
    written = fitcheck.export(model, [*FLAGS, *flags.split()], to="llama-server", machine=MACHINE)
    assert f" {flags} " in written.text


def test_each_note_has_a_kind(model):
    plan = fitcheck.forecast(model, "-c 2k --no-mmap", machine=Machine(gpu="RTX 3060"))
    kinds = dict(zip(plan.notes, plan.note_kinds, strict=True))
    assert [kind for note, kind in kinds.items() if "--no-mmap" in note] == ["input"]
    assert {kind for note, kind in kinds.items() if note.startswith("--gpu")} == {"machine"}


@pytest.mark.parametrize("to", EXPORTS)
def test_export_is_the_output_of_plan(cli, model, to):
    exported = fitcheck.export(model, "-c 2k -fitt 0", to=to, machine=MACHINE)
    assert str(model.name) in exported.text
    assert f"{exported.text}\n" == cli("plan", model, *FLAGS, *OPTIONS, "--to", to).stdout


def test_advise_is_the_json_of_advise(cli, model):
    advice = fitcheck.advise(model, FLAGS, machine=MACHINE, min_tps=5, turn=(512, 64))
    assert advice.best is not None
    shown = cli("advise", model, *FLAGS, *OPTIONS, "--min-tps", "5", "--turn", "512,64", "--json")
    assert json.loads(msgspec.json.encode(advice)) == json.loads(shown.stdout)


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (fitcheck.forecast, {"depth": -1}, "negative"),
        (fitcheck.forecast, {"machine": Machine(vram=16)}, "ambiguous"),
        (fitcheck.export, {"to": "ollama"}, "none of"),
        (fitcheck.advise, {"min_tps": float("nan")}, "not a speed"),
        (fitcheck.advise, {"turn": (0, 64)}, "at least one token"),
    ],
)
def test_bad_input(model, function, options, cause):
    with pytest.raises(BadInputError, match=cause):
        function(model, FLAGS, **{"machine": MACHINE, **options})


def test_a_further_engine_has_the_same_variables(model):
    args = ["-m", str(model), "-c", "2048", "-ngl", "all", "-ot", "ffn_up=CPU"]
    variables = {"GGML_CUDA_ENABLE_UNIFIED_MEMORY": "1"}
    with fitcheck.Engine([fitcheck.Card(2**30)], variables=variables).another() as second:
        assert second.lending(args).obstacle_kind == "system-memory"


def test_a_launchs_backend_variables_reach_the_engine(model):
    pasted = f"llama-server -m {model} -c 2k -fitt 0"
    assert fitcheck.forecast(None, pasted, machine=MACHINE).lending
    in_system_memory = f"GGML_CUDA_ENABLE_UNIFIED_MEMORY=1 {pasted}"
    assert not fitcheck.forecast(None, in_system_memory, machine=MACHINE).lending
