import dataclasses
import json

import pytest
from typer.testing import CliRunner

from fitcheck import BadInputError, Card
from fitcheck.base.units import MIB
from fitcheck.cli import build_app
from fitcheck.engine.cards import backend_setting
from fitcheck.engine.installed import lib_dir
from fitcheck.evidence.verify.shapes import cut_model
from fitcheck.fit.rig import Machine
from tests.builds import starts_of, stock_build

COMMANDS = {
    **{name: [] for name in ("plan", "advise", "bench", "cost", "tune", "headroom", "serve")},
    **{"calibrate": [], "matrix": [], "report": ["--out", "out"], "exec": ["llama-server"]},
}
OPTIONS = [f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(Machine)]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_option_is_in_the_help_or_refused_with_a_reason(name):
    app = build_app([name])
    help_text = CliRunner().invoke(app, [name, "--help"]).output
    assert any(f"  {option} " in help_text for option in OPTIONS)
    for option in OPTIONS:
        if f" {option} " not in help_text.partition("Options:")[2]:
            refusal = CliRunner().invoke(app, [name, option, "1", *COMMANDS[name]]).exception
            assert isinstance(refusal, BadInputError)
            assert str(refusal).startswith(f"{option} does not apply: ")


def test_vram_with_llama_bin_plans_for_that_size_and_runs_that_build(cli, tmp_path):
    folder = stock_build(tmp_path / "build", [Card(2000 * MIB, idle=True)])
    model = cut_model("tinyllama-1.1b-q4_k_m", 2, vocabulary=True)
    words = (model, "-c", "1k", "-t", "1", "-fitt", "0", "--vram", "150MiB", "--llama-bin", folder)
    plan = json.loads(cli("plan", *words, "-np", "1", "--json").stdout)
    timing = ("--arm", "ffn", "--at", "0", "--tokens", "1", "--out", tmp_path / "out.json")
    (arm,) = json.loads(cli("bench", *words, *timing, "--json").stdout)["arms"]
    assert (arm["free_mib"], arm["cpu_weights_mib"]) == (150, plan["cpu_weights_mib"])
    assert len(starts_of(folder)) == len(arm["samples"]) == 3


def test_headroom_refuses_a_size_that_the_builds_card_does_not_have(cli, tmp_path):
    folder = stock_build(tmp_path / "build", [Card(2000 * MIB, idle=True)])
    done = cli("headroom", "tinyllama-1.1b-q4_k_m", "--vram", "500MiB", "--llama-bin", folder)
    assert (done.returncode, starts_of(folder)) == (2, [])
    assert "would not be safe" in done.stderr


def test_cap_leaves_that_much_of_a_card_that_the_build_finds(cli, tmp_path):
    card = Card(2000 * MIB, name="CUDA0", description="NVIDIA GeForce RTX 3060")
    found = {"GGML_BACKEND_PATH": str(lib_dir() / "libggml-sim.so")}
    found["FITCHECK_SIM_CARDS"] = backend_setting([card])
    words = ("plan", "tinyllama-1.1b-q4_k_m", "-c", "1k", "--json", "--cap")
    plan = json.loads(cli(*words, "2000MiB", env=found).stdout)
    assert (plan["simulated"], plan["devices"][0]["name"]) == (False, "CUDA0")
    assert "within the 2,000 MiB now free" in cli(*words, "2001MiB", env=found).stderr


@pytest.mark.slow(but="memory")
@pytest.mark.parametrize("view", ["map", "memory"])
def test_a_card_keeps_the_name_that_the_command_gives_it(cli, tmp_path, view):
    model = cut_model("tinyllama-1.1b-q4_k_m", 2, vocabulary=True)
    words = (model, "-c", "1k", "-fitt", "0", "-dev", "CUDA0", "--view", view, "--arm", "ffn")
    done = cli("bench", *words, "--out", tmp_path / "out.json", "--json")
    arms = json.loads(done.stdout)["arms"]
    assert arms
    assert not any(arm["failure"] for arm in arms)


def test_gpu_beside_vram_is_said_to_change_nothing_where_nothing_is_predicted(cli):
    done = cli("exec", "--gpu", "RTX 3060", "--vram", "1GB", "llama-server", "--list-devices")
    assert "--gpu changes nothing" in done.stderr
