import functools
import json
import re
import subprocess
from pathlib import Path

import pytest
from msgspec import structs
from typer.testing import CliRunner

from fitcheck.cli import build_app, report
from fitcheck.evidence.report import conclusions
from fitcheck.evidence.report.conclusions import ReportSources
from fitcheck.evidence.study.results import load_study
from fitcheck.evidence.study.summary import summarise
from fitcheck.evidence.verify.matrix import run_matrix
from fitcheck.evidence.verify.shapes import small_spec
from fitcheck.models.weights import generated
from fitcheck.programs.patching import series_digest
from fitcheck.timing.results import load

DATA = Path(__file__).parents[2] / "charts" / "data"


@pytest.mark.slow
def test_the_report_has_every_part_and_needs_no_other_file(engine, tmp_path, monkeypatch):
    model = str(generated(engine, small_spec()))
    # The whole matrix has tests of its own.
    monkeypatch.setattr(report, "run_matrix", lambda _, progress: run_matrix([model], progress))
    run = functools.partial(CliRunner().invoke, build_app(["report"]), catch_exceptions=False)

    flags = ["-c", "1024", "-fitt", "0", "-t", "1", "--vram", "100MiB", "--quick", "--json"]
    flags += ["--skip", "ours"]
    done = run(["report", "--out", str(tmp_path), model, *flags])

    assert (done.exit_code, json.loads(done.stdout)["violations"]) == (0, [])
    html, summary = ((tmp_path / name).read_text() for name in ("report.html", "summary.md"))
    for title in ("ordering matrix", "as the cache fills", "per MiB", "other machines", "Yours: "):
        assert title in html and title in summary
    assert re.findall(r'(?:src|href)="(\w+)', html) == ["data"] * 3


def test_saved_results_stand_beside_the_projects_under_a_conclusion(cli, tmp_path):
    ours = json.loads((DATA / "h200-depth-8b.json").read_text())
    ours["machine"]["gpu"] = "A <card>"
    for arm in (arm for arm in ours["arms"] if arm["name"] == "ffn"):
        for sample in arm["samples"]:
            sample["round_ms"] *= 2
    (tmp_path / "mine.json").write_text(json.dumps(ours))

    done = cli("report", "--out", tmp_path, "--results", tmp_path / "mine.json", "--skip", "Study")

    html, summary = ((tmp_path / name).read_text() for name in ("report.html", "summary.md"))
    titles = re.findall(r"^### (.*)", summary, re.MULTILINE)
    assert titles[:2] == ["Conclusion", "Its limits"]
    assert [title[:11] for title in titles[3:7]] == [f"Objection {n}" for n in (1, 2, 3, 4)]
    # Half of the 3.27 and 0.57 times stock that the H200 measured.
    yours = "Yours (measured), the ordering alone: generation runs 1.63 times as fast at the"
    assert f"{yours} greatest depth and 0.29 times" in done.stdout
    assert "project's (measured), the ordering alone: generation runs 2.38 to 3.58" in done.stdout
    assert "project's (measured), with lending: generation runs 3.51 times" in done.stdout
    assert "Real GPUs timed, the ordering alone: A &lt;card&gt; and NVIDIA H200." in html
    assert "<card>" not in html
    assert "other machines?" not in summary
    sizes = re.findall(r"^\| (00\d\d)\S* \| ([\d,]+) \| ([\d,]+) \|", summary, re.MULTILINE)
    listed = [[name, *(int(n.replace(",", "")) for n in counts)] for name, *counts in sizes]
    patches = sorted(DATA.parents[1].glob("patches/*.patch"))
    assert listed == [[patch.name[:4], *lines_without_tests(patch)] for patch in patches] != []


def test_the_opening_says_which_patches_ran_on_a_gpu_and_gives_both_shares():
    run, study = load(DATA / "h200-lending-8b.json"), load_study(DATA.parent / "study")

    def opening(**machine):
        results = structs.replace(run, machine=structs.replace(run.machine, **machine))
        sections = conclusions.opening(ReportSources({"yours": [results]}, None, None, study))
        return " ".join(note for section in sections[:2] for note in section.notes)

    text = opening()
    assert f"H200 of {run.date} ({run.machine.patches}) had earlier patches than today's" in text
    assert "timed today's lending, CPU kernel and pinning on a real GPU" in text
    assert "timed today's CPU kernel and pinning" in opening(patches=series_digest())
    assert "today's" not in opening(patches=series_digest(), has_few_kernel=True)
    lend = summarise(study).lend
    assert f"{lend.unpatched_losing_share:.1%} of them lose" in text
    assert f"or {lend.losing_share:.1%} if stock gets our CPU kernel too" in text
    assert "at no depth that was timed" in text


def lines_without_tests(patch):
    """Added and removed, as git counts them."""
    command = ["git", "apply", "--numstat", patch]
    counts = subprocess.check_output(command, cwd=patch.parents[1], text=True)
    rows = [line.split() for line in counts.splitlines() if "\ttests/" not in line]
    return [sum(int(row[column]) for row in rows) for column in (0, 1)]


def test_an_unknown_part_is_refused_before_any_work(cli, tmp_path):
    done = cli("report", "--out", tmp_path / "out", "--skip", "cost,matrx")
    assert (done.returncode, "'matrx' is none of" in done.stderr) == (2, True)
    assert not (tmp_path / "out").exists()
