"""The patched llama-server lends on real weights, and says the same as with lending off."""

import itertools
import re
import time

import pytest

from fitcheck import Card
from fitcheck.base.units import GIB, MIB
from fitcheck.evidence.verify.lending_chats import (
    MAX_DIVERGENCE,
    ask,
    capacity_changes,
    chat_args,
    divergences,
    play_chats,
)
from fitcheck.evidence.verify.lending_draws import FFN_ON_CPU
from fitcheck.evidence.verify.miniatures import HYBRID, miniature
from fitcheck.evidence.verify.shapes import MTP_FAMILY, small_spec
from fitcheck.flags.table import WITH_MTP
from fitcheck.models.weights import generated
from fitcheck.programs.server import serve
from tests.flow import wait_until
from tests.lending import smollm2
from tests.lending.log import LENDING_LINE

TOO_SMALL = Card(160 * MIB)
TURNS = smollm2.turns(1024)
LONG, SHORT = [300 + n * n % 1009 for n in range(900)], [400, 401, 402]


def products_on_cpu(log):
    """In the last graph that the scheduler split."""
    graph = log.rpartition("## SPLIT #0")[2]
    assert "MUL_MAT" in graph
    return len(re.findall(r"MUL_MAT\): .{20} \(.{5}\) \[ *CPU", graph))


def converse(model, mode):
    """By turn: the replies, and what the scheduler then left on the CPU."""
    args = ["-m", str(model), *smollm2.FLAGS, "-c", "1024", "--kv-lend", mode, "-lv", "5"]
    replies, on_cpu = {}, {}
    with serve(args, [TOO_SMALL], variables={"GGML_SCHED_DEBUG": "2"}) as server:
        for name, turn in TURNS.items():
            replies[name] = ask(server, turn, smollm2.REPLY_TOKENS)
            wait_for(server, "all slots are idle")  # a thread writes the log
            on_cpu[name] = products_on_cpu(server.log())
        return replies, on_cpu, server.log()


def wait_for(server, text):
    """Until the log says this after its last graph."""
    wait_until(lambda: text in server.log().rpartition("## SPLIT #0")[2])


def test_smollm2_says_the_same_through_every_change_of_tier(smollm2_model):
    expected, never_lent, _ = converse(smollm2_model, "off")
    replies, on_cpu, log = converse(smollm2_model, "on")

    for name in TURNS:
        assert [r.text for r in replies[name]] == [r.text for r in expected[name]], name
    assert "Paris" in replies["a short chat"][0].text
    assert replies["back to the cached short chat"][0].cached_tokens > 10

    (fitted,) = set(never_lent.values())
    short = on_cpu["a short chat"]
    assert short <= fitted - 15  # 17 MiB of cache are unused, and a matrix takes 0.9
    assert on_cpu["a chat that fills the context"] == on_cpu["the long chat again"] == fitted
    assert on_cpu["a new short chat"] == on_cpu["back to the cached short chat"] == short
    assert short < on_cpu["two chats at once"] < fitted
    assert "runs of cells below" in log
    assert log.count(LENDING_LINE) == 1


def both_ways(args, turns):
    cards = [Card(GIB)]
    expected, _ = play_chats([*args, "--kv-lend", "off"], cards, turns, 8)
    replies, log = play_chats([*args, "--kv-lend", "on"], cards, turns, 8)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    pairs = zip(replies, expected, strict=True)
    assert max(itertools.chain(*itertools.starmap(divergences, pairs))) < MAX_DIVERGENCE
    assert {new > old for old, new in capacity_changes(log)[1:]} == {True, False}
    return log


def test_a_draft_model_drafts_across_a_change_of_tier(engine):
    args = [*chat_args(engine), *FFN_ON_CPU]
    drafting = ["-md", args[1], "--spec-type", "draft-simple", "--spec-draft-p-min", "0"]
    log = both_ways([*args, *drafting], [[LONG[:250]], [LONG], [SHORT]])
    assert "draft acceptance" in log


