import json
from pathlib import Path
from statistics import median

import msgspec
import pytest

from fitcheck import BadInputError
from fitcheck.evidence.report import charts, page
from fitcheck.timing.results import load
from fitcheck.timing.summary import comparisons
from fitcheck.timing.text import sections
from tests.flow import FIXTURES, holds

ROOT = Path(__file__).parents[2]
FIXTURE = FIXTURES / "results_format_1.json"
DATA = ROOT / "charts" / "data"
OURS = sorted(DATA.glob("*.json"))


@pytest.mark.parametrize("path", [FIXTURE, *OURS], ids=lambda path: path.name)
def test_saved_results_open_whole_and_every_table_has_its_label(path):
    results = load(path)
    assert holds(msgspec.to_builtins(results), json.loads(path.read_text()))
    for section in sections(results):
        assert section.rows and section.caption.startswith((results.label, "planned"))
        assert results.label == "measured" or "tokens/s" not in section.title


@pytest.mark.parametrize(
    ("text", "cause"), [('{"format": 2}', "format is 2"), ("", "not a file of fitcheck results")]
)
def test_other_files_are_refused(tmp_path, text, cause):
    (tmp_path / "x.json").write_text(text)
    with pytest.raises(BadInputError, match=cause):
        load(tmp_path / "x.json")


def test_charts_draws_the_committed_pictures_by_default(cli, tmp_path):
    assert cli("charts", "--out", tmp_path).returncode == 0
    drawn = {path.name for path in tmp_path.iterdir()}
    assert drawn == {path.name for path in (ROOT / "charts").glob("*.png")}


def test_a_curve_plots_the_median_speeds_under_its_label():
    saved = json.loads((DATA / "h200-depth-8b.json").read_text())
    ((_, figure),) = charts.figures(load(DATA / "h200-depth-8b.json"))
    lines = {line.get_label(): line for line in figure.axes[0].lines}
    for name, label in (("ffn", "ffn"), ("layers", "layers (stock)")):
        (arm,) = (arm for arm in saved["arms"] if arm["name"] == name)
        times_ms = [
            [s["round_ms"] for s in arm["samples"] if s["depth"] == d] for d in arm["depths"]
        ]
        assert list(lines[label].get_xdata()) == arm["depths"] != []
        assert list(lines[label].get_ydata()) == [1000 / median(each) for each in times_ms]
    assert figure.axes[0].get_ylabel() == "tokens/s, higher is better"
    assert figure.get_supxlabel().startswith("measured: NVIDIA H200")


def test_the_step_is_drawn_without_and_with_mtp_on_one_scale():
    results = load(DATA / "step-host-27b.json")
    plain, with_mtp = dict(charts.figures(results))["-step"].axes
    table = {row[0]: row[1:] for row in sections(results)[1].rows}
    assert [len(axes.lines) for axes in (plain, with_mtp)] == [3, 3]
    assert plain.get_ylim() == with_mtp.get_ylim()
    rows = {
        "fitcheck": "lend{}",
        "stock llama.cpp": "layers{} (stock)",
        "an earlier proposal (PR 29027)": "pr-ladder{}",
    }
    for axes, suffix in ((plain, ""), (with_mtp, "+mtp")):
        for line in axes.lines:
            cells = table[rows[line.get_label()].format(suffix)]
            seconds = [float(cell.split()[0]) for cell in cells]
            assert list(line.get_ydata()) == pytest.approx(seconds, rel=0.01)
    assert "left out, and with it nearly all reading" in plain.figure.get_suptitle()


def test_the_bars_of_costs_are_those_of_the_table():
    results = load(DATA / "host-cost-27b.json")
    ((_, figure),) = charts.figures(results)
    (table,) = sections(results)
    (axes,) = figure.axes
    assert len(table.rows) > 5
    for row, bar, label in zip(table.rows, axes.patches, axes.get_yticklabels(), strict=True):
        assert label.get_text().startswith(row[0])
        assert bar.get_width() == pytest.approx(float(row[4].split()[0]), rel=0.01)
    assert figure.get_supxlabel().startswith("measured, host share")


def test_names_stay_text_in_the_page_the_summary_and_the_chart():
    results = load(FIXTURE)
    results.model = "<script>x</script> | [a](b) $\\frac$"
    results.arms[0].name = "<b>|"
    contents = [page.measurement(results, "yours")]

    html, markdown = page.page(contents), page.summary(contents)

    assert "<script>" not in html and "<b>" not in html and "&lt;script&gt;" in html
    assert 'src="data:image/png;base64,' in html
    assert r"\<script\>x\</script\> \| \[a\](b)" in markdown
    assert r"| \<b\>\| |" in markdown


@pytest.mark.parametrize(
    "path",
    [DATA / "step-host-27b.json", DATA / "h200-depth-8b.json", FIXTURES / "tune_format_1.json"],
    ids=lambda path: path.name,
)
def test_only_a_real_card_has_a_figure_for_prefill(path):
    results = load(path)
    tables = page.measurement(results, "yours").sections
    panels = [axes for _, figure in charts.figures(results) for axes in figure.axes]
    headings = {
        "tables": [text for table in tables for text in (table.title, *table.headings)],
        "charts": [axes.get_title() + axes.get_ylabel() for axes in panels],
    }
    has_card = results.label == "measured"
    for texts in headings.values():
        assert "generation" in " ".join(texts).lower()
        assert ("prefill" in " ".join(texts).lower()) == has_card
    assert all(any(each.prefill.values()) == has_card for each in comparisons(results))
    notes = [note for table in tables for note in table.notes]
    assert any("no real machine's speed" in note for note in notes) != has_card
