import json

import pytest
from msgspec.structs import replace

from fitcheck import BadInputError, Card
from fitcheck.base.units import GIB
from fitcheck.evidence.study import grid
from fitcheck.evidence.study.results import load_study, save_study
from fitcheck.evidence.study.search import PlacementSearch
from fitcheck.evidence.study.summary import Tally, summarise
from fitcheck.evidence.study.sweep import fit_on_every_card, price, price_setup
from fitcheck.evidence.study.text import headlines
from fitcheck.fit.moves import Weights
from fitcheck.speed.hardware import Hardware
from fitcheck.speed.model import generation_tps
from fitcheck.speed.work import Work
from fitcheck.timing import results
from tests.flow import FIXTURES, read_request
from tests.timings import results_of, timed_arm

SAVED = FIXTURES / "study_format_1.json"
LLAMA = "llama-3.1-8b-q4_k_m"


def test_a_small_study_accounts_for_every_card_and_machine(engine):
    study = price([next(fit_on_every_card(LLAMA, "f16", n, engine)) for n in (4096, 32768)])
    assert len(study.cases) + study.wholly_on_card + study.not_fitting == 2 * len(grid.CARDS)
    case = next(c for c in study.cases if (c.card, c.context) == ("RTX 2060", 32768))
    assert (case.stage, len(case.cells)) == (5, len(grid.HOSTS) * len(grid.LINKS))
    for cell in case.cells:
        assert cell.to_stock[0] < 1 < cell.to_stock[-1]
        assert cell.to_ffn_only[0] < 1 < cell.to_ffn_only[-1]
        assert cell.refit_at_first > cell.refit_overall > 1
        assert cell.lend_to_stock[0] > cell.to_stock[0] or "64-core" in cell.host
        assert cell.lend_to_unpatched[-1] > cell.lend_to_stock[-1] > 1
        assert cell.steps.ours_s[-1] < cell.steps.stock_s[-1] > cell.steps.stock_s[0]
        assert cell.mtp_steps is None
    assert case.lent_excess_mib[0] < 0 < case.lent_excess_mib[-1]


def test_idle_slots_cost_an_agents_step_next_to_nothing_only_under_ours(engine):
    one, four = (next(price_setup(name, engine)).mtp_steps for name in ("one slot", "four slots"))
    assert four.ours_s == pytest.approx(one.ours_s, rel=0.05)
    assert four.pr_ladder_s[-1] > 1.1 * one.pr_ladder_s[-1] > 1.1 * one.ours_s[-1]


def test_the_cells_where_lending_loses_are_listed_with_their_cause():
    study = load_study(SAVED)
    assert summarise(study).lend is None
    first = study.cases[0]

    def case(model, worst, **fields):
        curves = ([1, worst, 2, 2, 2], [0.98, 1, 2, 2, 2])
        cells = [replace(first.cells[0], lend_to_stock=c, lend_prefill_to_stock=1) for c in curves]
        return replace(first, model=model, cells=cells, **fields)

    cases = [
        case("level", 0.97),
        case("heavy", 0.9, lent_excess_mib=[0, 300, 0, 0, 0]),
        case("unlent", 0.5, lending_obstacle="no cache"),
    ]
    study = replace(study, cases=cases)
    losses = summarise(study).lend.losses
    assert [(loss.model, loss.cells, loss.worst_depth_share, loss.cause) for loss in losses] == [
        ("unlent", 1, 0.0625, "no cache"),
        ("heavy", 1, 0.0625, "the CPU keeps 300 MiB more weights than under stock"),
    ]
    assert "by over 3% at some depth in 33.3% of cells" in " ".join(headlines(study))


def test_the_search_beats_a_bad_placement_with_one_that_fits(engine):
    engine.use_cards([Card(8 * GIB)])
    request = read_request(engine, [LLAMA, "-c", "32768"])
    bad = request.inspect(request.line.with_("-ngl", "20"), trace=True)
    found = PlacementSearch(request, Weights.of(request), bad, bad).run([Hardware()])
    speeds = [generation_tps(work, Hardware(), 32768) for work in (Work.of(bad), *found)]
    assert max(speeds) > 2 * speeds[0]


def test_a_tally_counts_near_ties_as_neither():
    assert Tally.of([0.5, 0.99, 1.01, 3, 4, None]) == Tally(5, 0.4, 0.2, 1.01, 0.5, 4)


def test_losses_at_every_depth_and_distance_from_the_best_are_named():
    study = load_study(SAVED)
    first, *others = study.cases
    losing = replace(first.cells[0], to_stock=[0.3, 0.9, 0.9, 0.9, 0.9], to_best=0.8)
    case = replace(first, model="loser", has_kv_cache=False, cells=[losing])
    assert "In no cell is ffn behind at every depth." in headlines(study)
    study = replace(study, cases=[case, *others])
    text = " ".join(headlines(study))
    assert "at 0.90x or better with the context full: 1 of loser (no KV cache)" in text
    assert "The worst is 0.30x stock: loser" in text
    assert summarise(study).near_best == 15 / 16


@pytest.fixture
def timed(tmp_path):
    """A MiB of FFN costs 10 µs and a MiB of the rest 15. The ladder takes 40 ms, ffn-only 50."""
    runs = {"base": (3000, 15), "FFN": (2000, 25), "ffn": (1000, 40), "ffn-only": (1000, 50)}
    arms = [timed_arm(name, {64: [ms]}, mib, stage=2) for name, (mib, ms) in runs.items()]
    levers = [
        results.TimedLever("", 1, "base", "FFN", 64),
        results.TimedLever("", 2, "FFN", "ffn", 64),
    ]
    saved = results_of(arms, LLAMA, levers=levers)
    results.save(saved, tmp_path / "timed.json")
    return tmp_path / "timed.json"


def test_a_saved_study_is_shown_and_drawn(cli, tmp_path, timed):
    finished = cli("study", "--from", SAVED, "--results", timed, "--out", tmp_path, "--json")
    shown = json.loads(finished.stdout)
    assert shown["stage_2_measured"][0]["rest_to_ffn"] == 1.5
    assert (shown["label"], shown["summary"]["to_best"]["cells"]) == ("predicted", 30)
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_that_always_fits_gives_an_empty_study(cli, tmp_path, timed):
    finished = cli("study", "tinyllama-1.1b-q4_k_m", "--results", timed, "--out", tmp_path)
    assert "costs 1.50x a MiB of FFN; against ffn-only" in finished.stdout
    assert "runs 1.25x at 64." in finished.stdout
    assert "12 that need nothing moved" in finished.stdout
    assert load_study(tmp_path).cases == []


def test_a_study_is_saved_as_it_was_read(tmp_path):
    save_study(load_study(SAVED), tmp_path / "study.json")
    assert load_study(tmp_path / "study.json") == load_study(SAVED)


def test_another_format_is_refused(tmp_path):
    (tmp_path / "study.json").write_text('{"format": 2}')
    with pytest.raises(BadInputError, match="format is 2"):
        load_study(tmp_path)
