import json
import shlex

import pytest

from fitcheck import BadInputError, Card
from fitcheck.engine import HOST
from fitcheck.features.advise.adviser import advise
from fitcheck.features.advise.contexts import COARSE_STEP, STEP, largest
from fitcheck.features.verify.shapes import cut_model
from fitcheck.models import find_model
from fitcheck.models.skeletons import requantized
from fitcheck.planning.placed import place
from fitcheck.speed.model import predict
from fitcheck.units import MIB
from tests.flow import read_request

RTX_4060, RTX_5080 = "RTX 4060", "RTX 5080"
MACHINES = {
    "Mistral Small 24B on 16 GB": ("mistral-small-3.2-24b-q4_k_m", RTX_5080, "-c 32k"),
    "Qwen3 32B on 24 GB": ("qwen3-32b-q4_k_m", "RTX 3090", "-c 40k -ctk q8_0 -ctv q8_0"),
    "Qwen3 30B-A3B on 8 GB": ("qwen3-30b-a3b-q4_k_m", RTX_4060, "-c 32k"),
    "Qwen3 30B-A3B on 16 GB": ("qwen3-30b-a3b-q4_k_m", RTX_5080, "-c 32k"),
    "gpt-oss-20b on 8 GB": ("gpt-oss-20b-mxfp4", RTX_4060, "-c 32k"),
    "gpt-oss-20b on 16 GB": ("gpt-oss-20b-mxfp4", RTX_5080, "-c 128k"),
    "Llama 3.3 70B on 24 GB": ("llama-3.3-70b-q4_k_m", "RTX 3090", "-c 16k"),
    "Llama 3.3 70B on two": ("llama-3.3-70b-q4_k_m", "2x RTX 3090", "-c 32k"),
    "Laguna S 2.1 on 32 GB": ("laguna-s-2.1-q4_k_m IQ2_XXS", "RTX 5090", "-c 32k"),
    "Gemma 4 12B on a laptop": ("gemma-4-12b-q4_k_m", "RTX 4060 Laptop", "-c 32k"),
}


@pytest.fixture
def advice_for(engine):
    def run(model, flags, depth=None, min_tps=None, **stated):
        request = read_request(engine, [model, *flags.split()], **{"host_ram": "128GB", **stated})
        return advise(request, depth, min_tps)

    return run


def replay(engine, plan):
    engine.use_cards([Card(round(card.free_mib * MIB)) for card in plan.devices])
    return engine.inspect(plan.args)


def step_bytes(loaded):
    """The most that one step of the fit moves: a tensor, or a whole layer where it counts those."""
    on_cpu = [t for t in loaded.tensors if t.device == HOST and t.role != "input"]
    if len(loaded.cards) == 1 and (loaded.experts or HOST not in loaded.layer_devices):
        return max(tensor.size_bytes for tensor in on_cpu)
    layers = {tensor.layer for tensor in on_cpu}
    return max(sum(t.size_bytes for t in loaded.tensors if t.layer == n) for n in layers)


def is_within_a_step(engine, plan, loaded):
    """A matrix that returns may also grow the compute buffer, which only a test load shows."""
    if max(card.room_bytes for card in loaded.cards) < step_bytes(loaded):
        return True
    moved = [t.name for t in loaded.tensors if t.device == HOST and t.role == "layer"]
    last_layer = (["-ot", f"^{name}=SIM0", *plan.args] for name in moved[-3:])
    return len(loaded.cards) == 1 and not all(engine.inspect(args).fits for args in last_layer)


def is_on_card(loaded):
    return all(t.device != HOST or t.role == "input" for t in loaded.tensors)


@pytest.mark.parametrize("machine", MACHINES)
def test_every_advised_command_fits_with_less_than_a_step_unused(engine, advice_for, machine):
    model, gpu, flags = MACHINES[machine]
    name, _, quant = model.partition(" ")
    path = requantized(engine, [find_model(name)], quant) if quant else find_model(name)

    advice = advice_for(path, flags, gpu=gpu)

    assert len(advice.options) >= 3 or is_on_card(replay(engine, advice.given.plan))
    speeds = [option.predicted.tg for option in [*advice.options, advice.given]]
    assert speeds == sorted(speeds, reverse=True)
    for option in [advice.given, *advice.options, advice.speculation.switched]:
        loaded = replay(engine, option.plan)
        assert loaded.fits, option.name
        assert is_on_card(loaded) or is_within_a_step(engine, option.plan, loaded), option.name
    for context in filter(lambda context: context.tokens, advice.contexts):
        loaded = replay(engine, context.plan)
        assert loaded.fits
        assert is_on_card(loaded)
        if not context.is_trained_limit:
            step = STEP if len(loaded.cards) == 1 else COARSE_STEP
            request = read_request(engine, [str(path), *flags.split(), *context.flags])
            assert not is_on_card(place(request.with_("-c", str(context.tokens + step))).loaded)


@pytest.fixture(scope="module")
def hybrid():
    return cut_model("qwen3.8-27b-q4_k_m", 8)