def test_an_mtp_context_drafts_across_a_change_of_tier(engine):
    model = generated(engine, small_spec(MTP_FAMILY, ffn_width=256))
    args = [*chat_args(engine), "-m", str(model), *FFN_ON_CPU, "--spec-type", "draft-mtp"]
    log = both_ways([*args, "-np", "1", "-c", "1024", "-t", "2"], [[LONG[:252]], [SHORT]])
    assert "draft acceptance" in log


def test_the_context_shifts_while_the_cache_lends(engine):
    args = [*chat_args(engine), *FFN_ON_CPU, "--context-shift", "--kv-unified-per-slot", "512"]
    log = both_ways(args, [[LONG[:508]], [SHORT]])
    assert "slot context shift" in log


def test_it_lends_again_on_waking(engine):
    args = [*chat_args(engine), *FFN_ON_CPU, "--kv-lend", "on", "--sleep-idle-seconds", "1"]
    with serve(args, [Card(GIB)]) as server:
        (before,) = ask(server, [SHORT], 4)
        wait_for(server, "entering sleeping state")
        (after,) = ask(server, [SHORT], 4)
        log = server.log().partition("exiting sleeping state")[2]
    assert after.log_probabilities == before.log_probabilities
    assert LENDING_LINE in log


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ([], "I common_kv_lend: " + LENDING_LINE),
        (["--kv-lend", "auto"], "I common_kv_lend: " + LENDING_LINE),
        (["--kv-lend", "off"], None),
        (["--kv-lend", "auto", "-np", "2"], None),
        (["--kv-lend", "on", "-np", "2"], "W common_kv_lend: --kv-lend on has no effect: each"),
    ],
)
def test_at_the_usual_verbosity_it_says_one_line_or_none(engine, flags, line):
    args = [*chat_args(engine)[:-2], *FFN_ON_CPU, *flags]
    _, log = play_chats(args, [Card(GIB)], [[LONG]])
    lines = [each for each in log.splitlines() if "lend" in each or "KV capacity" in each]
    assert [line in each for each in lines] == [True] * bool(line)


@pytest.mark.parametrize("cache", [[], ["--cache-ram", "0"]], ids=["prompt cache", "none"])
def test_a_side_request_leaves_the_main_chat_in_its_tier(cache):
    """An agent asks for a title, on another slot, and then goes on with its chat."""
    args = ["-m", str(miniature(HYBRID)), "-c", "1024", "-fit", "off", "-ngl", "all", "-fa", "on"]
    args += [*FFN_ON_CPU, *WITH_MTP, "--no-repack", "-t", "1", "-lv", "4", "--ignore-eos", *cache]
    chat, title = [256 + n * n % 61 for n in range(530)], [318, 317, 316]

    def converse(mode):
        with serve([*args, "--kv-lend", mode], [Card(GIB)]) as server:
            replies, tiers = [], []
            for prompt in (chat, title, None):
                prompt = prompt or [*chat, *replies[0].tokens, 300]
                replies += ask(server, [prompt], 4 if prompt is title else 40)
                tiers.append(last_tier(server, len(replies)))
        return replies, tiers

    expected, _ = converse("off")
    replies, (before, beside, after) = converse("on")
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    assert replies[2].cached_tokens >= len(chat) - 8
    assert before == after != beside
    assert before[:2] == ("768", "1")


def last_tier(server, n_replies):
    """Its cells, sequences and matrices. A thread writes the log."""
    deadline_s = time.monotonic() + 120
    while (log := server.log()).count("stop processing") < n_replies:
        assert time.monotonic() < deadline_s
        time.sleep(0.02)
    tiers = re.findall(r"-> (\d+) cells and \d+ -> (\d+) states, (\d+) matrices", log)
    return tiers[-1] if tiers else None
