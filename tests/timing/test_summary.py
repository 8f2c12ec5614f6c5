"""The arithmetic, against timings whose answers are known."""

import pytest

from fitcheck.timing.results import Sample, TimedLever
from fitcheck.timing.summary import (
    Spread,
    costs,
    crossover_depth,
    findings,
    ratio,
    stock_for,
    time_ms,
)
from fitcheck.timing.timer import turns
from tests.timings import results_of, timed_arm


def test_samples_are_gone_through_once_for_all_depths_and_again_after_a_turn():
    class Counted(list):
        def __iter__(self):
            readings.append(self)
            return super().__iter__()

    readings, timed = [], timed_arm("ffn", {depth: [1] for depth in range(9)})
    timed.samples = Counted(timed.samples)
    assert all(time_ms(timed, depth) == Spread(1, 1, 1) for depth in timed.depths)
    assert len(readings) == 1
    timed.samples = [*timed.samples, Sample(1, 0, 3, 1)]
    assert time_ms(timed, 0) == Spread(2, 1, 3)


def cost_results(arms, stages):
    pairs = zip(arms[1:], stages, strict=False)
    levers = [TimedLever(arm.name, stage, "base", arm.name, 0) for arm, stage in pairs]
    return results_of(arms, kind="cost", levers=levers)


def test_a_cost_is_the_difference_within_each_pass_by_the_memory_freed():
    base = timed_arm("base", {0: [10, 50, 20]})  # the second pass ran on a slow machine
    moved = timed_arm("moved", {0: [16, 57, 25]}, vram_mib=500)
    (cost,) = costs(cost_results([base, moved], [1]))
    assert (cost.freed_mib, cost.us_per_token_mib) == (500, Spread(12, 10, 14))


@pytest.mark.parametrize(("stage", "expected"), [(1, Spread(40, 40, 40)), (3, None)])
def test_a_check_costs_its_own_difference_but_a_prompt_cannot_time_the_outputs(stage, expected):
    base, moved = timed_arm("base", {0: [10]}), timed_arm("moved", {0: [20]}, vram_mib=500)
    base.samples, moved.samples = ([Sample(0, 0, ms, 1, check_ms=2 * ms)] for ms in (10, 20))
    (cost,) = costs(cost_results([base, moved], [stage]))
    assert (cost.us_per_token_mib.median, cost.us_per_check_mib) == (20, expected)


def test_a_lever_that_frees_nothing_has_no_cost():
    (cost,) = costs(
        cost_results([timed_arm("base", {0: [1] * 3}), timed_arm("x", {0: [2] * 3})], [3])
    )
    assert cost.us_per_token_mib is None


def test_a_round_of_three_drafts_yields_the_assumed_tokens():
    timed = timed_arm("mtp", {0: [25.33] * 3}, drafted=3)  # 1 + 0.7 + 0.49 + 0.343
    assert time_ms(timed, 0).median == pytest.approx(10)
    timed.samples = [Sample(0, 0, 17, 1, drafted=5, rounds=5)]
    assert time_ms(timed, 0).median == pytest.approx(10)


def test_a_step_reads_875_tokens_and_writes_214():
    assert time_ms(timed_arm("ffn", {0: [100]}), 0, "step").median == pytest.approx(875 + 21400)


def test_an_arm_with_mtp_meets_stock_with_mtp():
    names = ("layers", "lend", "layers+mtp", "lend+mtp+no-kernel")
    results = cost_results([timed_arm(name, {0: [1]}) for name in names], [])
    stocks = [stock_for(results, each) for each in results.arms]
    assert [stock and stock.name for stock in stocks] == [None, "layers", None, "layers+mtp"]


@pytest.mark.parametrize(
    ("later_ms", "verdict"),
    [([30, 31, 32], "supported"), ([19, 21, 40], "within noise"), ([11, 12, 13], "contradicted")],
)
def test_whether_the_costs_support_the_order(later_ms, verdict):
    arms = [
        timed_arm("base", {0: [10] * 3}),
        timed_arm("a", {0: [19, 20, 21]}, 900),
        timed_arm("b", {0: later_ms}, 900),
    ]
    assert [f.verdict for f in findings(costs(cost_results(arms, [1, 2])))] == [verdict]


def test_every_ffn_family_is_judged_and_speculation_meets_only_itself():
    added_ms = {"cheap": 1, "dear": 9, "output": 5}
    arms = [timed_arm("base", {0: [10] * 3})]
    arms += [timed_arm(name, {0: [10 + ms] * 3}, 900) for name, ms in added_ms.items()]
    arms.append(timed_arm("mtp", {0: [90] * 3}, 900, drafted=3))
    found = findings(costs(cost_results(arms, [1, 1, 3, 4])))
    assert [(f.earlier, f.later, f.verdict) for f in found] == [
        ("cheap", "output", "supported"),
        ("dear", "output", "contradicted"),
    ]


@pytest.mark.parametrize(("ours_ms", "depth"), [(20, 2500), (5, 0), (60, None)])
def test_crossover(ours_ms, depth):
    stock = timed_arm("layers", {0: [10], 1000: [14], 10_000: [50]})
    assert crossover_depth(timed_arm("ffn", {n: [ours_ms] for n in stock.depths}), stock) == depth


def test_a_ratio_is_within_noise_where_the_passes_overlap():
    ours = timed_arm("ffn", {0: [9, 10, 21], 1: [9, 10, 11]})
    stock = timed_arm("layers", {0: [19, 20, 22], 1: [19, 20, 22]})
    assert [(r.times_as_fast, r.within_noise) for r in (ratio(ours, stock, d) for d in (0, 1))] == [
        (2, True),
        (2, False),
    ]


def test_arms_take_turns_and_finished_turns_are_not_taken_again():
    arms = [timed_arm("a", {0: [1]}), timed_arm("b", {0: []})]
    assert [f"{n}{each.name}" for n, each in turns(arms, 3)] == ["0b", "1b", "1a", "2a", "2b"]