def test_each_option_says_what_it_costs(advice_for, hybrid):
    advice = advice_for(hybrid, "-c 64k --spec-type draft-mtp", vram="4700MiB")
    options = {option.name: option for option in advice.options}
    assert {name: option.costs for name, option in options.items()} == {
        "lend": "convenience",
        "one-slot": "convenience",
        "smaller-ub": "convenience",
        "smaller-margin": "convenience",
        "shorter-context": "context",
        "together": "convenience",
        "q8-cache": "quality",
        "together-q8": "quality",
        "quant-IQ4_XS": "quality",
        "quant-Q3_K_M": "quality",
        "second-card": "hardware",
        "second-card-x4": "hardware",
    }
    assert advice.best is options["together"]
    assert options["second-card-x4"].predicted.pp < options["second-card"].predicted.pp
    speculation = advice.speculation
    assert (speculation.kind, speculation.is_on) == ("MTP", True)
    assert "--spec-type" not in speculation.switched.plan.args
    assert speculation.break_even == speculation.switched.gain > 1


@pytest.fixture(scope="module")
def small():
    return cut_model("llama-3.1-8b-q4_k_m", 8)


def test_the_largest_context_that_keeps_a_speed(engine, advice_for, small):
    advice = advice_for(small, "-c 16k", min_tps=60, vram="3500MiB")
    on_card, _, keeping = advice.contexts
    assert on_card.tokens < keeping.tokens
    assert keeping.predicted.tg >= 60
    tokens = keeping.tokens + COARSE_STEP
    longer = place(read_request(engine, [str(small), "-c", str(tokens)]), trace=True).loaded
    assert predict(longer, advice.hardware, tokens).tg < 60


def test_slots_with_a_cache_each_keep_their_share(advice_for, small):
    advice = advice_for(small, "-c 64k -np 4", vram="3500MiB")
    (one_slot,) = (option for option in advice.options if option.name == "one-slot")
    assert (one_slot.plan.context, advice.depth) == (16384, 8192)
    assert advice.contexts[0].plan.context == 4 * advice.contexts[0].tokens


def test_a_placement_by_hand_is_left_out_and_said_so(advice_for, small):
    advice = advice_for(small, "-c 8k -ngl 3 -ot ffn_up=CPU", vram="16GB")
    assert advice.given.plan.cpu_weights_mib == 0
    assert "leaves out -ngl and -ot" in advice.notes[0]
    assert advice.rejected["q8-cache"] == "all is on the card already"
    assert advice.best is advice.given


def test_a_context_that_fit_chose_too_large_is_mended(engine, advice_for):
    model = "gemma-4-12b-q4_k_m"
    engine.use_cards([Card(9550 * MIB)])
    assert not place(read_request(engine, [model])).loaded.fits
    assert advice_for(model, "", vram="9550MiB").given.plan.fits


def test_options_that_ram_cannot_hold_come_last(advice_for, small):
    advice = advice_for(small, "-c 32k", min_tps=1, vram="3000MiB", host_ram="600MiB")
    assert 0 < advice.contexts[-1].plan.host_mib <= 600
    runs = [option.runs for option in advice.options]
    assert not advice.given.runs
    assert runs == sorted(runs, reverse=True)
    assert len(set(runs)) == 2


def test_advice_that_names_a_simulated_card_says_so(advice_for):
    advice = advice_for(cut_model("olmoe-1b-7b-q4_k_m", 6), "-c 1k", vram="1800MiB,1800MiB")
    assert "=SIM1" in shlex.join(advice.given.plan.args)
    assert any("for SIM1" in note for note in advice.notes)


def test_no_way_out_is_promised_where_there_is_none(cli, small):
    done = cli("advise", small, "--vram", "400MiB", "-c", "4k")
    assert done.returncode == 1
    assert done.stdout.endswith("None of these changes lets it run on this machine.\n")


def test_a_depth_past_the_context_is_refused(advice_for, small):
    with pytest.raises(BadInputError, match="--depth"):
        advice_for(small, "-c 4k", depth=5000, vram="8GB")


@pytest.mark.parametrize("last", [-1, 0, 255, 256, 700, 99_999, 10**9])
@pytest.mark.parametrize("bend", [lambda x: x, lambda x: x**3, lambda x: 1 if x >= 0 else -1])
def test_the_search_finds_the_last_step_in_few_tries(last, bend):
    tries = []
    found = largest(lambda tokens: tries.append(tokens) or bend(last - tokens), 256, 262_144)
    assert found == max(0, min(last, 262_144)) // 256 * 256
    assert len(tries) <= (4 if bend(2) == 2 else 25)


def test_the_command_as_text_and_as_json(cli, small):
    words = ("advise", small, "--vram", "3000MiB", "-c", "32k", "--host-ram", "32", "GB")
    done = cli(*words, "--min-tps", "100000 t/s")
    assert (done.returncode, done.stderr) == (1, "")
    for phrase in ("predicted", "a q8_0 cache", "quality", "100000 tokens/s when full: none"):
        assert phrase in done.stdout

    result = json.loads(cli(*words, "--json").stdout)
    args = done.stdout.splitlines()[-1]
    (best,) = (option for option in result["options"] if option["name"] == "smaller-margin")
    assert shlex.split(args) == ["llama-server", *best["plan"]["args"]]
    assert (result["format"], result["labels"]["predicted"]) == (1, "predicted")


@pytest.mark.parametrize("value", ["0", "-3", "fast", "nan", "inf", ""])
def test_a_speed_that_is_none(cli, value):
    done = cli("advise", "phi-2-q4_k_m", "--vram", "8GB", "--min-tps", value)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "--min-tps" in done.stderr
