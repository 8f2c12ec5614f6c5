import json
import subprocess
import sys

import pytest

from fitcheck import BadInputError
from fitcheck.commands.plan.forecast import forecast
from tests.flow import read_request

LLAMA = "llama-3.1-8b-q4_k_m"


@pytest.fixture
def plan(engine):
    def run(flags, depth=None):
        return forecast(read_request(engine, [LLAMA, *flags.split()], vram="8GB"), depth).result

    return run


def test_short_chats_get_stock_and_the_reason(plan):
    result = plan("-c 32k", depth=100)
    assert (result.order, result.args) == ("layers", result.stock.args)
    assert result.predicted == result.prediction.stock
    assert "the order is layers: an agent's step takes" in result.prediction.choice.reason


def test_long_chats_keep_the_cache_on_the_card(plan):
    result = plan("-c 32k", depth=30_000)
    choice = result.prediction.choice
    assert result.cpu_kv_mib == 0
    assert 1.03 * choice.tg[result.order] >= max(choice.tg.values()) > 2 * choice.tg["layers"]
    assert {speed.depth: speed.tg for speed in result.predicted}[30_000] == choice.tg[result.order]
    assert result.offers[0].args == result.args


@pytest.mark.parametrize("order", ["ffn", "auto"])
def test_a_stated_order_stands(plan, order):
    result = plan(f"-c 32k --fit-order {order}", depth=100)
    assert (result.order, result.prediction.choice) == (order, None)


def test_a_depth_past_the_users_context_is_refused(plan):
    with pytest.raises(BadInputError, match=r"--depth.*4,096"):
        plan("-c 4k", depth=5000)


def test_nothing_is_predicted_past_a_slots_own_limit(plan):
    result = plan("-c 32k --kv-unified-per-slot 8192")
    assert max(speed.depth for speed in result.predicted) == 8192


def test_a_depth_past_the_context_that_fit_chose_is_noted(plan):
    result = plan("", depth=100_000)
    assert result.predicted[-1].depth == result.context < 100_000
    assert any("--depth" in note for note in result.notes)


def test_json_predicts_from_an_empty_to_a_full_context(cli):
    hardware = ["--gpu", "rtx 4060", "--ram", "DDR4-3200", "--pcie", "4.0x4", "--threads", 6]
    result = json.loads(cli("plan", LLAMA, "-c", "32k", *hardware, "--json").stdout)
    assert [speed["depth"] for speed in result["predicted"]] == [0, 2048, 8192, 32768]
    for speed in result["predicted"]:
        assert speed["tg_range"][0] < speed["tg"] < speed["tg_range"][1] < speed["pp"]
    assert result["devices"][0]["free_mib"] == 7308
    assert result["args"][result["args"].index("--threads") + 1] == "6"
    prediction = result["prediction"]
    assert (prediction["label"], prediction["hardware"]["assumed"]) == ("predicted", [])
    assert 0 < prediction["crossover_depth"] < 32768


def test_the_text_says_what_was_assumed_and_needs_no_heavy_library(cli):
    words = ["plan", LLAMA, "-c", "32k", "--vram", "8GB"]
    text = cli(*words).stdout
    for phrase in (
        "Tokens/s, predicted",
        "They cross at about",
        "Assumed, as in a typical desktop",
    ):
        assert phrase in text
    command = [sys.executable, "-X", "importtime", "-m", "fitcheck", *words]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "fitcheck.speed" in imports
    assert "numpy" not in imports
    assert "httpx" not in imports
