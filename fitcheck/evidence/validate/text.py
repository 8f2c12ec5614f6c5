"""The speed model's scores as text."""

from collections.abc import Iterator
from pathlib import PurePath

from rich.console import Console
from rich.table import Table

from fitcheck.base.console import table
from fitcheck.evidence.validate.scores import Contest, Score, ScoredRow, TableScore, Validation

_ARGS_WIDTH = 56


def print_validation(validation: Validation, out: Console) -> None:
    for score in validation.tables:
        out.print(score.id, style="bold", soft_wrap=True)
        for line in _hardware(score):
            out.print(line, soft_wrap=True)
        out.print(_rows(score, [row for row in validation.rows if row.table == score.id]))
        for line in [*map(_contest, score.contests), *score.notes]:
            out.print(line, soft_wrap=True)
        out.print()

    headings = ("Scored rows", "Median", "Worst", "Uncalibrated\nmedian", "Uncalibrated\nworst")
    errors = table("Error of generation speed", *headings, "Within\nrange")
    for score in validation.tables:
        errors.add_row(score.id, *_errors(score))
    if 0 < validation.real_cards.scored_rows < validation.scored_rows:
        errors.add_row("all with a real card", *_errors(validation.real_cards))
    errors.add_row("all", *_errors(validation))
    out.print(errors)
    out.print()
    for line in summary(validation):
        out.print(line, soft_wrap=True)


def summary(validation: Validation) -> Iterator[str]:
    yield (
        f"Median error {_percent(validation.median_error)} calibrated and "
        f"{_percent(validation.uncalibrated_median_error)} uncalibrated; "
        f"{validation.rows_in_range} of {validation.scored_rows} scored rows lie within the "
        "uncalibrated range."
    )
    if validation.refitted:
        yield "Each machine was scored with coefficients refitted to the others alone."
    if validation.prefill_median_error is not None:
        yield f"Prefill: median error {_percent(validation.prefill_median_error)} calibrated."
    if contests := [contest for score in validation.tables for contest in score.contests]:
        yield (
            f"The faster order is named at {sum(c.named_correctly for c in contests)} of "
            f"{sum(c.clear_gaps for c in contests)} gaps over 10% "
            f"({sum(c.named_correctly_uncalibrated for c in contests)} uncalibrated), and "
            f"{sum(c.crossover_agrees for c in contests)} of {len(contests)} crossovers agree "
            "within a factor of 2."
        )


def _rows(score: TableScore, rows: list[ScoredRow]) -> Table:
    # The host's share is shown as a time, so that nobody takes it for a machine's speed.
    unit = "Host ms a token" if score.is_host_share else "Tokens/s"
    headings = ("Depth", f"{unit},\n{score.label}", "Predicted", "Error\nof speed", "Uncalibrated")
    result = table("Model", "Placement", *headings, text_columns=2)
    for row in rows:
        figures = [1000 / tg if score.is_host_share else tg for tg in (row.tg, row.predicted_tg)]
        result.add_row(
            _model(row.model, row.quant),
            _shortened(row.name),
            f"{row.depth:,}",
            *(f"{figure:,.2f}" for figure in figures),
            "fitted" if row.calibrate else f"{row.error:+.1%}",
            f"{row.uncalibrated_error:+.1%}",
        )
    return result


def _model(model: str, quant: str | None = None) -> str:
    return " as ".join(filter(None, [PurePath(model).name, quant]))


def _hardware(score: TableScore) -> Iterator[str]:
    if score.source:
        yield f"Source: {score.source}"
    parts = score.hardware.describe()
    if score.is_host_share:
        parts = {"ram": parts["ram"], "threads": parts["threads"]}
    assumed = score.hardware.assumed
    yield ", ".join(
        f"{text} (assumed)" if part in assumed else text for part, text in parts.items()
    )


def _contest(contest: Contest) -> str:
    first, last = contest.depths
    observed = {0: f"{first:,} or less", None: f"past {last:,}"}.get(contest.observed_crossover)
    predicted = (
        "none" if contest.predicted_crossover is None else f"{contest.predicted_crossover:,}"
    )
    return (
        f"Crossover of {_model(contest.model)}, {_shortened(contest.name)}: "
        f"predicted {predicted}, observed {observed or format(contest.observed_crossover, ',')}"
        + ("" if contest.crossover_agrees else " (missed)")
    )


def _errors(score: Score) -> list[str]:
    calibrated = (score.median_error, score.worst_error)
    uncalibrated = (score.uncalibrated_median_error, score.uncalibrated_worst_error)
    errors = map(_percent, (*calibrated, *uncalibrated))
    return [str(score.scored_rows), *errors, str(score.rows_in_range)]


def _percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def _shortened(args: str) -> str:
    return args if len(args) <= _ARGS_WIDTH else args[: _ARGS_WIDTH - 3] + "..."
