"""Lending on whichever real card the build finds: `make test-vulkan`, and the GPU script.

A real card rounds otherwise than the CPU, so lending may differ from lending off by at most twice
as much as the placement with everything on the card does. All matrices are quantized: with f32
weights two placements hardly differ, and that bound would mean nothing.
"""

import pytest

from fitcheck import Engine
from fitcheck.engine import HOST
from fitcheck.engine.sessions import Step
from fitcheck.evidence.verify.lending import (
    bookkeeping_faults,
    changes,
    differing_logits,
    has_state,
)
from fitcheck.evidence.verify.lending_chats import (
    capacity_changes,
    chat_args,
    divergence,
    draw_turns,
    play_chats,
)
from fitcheck.evidence.verify.lending_draws import FFN_ON_CPU, SessionSetup, draw_steps
from fitcheck.evidence.verify.miniatures import HYBRID, adapter, miniature, miniature_projector
from fitcheck.evidence.verify.shapes import small_spec
from fitcheck.flags.table import WITH_MTP
from fitcheck.models.weights import generated
from tests.lending import smollm2
from tests.lending.rounding import assert_chats_close, assert_close
from tests.lending.steps import IDLING, decode

CONTEXT = 512  # two tiers; on a software card, attention takes most of the time
Q8_CACHE = ("-ctk", "q8_0", "-ctv", "q8_0")
ALL_FFN_ON_CPU = ("-ncffn", "99", "-cmoe")  # with their biases
# The second chat is parked with a rollback pending, and comes back beside a third.
PARKING = [decode(40, 40), decode(0, 4), Step("reject", (0, 2)), *IDLING, *[decode(1, 1, 1)] * 4]


@pytest.fixture(scope="module")
def card():
    with Engine(timeout_s=1800) as engine:
        if all(device.name == HOST for device in engine.devices()):
            pytest.skip("this build finds no GPU; `make test-vulkan` brings one")
        yield engine


def session_divergences(session, reference):
    for ours, theirs in zip(session.steps, reference.steps, strict=True):
        differing = [divergence(*pair) for pair in differing_logits(ours, theirs)]
        yield from differing + [0] * (len(ours.logits) - len(differing))


def compacting(context):
    """Whatever the seeds do, this grows, leaves chats above the free cells, and shrinks."""
    long_chat = [decode(context // 2 - 126)] * 2
    ends = [Step("remove"), Step("remove", sequence=1)]
    return [decode(1, 1, 1), *long_chat, decode(0, 10, 10, 10), *ends, *[decode(0, 0, 1, 1)] * 3]


def check_sessions(card, what, model, flags=(), scripts=(), seeds=(0,), context=CONTEXT):
    """Returns the scripts' sessions with lending on."""
    on_cpu = SessionSetup(model, (*ALL_FFN_ON_CPU, *flags), context)
    on_card = SessionSetup(model, flags, context)
    drawn = [draw_steps(seed, on_cpu, has_state(card, model)) for seed in seeds]
    lent_divergences, static_divergences, sessions = [], [], []
    for steps in [compacting(context), *drawn, *scripts]:
        off = card.play([*on_cpu.args, "--kv-lend", "off"], steps)
        lent = card.play([*on_cpu.args, "--kv-lend", "on"], steps)
        assert lent.lending.obstacle == ""
        assert list(bookkeeping_faults(steps, lent, off)) == []
        lent_divergences += session_divergences(lent, off)
        static_divergences += session_divergences(card.play(on_card.args, steps), off)
        sessions.append(lent)
    assert_close(lent_divergences, static_divergences, what)
    assert all(changes(sessions[0]))
    return sessions[1 + len(seeds) :]


@pytest.mark.parametrize("name", ["plain", "biased", "experts"])
def test_sessions(card, name):
    check_sessions(card, name, miniature(name, "Q8_0"))


def test_sessions_with_a_lora(card):
    model = miniature("plain", "Q8_0")
    check_sessions(card, "LoRA", model, ("--lora", str(adapter(card, model, rank=32))))


def test_sessions_of_a_hybrid_model_with_mtps_snapshots(card):
    model = miniature(HYBRID, "Q8_0")
    (parking,) = check_sessions(card, HYBRID, model, WITH_MTP, [PARKING], seeds=(0, 1))
    assert [seen.sequences for seen in parking.steps[-5:]] == [1, 3, 3, 3, 3]


def test_a_projector_in_ram_sees_what_one_on_the_card_does(card):
    def look(flag):
        flags = ("--mmproj", str(miniature_projector()), flag)
        setup = SessionSetup(miniature("plain", "Q8_0"), flags, CONTEXT)
        return card.play(setup.args, [decode(1), Step("image"), decode(1), decode(1)])

    on_card = look("--mmproj-offload")
    in_ram, on_cpu = (
        max(session_divergences(look(flag), on_card))
        for flag in ("--mmproj-ram", "--no-mmproj-offload")
    )
    print(f"\nprojector: KL divergence {in_ram:.2e} in RAM, {on_cpu:.2e} on the CPU")
    assert in_ram < 2 * on_cpu


def test_an_image_whose_projector_is_in_ram(card):
    flags = ("--mmproj", str(miniature_projector()), "--mmproj-ram")
    images = [decode(1, 1), Step("image"), decode(1), Step("image", sequence=2), decode(1, 1, 1)]
    check_sessions(card, "image", miniature(HYBRID, "Q8_0"), flags, [images], seeds=())


@pytest.mark.parametrize("cache_flags", [(), Q8_CACHE], ids=["f16", "q8_0"])
def test_sessions_with_k_quants_whose_rows_are_padded(card, cache_flags):
    model = generated(card, small_spec(n_layers=2, ffn_width=256))
    what = " ".join(["Q4_K_M", *cache_flags])
    check_sessions(card, what, model, cache_flags, seeds=(), context=1024)


def check_chats(args, on_cpu, turns, n_tokens):
    off, _ = play_chats([*args, *on_cpu, "--kv-lend", "off"], [], turns, n_tokens)
    lent, log = play_chats([*args, *on_cpu, "--kv-lend", "on"], [], turns, n_tokens)
    static, _ = play_chats(args, [], turns, n_tokens)

    assert {new > old for old, new in capacity_changes(log)[1:]} == {True, False}
    assert "runs of cells below" in log
    assert "Validation Error" not in log
    assert_chats_close(lent, static, off)


def test_chats(card):
    check_chats(chat_args(card), FFN_ON_CPU, draw_turns(0), n_tokens=4)


@pytest.mark.slow
def test_chats_with_smollm2(card, smollm2_model):
    args = ["-m", str(smollm2_model), *smollm2.FLAGS, "-c", "512", "-fit", "off", "-ngl", "all"]
    check_chats(args, FFN_ON_CPU, list(smollm2.turns(512).values()), smollm2.REPLY_TOKENS)
