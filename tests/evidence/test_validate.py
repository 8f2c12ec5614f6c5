import json
from pathlib import Path

import pytest
from msgspec.structs import asdict, replace

from fitcheck import BadInputError, find_model
from fitcheck.base.cache import digest
from fitcheck.base.console import console
from fitcheck.engine import Engine
from fitcheck.evidence.validate.scores import crossovers_agree, validate
from fitcheck.evidence.validate.tables import PUBLISHED, Row, Table, read_tables
from fitcheck.evidence.validate.text import print_validation
from fitcheck.speed.coefficients import FITTED
from fitcheck.timing import results
from tests.flow import read_request
from tests.timings import results_of, timed_arm

TINY = "tinyllama-1.1b-q4_k_m"
ROW = {"model": TINY, "args": "-c 2048 -ngl 10", "depth": 0, "tg": 50}
DATA = Path(__file__).parents[2] / "charts" / "data"
# Those that the coefficients were fitted to. Later results are kept as a blind test.
OUR_RESULTS = sorted(p for name in ("h200", "host", "lending") for p in DATA.glob(f"{name}-*.json"))


@pytest.fixture(scope="module")
def left_out():
    with Engine() as engine:
        return validate(engine, read_tables([PUBLISHED, *OUR_RESULTS]), leave_out=True)


@pytest.mark.slow
def test_the_errors_with_each_machine_left_out_do_not_grow(left_out):
    """docs/speed-model.md has the figures. The uncalibrated one misses its 15% target."""
    cards = left_out.real_cards
    assert len(left_out.tables) >= 15
    assert cards.scored_rows >= 80
    assert cards.uncalibrated_median_error <= 0.195
    assert cards.median_error <= 0.06
    assert cards.rows_in_range >= 0.8 * cards.scored_rows


@pytest.mark.slow
def test_the_error_on_our_own_host_share_curves_does_not_grow(left_out):
    (score,) = (table for table in left_out.tables if table.is_host_share)
    assert score.scored_rows >= 57
    assert score.median_error <= 0.127


@pytest.mark.slow
def test_the_coefficients_are_those_that_the_tables_give(left_out):
    assert asdict(left_out.refitted) == pytest.approx(asdict(FITTED), rel=0.02)


@pytest.mark.slow
def test_the_published_contests_are_called_correctly(left_out):
    contests = [c for table in left_out.tables[:2] for c in table.contests]
    assert [contest.observed_crossover for contest in contests] == [None, 843, 3894]
    assert all(contest.crossover_agrees for contest in contests)
    assert sum(contest.named_correctly for contest in contests) == 5
    assert sum(contest.clear_gaps for contest in contests) == 5


def test_a_machine_left_out_cannot_move_its_own_prediction(engine):
    def predicted(tg):
        tables = [Table([Row(**ROW)], "same"), Table([Row(**ROW | {"tg": tg})], "varied")]
        return [row.uncalibrated_tg for row in validate(engine, tables, leave_out=True).rows]

    (other_if_slow, own_if_slow), (other_if_fast, own_if_fast) = predicted(40), predicted(160)
    assert own_if_slow == own_if_fast
    assert other_if_fast > 1.5 * other_if_slow


def test_one_machine_cannot_be_left_out(engine):
    with pytest.raises(BadInputError, match="at least two"):
        validate(engine, [Table([Row(**ROW)])], leave_out=True)


@pytest.mark.parametrize("factor", [0.1, 4])
def test_calibration_follows_a_machine_far_from_its_description(engine, factor):
    table = read_tables([PUBLISHED])[0]
    rows = [replace(row, tg=row.tg * factor, pp=row.pp and row.pp * factor) for row in table.rows]
    assert validate(engine, [replace(table, rows=rows)]).worst_error < 0.04


def test_a_scored_row_cannot_move_its_own_prediction(engine):
    def scored(tg):
        rows = [Row(**ROW, calibrate=True), Row(TINY, tg, "-c 2048 -ngl 5", 1000)]
        return validate(engine, [Table(rows)])

    slow, fast = scored(10), scored(40)
    predicted = slow.rows[1].predicted_tg
    assert fast.rows[1].predicted_tg == predicted
    assert slow.median_error == pytest.approx(predicted / 10 - 1, abs=0.001)


def test_wrong_speeds_are_reported_as_misses(engine):
    ffns, layers = "-c 2048 -np 1 -ngl 99 -ncffn 12", "--parallel 1 -c 2k -ngl 13"
    rows = [Row(TINY, tg, args, 2000) for args, tg in ((ffns, 30), (layers, 90))]
    (contest,) = validate(engine, [Table(rows)]).tables[0].contests
    assert (contest.clear_gaps, contest.named_correctly, contest.crossover_agrees) == (1, 0, False)


