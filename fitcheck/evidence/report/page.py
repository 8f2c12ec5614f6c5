"""The reviewer's report: one HTML page that needs no other file, and its summary in Markdown."""

import base64
import html
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fitcheck.base.sections import Section
from fitcheck.commands.tune.text import tuning_sections
from fitcheck.evidence.report.charts import as_png, pictures
from fitcheck.evidence.report.conclusions import OURS, YOURS, ReportSources, opening
from fitcheck.evidence.study.chart import draw_study
from fitcheck.evidence.study.results import Study
from fitcheck.evidence.study.text import headlines
from fitcheck.evidence.verify import text as verification
from fitcheck.evidence.verify.results import Verdict
from fitcheck.timing.results import Results
from fitcheck.timing.text import sections

_TITLE = "fitcheck: faster llama.cpp on a card that is too small, verified and measured"
_LABELS = (
    "Every figure carries a label. planned: llama.cpp's own accounting. measured: timed on a "
    "real GPU. measured, host share: timed with an idle simulated card. predicted: from the speed "
    "model. published: someone else's measurement."
)
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em }
h3 { font-size: 1.15em; margin: 2em 0 0 }
h3 + p { color: #555 }
img { max-width: 100%; margin-top: 1em }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums }
th, td { padding: .2em .7em; border-bottom: 1px solid #ddd; text-align: right }
th:first-child, td:first-child { text-align: left }
"""


@dataclass(frozen=True)
class Part:
    sections: Sequence[Section]
    pictures: Sequence[bytes] = field(default_factory=list)  # PNG


def page(parts: Sequence[Part]) -> str:
    body = []
    for part in parts:
        body += [section.html() for section in part.sections]
        for png in part.pictures:
            source = "data:image/png;base64," + base64.b64encode(png).decode()
            body.append(f'<img alt="{html.escape(part.sections[0].title)}" src="{source}">')
    head = f'<meta charset="utf-8"><title>{_TITLE}</title><style>{_STYLE}</style>'
    lines = ["<!doctype html>", '<html lang="en">', head, f"<h1>{_TITLE}</h1>", f"<p>{_LABELS}</p>"]
    return "\n".join([*lines, *body, "</html>\n"])


def summary(parts: Sequence[Part]) -> str:
    sections = [section.markdown() for part in parts for section in part.sections]
    return "\n".join([f"## {_TITLE}\n", f"{_LABELS}\n", *sections])


def parts_of(evidence: ReportSources) -> list[Part]:
    """The argument, then all that it rests on."""
    parts = [Part(opening(evidence))]
    for whose, all_results in evidence.results.items():
        parts += [measurement(results, whose) for results in all_results]
    if verdict := evidence.own_verdict or evidence.saved_verdict:
        parts.append(_matrix(verdict, YOURS if evidence.own_verdict else OURS))
    return [*parts, _study(evidence.study)] if evidence.study else parts


def measurement(results: Results, whose: str) -> Part:
    tables = tuning_sections(results) if results.kind == "tune" else sections(results)
    titled = [replace(table, title=f"{whose.capitalize()}: {table.title}") for table in tables]
    return Part(titled, list(pictures(results).values()))


def _matrix(verdict: Verdict, whose: str) -> Part:
    violations = [f"{v.model}: {v.check}: {v.detail}; run {v.command}" for v in verdict.violations]
    section = Section(
        f"{whose.capitalize()}: the ordering matrix",
        f"{verdict.label}, on simulated cards",
        *verification.matrix_table(verdict),
        [verification.MATRIX_LEGEND, *violations],
    )
    return Part([section])


def _study(saved: Study) -> Part:
    caption = f"{saved.label} on {saved.date}, for patches {saved.patches}, by `fitcheck study`"
    section = Section("Does it hold on other machines?", caption, notes=headlines(saved))
    return Part([section], [as_png(draw_study(saved))])
