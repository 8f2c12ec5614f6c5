"""What `plan`, `advise` and `validate` make of lending."""

import json
import shlex

import pytest

from fitcheck import Card
from fitcheck.base.units import MIB
from fitcheck.commands.advise.adviser import advise
from tests.flow import read_request

LLAMA = ("llama-3.1-8b-q4_k_m", "-c", "32k")
CARD = ("--vram", "7500MiB")


@pytest.fixture
def plan(cli):
    return lambda *flags: json.loads(cli("plan", *LLAMA, *CARD, *flags, "--json").stdout)


def speeds(predicted):
    return [speed["tg"] for speed in predicted]


def test_plan_predicts_lending_from_its_tiers(plan):
    planned = plan()
    lending = planned["lending"]
    assert lending["args"] == [*planned["args"], "--kv-lend", "on"]

    cells, lent_mib = ([tier[key] for tier in lending["tiers"]] for key in ("cells", "lent_mib"))
    assert cells == sorted(set(cells)) and cells[-1] == 32768
    assert lent_mib == sorted(set(lent_mib), reverse=True)
    assert (lent_mib[0], lent_mib[-1]) == (planned["cpu_weights_mib"], 0)

    lent, unlent = speeds(lending["predicted"]), speeds(planned["predicted"])
    stock = speeds(planned["prediction"]["stock"])
    assert lent[0] > 1.5 * stock[0] > 1.5 * unlent[0]
    assert unlent[-1] <= lent[-1] < lent[0]


def test_the_printed_commands_are_one_that_lends_and_last_one_for_any_build(cli, plan):
    lines = cli("plan", *LLAMA, *CARD).stdout.splitlines()
    lending, plain = (shlex.split(line)[1:] for line in lines if line.startswith("llama-server"))
    assert lines[-1].startswith("llama-server") and "--kv-lend" not in plain
    assert lending == plan()["lending"]["args"]


def test_lending_starts_from_the_ladder_though_depth_chooses_stock(plan):
    chosen = plan("--depth", "100")
    assert chosen["order"] == "layers"
    assert chosen["lending"]["args"] == plan()["lending"]["args"]


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("-np 2", "-kvu"),
        ("-fa off", "-fa on"),
        ("--kv-lend off", "as you asked"),
        ("--fit-order layers", "(use --fit-order ffn)"),
    ],
)
def test_where_it_cannot_lend_the_plan_has_null_and_a_note(plan, flags, note):
    planned = plan(*flags.split())
    assert planned["lending"] is None
    assert [note in each for each in planned["notes"] if "No lending" in each] == [True]
    assert ("--kv-lend" in planned["args"]) == ("--kv-lend" in flags)


def test_where_idle_chats_stay_in_the_cache_a_note_says_that_the_gain_fades(plan):
    def warns(*flags):
        return any("fades" in note for note in plan(*flags)["notes"])

    assert warns("--cache-ram", "0")
    assert warns("--no-cache-idle-slots")
    assert not warns("--cache-ram", "0", "-np", "1")


def test_a_backend_that_cannot_lend_is_promised_nothing(plan):
    planned = plan("-dev", "SYCL0")
    assert planned["lending"] is None
    assert any("CUDA, HIP and Vulkan" in note for note in planned["notes"])


def test_a_users_own_placement_lends(plan):
    assert plan("-ngl", "all", "-ncffn", "24")["lending"]["tiers"][0]["lent_mib"] > 2000


def test_a_wrong_value_is_refused_by_name(cli):
    done = cli("plan", *LLAMA, *CARD, "--kv-lend", "maybe")
    assert (done.returncode, "on, auto, off" in done.stderr) == (2, True)


@pytest.fixture
def advice_for(engine):
    def run(*flags):
        engine.use_cards([Card(7500 * MIB)])
        request = read_request(engine, [*LLAMA, *flags], vram="7500MiB", host_ram="64GB")
        return advise(request, depth=2048).result

    return run


def test_advice_offers_lending_and_still_ends_on_a_command_for_any_build(advice_for):
    advice = advice_for()
    lent = advice.choice("own-settings-patched")
    assert lent.gain > 1.5
    assert "--kv-lend" in lent.plan.args
    assert "--kv-lend" in advice.choice("nothing").plan.args
    assert "--kv-lend" not in advice.best.plan.args

    lending = advice_for("--kv-lend", "on")
    assert lending.given.predicted == lent.predicted
    assert not any("lend" in option.changes for option in lending.options)


def test_validate_prices_a_row_that_lends_by_its_tier(cli, tmp_path):
    def row(flags):
        return {"model": LLAMA[0], "args": f"-c 32768 -np 1 {flags}", "depth": 512, "tg": 20}

    table = {
        "id": "a",
        "gpu": "RTX 4060",
        "vram": "7500MiB",
        "rows": [row(""), row("--kv-lend on")],
    }
    (tmp_path / "table.json").write_text(json.dumps([table]))
    scored = json.loads(cli("validate", tmp_path / "table.json", "--json").stdout)
    unlent, lent = (each["predicted_tg"] for each in scored["rows"])
    assert lent > 1.5 * unlent
