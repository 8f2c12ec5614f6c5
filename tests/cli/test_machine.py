import dataclasses
import json

import pytest
from typer.testing import CliRunner

from fitcheck import BadInputError, Card
from fitcheck.cli import build_app
from fitcheck.features.verify.shapes import cut_model
from fitcheck.planning.rig import Stated
from fitcheck.units import MIB
from tests.builds import starts_of, stock_build

COMMANDS = {
    **{name: [] for name in ("plan", "advise", "bench", "cost", "tune", "headroom")},
    **{"calibrate": [], "matrix": [], "report": ["--out", "out"], "exec": ["llama-server"]},
}
OPTIONS = [f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(Stated)]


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