def test_placements_far_apart_in_vram_are_no_rivals(engine):
    rows = [Row(TINY, 50, f"-c 2048 {flags}") for flags in ("-ngl 99 -ncffn 22", "-ngl 22")]
    assert validate(engine, [Table(rows)]).tables[0].contests == []
    near = Row(TINY, 50, "-c 2048 -ngl 7")
    (contest,) = validate(engine, [Table([*rows, near])]).tables[0].contests
    assert contest.layers_args == near.args


def read(tmp_path, *tables):
    (tmp_path / "speeds.json").write_text(json.dumps(tables))
    return read_tables([tmp_path / "speeds.json"])


@pytest.mark.parametrize("unknown", [None, "", "not stated", 0, -1, []])
def test_a_part_that_is_not_stated_is_assumed(tmp_path, unknown):
    machine = dict.fromkeys(["gpu", "cpu", "threads", "ram", "pcie"], unknown)
    (table,) = read(tmp_path, {**machine, "rows": [ROW]})
    assert table.hardware().assumed == ("gpu", "ram", "threads", "pcie")


@pytest.mark.parametrize(
    ("machine", "figures"),
    [
        ({"gpu": "ASUS TUF RTX 3090 (280 W)", "threads": "6 of 12"}, (936, 89.6, 6)),
        ({"gpu": "a new card, 1,200 GB/s", "threads": 4.0, "ram": "DDR4-3200"}, (1200, 51.2, 4)),
        ({"cpu": "EPYC 9374F 24-Core", "ram": "DDR5-4800"}, (500, 307.2, 24)),
        ({"cpu": "Xeon Gold 6338"}, (500, 204.8, 32)),
    ],
)
def test_a_machine_as_people_describe_it(tmp_path, machine, figures):
    hardware = read(tmp_path, {**machine, "rows": [ROW]})[0].hardware()
    assert (hardware.gpus[0].bandwidth_gb_s, hardware.ram_gb_s, hardware.threads) == figures


@pytest.mark.parametrize(
    "foreign",
    [
        "--no-mmap --mlock -fa",
        "-dev CUDA0 -ot ^output=Vulkan0",
        "-t -1",
        "-m /models/mine.gguf --chat-template-file /models/mine.jinja",
    ],
)
def test_another_machines_flags_change_nothing(engine, foreign):
    rows = [Row(**ROW), Row(TINY, 50, f"{foreign} {ROW['args']}")]
    plain, other = validate(engine, [Table(rows)]).rows
    assert other.predicted_tg == plain.predicted_tg


def test_tables_of_one_name_are_kept_apart_and_nulls_take_defaults(tmp_path):
    row = {**ROW, "depth": None, "pp": None, "quant": "", "calibrate": None}
    tables = read(tmp_path, {"id": 7, "rows": [ROW]}, {"id": 7, "rows": [row]})
    assert [(each.id, each.rows) for each in tables] == [(n, [Row(**ROW)]) for n in ("7", "7 (2)")]


def test_a_row_left_to_fit_takes_the_stated_vram_or_says_what_it_took(engine):
    rows = [Row(TINY, 50, "-c 2048 -fitt 0")]
    validation = validate(engine, [Table(rows, vram="400MiB"), Table(rows)])
    stated, unknown = validation.tables
    assert validation.rows[0].predicted_tg < 0.5 * validation.rows[1].predicted_tg
    assert stated.notes == ["No row is marked calibrate, so both scores are uncalibrated."]
    assert "a card that holds them whole" in unknown.notes[0]


