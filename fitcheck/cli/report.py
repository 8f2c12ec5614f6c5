from pathlib import Path
from typing import Annotated

import typer
from msgspec import Struct

from fitcheck.base.console import console, progress_bar
from fitcheck.base.errors import BadInputError
from fitcheck.base.files import write_together
from fitcheck.base.locks import claimed
from fitcheck.base.needs import announce
from fitcheck.cli.machine import NO_PREDICTION, with_machine
from fitcheck.cli.measuring import Passes, Quick, read_command, resumable
from fitcheck.cli.options import EXIT_NO, LLAMA_FLAGS, Json, Words, print_json
from fitcheck.commands.bench import bench
from fitcheck.commands.cost import cost
from fitcheck.engine.installed import install_dir
from fitcheck.evidence.report import page
from fitcheck.evidence.report.conclusions import OURS, YOURS, ReportSources
from fitcheck.evidence.study.results import load_study
from fitcheck.evidence.verify.matrix import run_matrix
from fitcheck.evidence.verify.results import Finding, saved_verdict
from fitcheck.fit.rig import Machine
from fitcheck.timing.campaign import Question
from fitcheck.timing.results import Results, find_results, load

PARSING = LLAMA_FLAGS
_RUN_PARTS = ("bench", "cost", "matrix")
_PARTS = (*_RUN_PARTS, "study", "ours")
_DEFAULT_MODEL = ["qwen3.8-27b-ud-q4_k_m", "-c", "61440"]


class ReportOutput(Struct, frozen=True):
    """Where the report is."""

    page: str  # the path of the HTML page
    summary: str  # the path of its Markdown
    violations: list[Finding]


OUTPUTS = (ReportOutput,)


@with_machine(NO_PREDICTION)
def command(
    stated: Machine,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the report and results go.")],
    words: Words = None,
    saved: Annotated[
        list[Path] | None,
        typer.Option(
            "--results", metavar="PATH", help="Show saved results, and run nothing. Repeatable."
        ),
    ] = None,
    study: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="A saved `fitcheck study`. [default: fitcheck's own]"),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PART[,PART...]",
            help=f"Leave out any of {', '.join(_PARTS)}; the last is the project's own timings.",
        ),
    ] = None,
    passes: Passes = 3,
    quick: Quick = False,
    as_json: Json = False,
) -> None:
    """A reviewer's timings beside the project's, as one page that opens with a conclusion.

    It times Qwen3.8 27B at 60k context unless you name a model. The same command resumes an
    interrupted run. Exits 1 if the matrix finds a violation.

    \b
    Examples:
      fitcheck report --out review --quick
      fitcheck report --out review --skip cost,matrix
      fitcheck report --out review --results fitcheck-results
    """
    if saved and (words or quick or stated != Machine()):
        raise BadInputError("--results times nothing, so it takes no model, card or --quick")
    skipped = {part.strip().lower() for parts in skip or [] for part in parts.split(",")}
    if unknown := skipped - set(_PARTS):
        raise BadInputError(f"--skip: {min(unknown)!r} is none of {', '.join(_PARTS)}")
    predictions = None if "study" in skipped else load_study(study or install_dir() / "study")
    ours = [load(path) for path in find_results([])]
    given = [load(path) for path in find_results(saved)] if saved else []
    kinds = {"depth": "bench", "context": "bench"}
    given = [each for each in given if kinds.get(each.kind, each.kind) not in skipped]
    yours, verdict = [each for each in given if each not in ours], None
    ours = [each for each in ours if each in given or (_is_shown(each) and "ours" not in skipped)]
    out.mkdir(parents=True, exist_ok=True)
    if not saved:
        rig, pasted = read_command(stated, words or _DEFAULT_MODEL)
        if parts := [part for part in _RUN_PARTS if part not in skipped]:
            announce(
                f"This runs {', then '.join(parts)}, which for a large model takes many minutes. "
                "With --results, it runs nothing."
            )
        depth = Question("depth", passes=passes, quick=quick, out=out / "results" / "depth.json")
        costs = Question("cost", passes=passes, quick=quick, out=out / "results" / "cost.json")
        with resumable() as progress:
            yours += [] if "bench" in skipped else [bench(depth, rig, pasted.line, progress)]
            yours += [] if "cost" in skipped else [cost(costs, rig, pasted.line, progress)]
        with progress_bar(by_tenths=True) as progress:
            verdict = None if "matrix" in skipped else run_matrix([], progress)

    evidence = ReportSources({YOURS: yours, OURS: ours}, saved_verdict(), verdict, predictions)
    contents = page.parts_of(evidence)
    files = {"page": out / "report.html", "summary": out / "summary.md"}
    texts = {"page": page.page(contents), "summary": page.summary(contents)}
    with claimed(files["page"]):
        write_together({files[name]: text.encode() for name, text in texts.items()})
    violations = verdict.violations if verdict else []
    if as_json:
        print_json(ReportOutput(str(files["page"]), str(files["summary"]), violations))
    else:
        contents[0].sections[0].print(console())
        print(*files.values(), sep="\n")
    if violations:
        raise typer.Exit(EXIT_NO)


def _is_shown(results: Results) -> bool:
    """Of the project's own: all from a real GPU, and the host's share where it lends."""
    return results.label == "measured" or any(arm.lent_mib for arm in results.arms)
