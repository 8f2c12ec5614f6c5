from pathlib import Path
from typing import Annotated

import typer

from fitcheck.cli.machine import NO_PREDICTION, with_machine
from fitcheck.cli.measuring import Quick, read_line, resumable
from fitcheck.cli.options import EXIT_NO, LLAMA_FLAGS, Json, Words, print_json
from fitcheck.engine.programs import install_dir
from fitcheck.errors import BadInputError
from fitcheck.features.bench.views import bench
from fitcheck.features.cost import cost
from fitcheck.features.study.results import load_study
from fitcheck.features.verify.matrix import run_matrix
from fitcheck.planning.rig import Rig, Stated
from fitcheck.report import page, verification
from fitcheck.timing.campaign import Question
from fitcheck.timing.results import find_results, load

PARSING = LLAMA_FLAGS
_DEFAULT_MODEL = ["qwen3.8-27b-ud-q4_k_m", "-c", "61440"]


@with_machine(NO_PREDICTION)
def command(
    stated: Stated,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the report and results go.")],
    words: Words = None,
    saved: Annotated[
        list[Path] | None,
        typer.Option(
            "--results", metavar="PATH", help="Show saved results, and time nothing. Repeatable."
        ),
    ] = None,
    study: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="A saved `fitcheck study`. [default: fitcheck's own]"),
    ] = None,
    quick: Quick = False,
    as_json: Json = False,
) -> None:
    """The reviewer's run: the matrix, costs, curves and the study, as one page and a summary.

    It times Qwen3.8 27B at 60k context unless you name a model. The same command resumes an
    interrupted run. Exits 1 if the matrix finds a violation.

    \b
    Examples:
      fitcheck report --out review --quick
      fitcheck report --out review --results fitcheck-results
    """
    if saved and (words or quick or stated != Stated()):
        raise BadInputError("--results times nothing, so it takes no model, card or --quick")
    predictions = load_study(study or install_dir() / "study")
    measured = [load(path) for path in find_results(saved)] if saved else []
    out.mkdir(parents=True, exist_ok=True)
    with resumable() as progress:
        if not saved:
            rig, line = Rig.of(stated), read_line(words or _DEFAULT_MODEL)
            depth = Question("depth", quick=quick, out=out / "results" / "depth.json")
            costs = Question("cost", quick=quick, out=out / "results" / "cost.json")
            measured = [bench(depth, rig, line, progress), cost(costs, rig, line, progress)]
        verdict = run_matrix([], progress)

    contents = [page.matrix(verdict), *map(page.measurement, measured), page.study(predictions)]
    files = {"page": out / "report.html", "summary": out / "summary.md"}
    files["page"].write_text(page.page(contents), encoding="utf-8")
    files["summary"].write_text(page.summary(contents), encoding="utf-8")
    if as_json:
        print_json({k: str(path) for k, path in files.items()} | {"violations": verdict.violations})
    else:
        print(verification.summary(verdict), *files.values(), sep="\n")
    if verdict.violations:
        raise typer.Exit(EXIT_NO)