@pytest.mark.parametrize(
    ("predicted", "observed", "agree"),
    [
        (2000, 4000, True),
        (1999, 4000, False),
        (8001, 4000, False),
        (None, 4000, False),
        (None, None, True),
        (3000, None, False),
        (1500, 0, True),
        (2500, 0, False),
    ],
)
def test_crossovers_agree_within_a_factor_of_two(predicted, observed, agree):
    assert crossovers_agree(predicted, observed, first=1000, last=8000) == agree


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_as_people_save_it(engine, tmp_path, encoding):
    (tmp_path / "mine.gguf").symlink_to(find_model(TINY))
    row = {"model": "mine.gguf", "args": r"-ngl 99 -ot blk\.1\.ffn=CPU", "tg": "80", "run": 3}
    table = {"gpu": "Voodoo 5", "ram": "plenty", "threads": None, "rows": [row]}
    (tmp_path / "mine.json").write_text(json.dumps(table), encoding=encoding)
    validation = validate(engine, read_tables([tmp_path / "mine.json"]))
    assert validation.tables[0].hardware.assumed == ("gpu", "ram", "threads", "pcie")
    (scored,) = validation.rows
    assert r"blk\.1\.ffn" in scored.args
    assert scored.predicted_tg == scored.uncalibrated_tg


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not a JSON file"),
        ([], "no speeds"),
        ([{"rows": []}], "rows"),
        ([{"rows": [{**ROW, "tg": 0}]}], "tg"),
        ([{"id": "t", "rows": [ROW, {**ROW, "model": "nosuch"}]}], "table t, row 2: nosuch"),
        ([{"rows": [{**ROW, "args": "-ot 'x"}]}], "row 1: args"),
        ([{"rows": [{**ROW, "depth": 9000}]}], "past the context"),
        ([{"rows": [{**ROW, "tg": float("nan")}]}], "tg"),
        ('[\n{"rows": [],}]', "line 2 column 13"),
        ([{"rows": [{**ROW, "tg": None}]}], "missing required field `tg`"),
        ([{"rows": [{**ROW, "args": "--rpc nowhere"}]}], "no remote card"),
        ([{"id": "t", "vram": "lots", "rows": [ROW]}], "table t: .*vram"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(engine, tmp_path, content, cause):
    path = tmp_path / "speeds.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(BadInputError, match=cause):
        validate(engine, read_tables([path]))


def test_the_first_model_of_a_machines_results_calibrates(engine, tmp_path, capsys):
    arm = timed_arm("ffn", {64: [20, 90, 10]}, args=["-ngl", "9"])
    for name, model in (("a", TINY), ("b", "phi-2-q4_k_m")):
        saved = results_of([arm], model, label="measured, host share")
        results.save(saved, tmp_path / f"{name}.json")
    (table,) = read_tables([tmp_path])
    assert table.is_host_share
    assert [(row.model, row.tg, row.pp, row.calibrate) for row in table.rows] == [
        (TINY, 50, None, True),
        ("phi-2-q4_k_m", 50, None, False),
    ]
    (reordered,) = read_tables([tmp_path / "b.json", tmp_path])
    assert [(row.model == TINY, row.calibrate) for row in reordered.rows] == [
        (False, True),
        (True, False),
    ]
    print_validation(validate(engine, [table]), console())
    text = capsys.readouterr().out
    assert ("Host ms a token" in text, "20.00" in text, "Tokens/s" in text) == (True, True, False)


@pytest.fixture
def own_results(engine, tmp_path):
    """What `bench` saves for a user's file, in a folder apart from it."""
    model = tmp_path / "models" / "mine.gguf"
    model.parent.mkdir()
    model.symlink_to(find_model(TINY))
    saved = next(run for run in map(results.load, OUR_RESULTS) if run.kind == "depth")
    arm = replace(saved.arms[0], args=["-c", "2048", "-ngl", "9"], depths=[512])
    header = f"header={digest(read_request(engine, [str(model)]).header, 12)}"
    saved = replace(saved, model=model.name, weights="real", request=[header], arms=[arm])
    results.save(saved, tmp_path / "saved" / "run.json")
    return tmp_path / "saved" / "run.json", model


@pytest.mark.parametrize("place", ["beside", "working folder", "file", "folder", "renamed"])
def test_results_of_a_users_own_file_are_scored(engine, own_results, monkeypatch, place):
    saved, model = own_results
    if place == "beside":
        model = model.rename(saved.with_name(model.name))
    elif place == "renamed":
        model = model.rename(model.with_name("renamed.gguf"))
    elif place == "working folder":
        monkeypatch.chdir(model.parent)
    stated = {"file": [model], "renamed": [model], "folder": [model.parent]}.get(place, [])
    (row,) = validate(engine, read_tables([saved], stated)).rows
    assert (Path(row.model).name, row.depth) == (model.name, 512)
    assert row.predicted_tg == pytest.approx(row.tg, rel=0.05)


def test_results_need_the_very_file_that_was_timed(engine, own_results):
    saved, _ = own_results
    with pytest.raises(BadInputError, match=r"mine\.gguf, which is not beside them; pass --model"):
        read_tables([saved])
    with pytest.raises(BadInputError, match="not the file that was timed"):
        validate(engine, read_tables([saved], [find_model("phi-2-q4_k_m")]))


def test_the_command_takes_a_model_and_leaves_each_machine_out(cli, own_results, tmp_path):
    saved, model = own_results
    (tmp_path / "other.json").write_text(json.dumps({"rows": [ROW]}))
    shown = cli("validate", saved, tmp_path / "other.json", "--model", model, "--leave-out").stdout
    assert "mine.gguf" in shown
    assert "refitted to the others alone" in shown
