import functools
import json
import re

from typer.testing import CliRunner

from fitcheck.cli import build_app, report
from fitcheck.features.verify.matrix import run_matrix
from fitcheck.features.verify.shapes import small_spec
from fitcheck.models.weights import generated


def test_the_report_has_every_part_and_needs_no_other_file(engine, tmp_path, monkeypatch):
    model = str(generated(engine, small_spec()))
    # The whole matrix has tests of its own.
    monkeypatch.setattr(report, "run_matrix", lambda _, progress: run_matrix([model], progress))
    run = functools.partial(CliRunner().invoke, build_app(["report"]), catch_exceptions=False)

    flags = ["-c", "1024", "-fitt", "0", "-t", "1", "--vram", "100MiB", "--quick", "--json"]
    done = run(["report", "--out", str(tmp_path), model, *flags])

    assert (done.exit_code, json.loads(done.stdout)["violations"]) == (0, [])
    html, summary = ((tmp_path / name).read_text() for name in ("report.html", "summary.md"))
    for title in ("ordering matrix", "as the cache fills", "per MiB", "other machines"):
        assert title in html and title in summary
    assert re.findall(r'(?:src|href)="(\w+)', html) == ["data"] * 3
