"""Scoring the speed model on tables of measured speeds."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from msgspec import Struct

from fitcheck.base.errors import BadInputError
from fitcheck.base.needs import announce_cpu_time
from fitcheck.base.turn import overtaking_depth
from fitcheck.engine import Engine
from fitcheck.evidence.validate.replay import Curve, replay
from fitcheck.evidence.validate.tables import Row, Table
from fitcheck.speed.coefficients import FITTED, Coefficients
from fitcheck.speed.fitting import Observation, calibrate
from fitcheck.speed.hardware import Hardware
from fitcheck.speed.model import rounded, with_range
from fitcheck.speed.refitting import TimedMachine, refit
from fitcheck.timing.results import HOST_SHARE

CLEAR_GAP = 1.1  # one order is called the faster from this ratio on
CROSSOVER_FACTOR = 2
_SAME_VRAM = 0.15  # published rivals were often matched by eye
_SHORT_PROMPT = 128  # what a table's depth of 0 may stand for
_ROW_CPU_S, _REFITTED_ROW_CPU_S = 0.08, 0.008


class ScoredRow(Struct, frozen=True):
    """Errors are of generation: predicted over observed, less 1."""

    table: str
    model: str
    quant: str | None
    args: str
    name: str  # of the arm, or else the flags again
    depth: int
    calibrate: bool  # such a row was fitted to, and counts in no score
    tg: float  # tokens/s of generation, as observed
    predicted_tg: float
    error: float
    uncalibrated_tg: float
    uncalibrated_range: tuple[float, float]
    uncalibrated_error: float
    pp: float | None  # tokens/s of prefill, as observed
    predicted_pp: float | None
    uncalibrated_pp: float | None


class Score(Struct, frozen=True):
    """Sizes of the errors on the scored rows, as fractions. None where no row is scored."""

    scored_rows: int
    median_error: float | None
    worst_error: float | None
    uncalibrated_median_error: float | None
    uncalibrated_worst_error: float | None
    rows_in_range: int  # that lie within the uncalibrated range
    prefill_median_error: float | None

    @classmethod
    def of(cls, rows: Iterable[ScoredRow], /, **details: object) -> Self:
        scored = [row for row in rows if not row.calibrate]
        errors = [abs(row.error) for row in scored]
        uncalibrated = [abs(row.uncalibrated_error) for row in scored]
        prefill = [abs(r.predicted_pp / r.pp - 1) for r in scored if r.pp and r.predicted_pp]
        in_range = [r.uncalibrated_range[0] <= r.tg <= r.uncalibrated_range[1] for r in scored]
        return cls(
            scored_rows=len(scored),
            median_error=_summed_up(statistics.median, errors),
            worst_error=_summed_up(max, errors),
            uncalibrated_median_error=_summed_up(statistics.median, uncalibrated),
            uncalibrated_worst_error=_summed_up(max, uncalibrated),
            rows_in_range=sum(in_range),
            prefill_median_error=_summed_up(statistics.median, prefill),
            **details,
        )


class Contest(Struct, frozen=True):
    """Moved weights against a lowered -ngl, under the same other flags."""

    model: str
    name: str
    weights_args: str
    layers_args: str
    depths: tuple[int, int]  # the first and the last that both were measured at
    observed_crossover: int | None  # 0: before the first depth. None: past the last
    predicted_crossover: int | None  # 0: ahead from the start. None: never ahead
    crossover_agrees: bool  # within a factor of 2
    clear_gaps: int  # the depths at which one was over 10% faster
    named_correctly: int  # of those, where the model names the faster
    named_correctly_uncalibrated: int


class TableScore(Score, frozen=True):
    id: str
    source: str | None
    label: str  # of the observed speeds
    hardware: Hardware
    contests: list[Contest]
    notes: list[str]
    refitted: Coefficients | None  # without this table, where it was left out

    @property
    def is_host_share(self) -> bool:
        return self.label == HOST_SHARE


class Validation(Score, frozen=True, kw_only=True):
    """The speed model's errors, over all tables and for each."""

    format: int = 1
    tables: list[TableScore]
    rows: list[ScoredRow]
    real_cards: Score  # of the tables that are no host share
    refitted: Coefficients | None  # to all the tables, where each was left out in turn


def validate(engine: Engine, tables: Sequence[Table], *, leave_out: bool = False) -> Validation:
    """With `leave_out`, each table is scored by coefficients refitted to the other tables."""
    if leave_out and len(tables) < 2:
        raise BadInputError("--leave-out refits to the other machines, so it needs at least two")
    refits = len(tables) if leave_out else 0
    n_rows = sum(len(table.rows) for table in tables)
    announce_cpu_time(n_rows * (_ROW_CPU_S + refits * _REFITTED_ROW_CPU_S) / 60)
    replayed = [replay(engine, table) for table in tables]
    machines = [
        TimedMachine(table.hardware(), [seen for curve in curves for seen in curve.observations])
        for table, curves in zip(tables, replayed, strict=True)
    ]
    scores, rows = [], []
    for index, (table, curves) in enumerate(zip(tables, replayed, strict=True)):
        refitted = refit(machines[:index] + machines[index + 1 :]) if leave_out else None
        score, its_rows = _score_table(table, curves, refitted)
        scores.append(score)
        rows += its_rows
    has_card = {table.id for table in tables if not table.is_host_share}
    return Validation.of(
        rows,
        tables=scores,
        rows=rows,
        real_cards=Score.of(row for row in rows if row.table in has_card),
        refitted=refit(machines) if leave_out else None,
    )


def _score_table(
    table: Table, curves: Sequence[Curve], refitted: Coefficients | None
) -> tuple[TableScore, list[ScoredRow]]:
    curves = [curve.under(refitted or FITTED) for curve in curves]
    cases = [
        (row, seen, curve.args)
        for curve in curves
        for row, seen in zip(curve.rows, curve.observations, strict=True)
    ]
    cases.sort(key=lambda case: table.rows.index(case[0]))
    nominal = table.hardware()
    fitted = calibrate(nominal, [seen for row, seen, _ in cases if row.calibrate])
    rows = [_scored(table.id, *case, nominal, fitted) for case in cases]
    notes = sorted({caveat for curve in curves for caveat in curve.caveats})
    if not any(row.calibrate for row in table.rows):
        notes.append("No row is marked calibrate, so both scores are uncalibrated.")
    if any(row.counts_rounds for row in table.rows):
        notes.append("Rows with MTP count its rounds as tokens, whatever was kept.")
    score = TableScore.of(
        rows,
        id=table.id,
        source=table.source,
        label=table.label,
        hardware=fitted,
        contests=list(_contests(curves, nominal, fitted)),
        notes=notes,
        refitted=refitted,
    )
    return score, rows


def _summed_up(function: Callable[[list[float]], float], values: list[float]) -> float | None:
    return round(function(values), 4) if values else None


def _scored(
    table: str, row: Row, seen: Observation, args: str, nominal: Hardware, fitted: Hardware
) -> ScoredRow:
    predicted = seen.predicted_tg(fitted)
    uncalibrated, low, high = with_range(seen.predicted_tg, nominal)
    return ScoredRow(
        table=table,
        model=row.model,
        quant=row.quant,
        args=args,
        name=row.name or args,
        depth=row.depth,
        calibrate=row.calibrate,
        tg=row.tg,
        predicted_tg=rounded(predicted),
        error=round(predicted / row.tg - 1, 4),
        uncalibrated_tg=uncalibrated,
        uncalibrated_range=(low, high),
        uncalibrated_error=round(uncalibrated / row.tg - 1, 4),
        pp=row.pp,
        predicted_pp=rounded(seen.predicted_pp(fitted)) if row.pp else None,
        uncalibrated_pp=rounded(seen.predicted_pp(nominal)) if row.pp else None,
    )


def _contests(curves: Sequence[Curve], nominal: Hardware, fitted: Hardware) -> Iterator[Contest]:
    """Each curve of moved weights meets the -ngl curve that is nearest to it in VRAM, if near."""
    for ours in (curve for curve in curves if curve.moves_weights):
        rivals = [c for c in curves if c.moves_only_layers and c.setting == ours.setting]
        if rivals:
            stock = min(rivals, key=lambda curve: abs(curve.vram_bytes - ours.vram_bytes))
            is_fair = math.isclose(stock.vram_bytes, ours.vram_bytes, rel_tol=_SAME_VRAM)
            if is_fair and (contest := _contest(ours, stock, nominal, fitted)):
                yield contest


def _contest(ours: Curve, stock: Curve, nominal: Hardware, fitted: Hardware) -> Contest | None:
    their_depths, their_s = zip(*sorted((r.depth, 1 / r.tg) for r in stock.rows), strict=True)
    first, last = their_depths[0] - _SHORT_PROMPT, their_depths[-1] + _SHORT_PROMPT
    # Seconds a token, ours and stock's, at each of our depths that stock's rows reach.
    timed = {
        row.depth: (1 / row.tg, float(np.interp(row.depth, their_depths, their_s)))
        for row in ours.rows
        if first <= row.depth <= last
    }
    if not timed:
        return None
    depths = sorted(timed)
    clear = [depth for depth, pair in timed.items() if max(pair) / min(pair) > CLEAR_GAP]

    def predicted_lead(hardware: Hardware) -> Callable[[int], float]:
        mine, rival = ours.observations[0], stock.observations[0]
        return lambda depth: rival.token_s(hardware, depth) - mine.token_s(hardware, depth)

    def observed_lead(depth: int) -> float:
        return timed[depth][1] - timed[depth][0]

    def named_correctly(hardware: Hardware) -> int:
        return sum(predicted_lead(hardware)(depth) * observed_lead(depth) > 0 for depth in clear)

    observed = overtaking_depth(observed_lead, depths)
    predicted = overtaking_depth(predicted_lead(fitted), ours.observations[0].work.bends)
    return Contest(
        model=ours.rows[0].model,
        name=ours.rows[0].name or ours.args,
        weights_args=ours.args,
        layers_args=stock.args,
        depths=(depths[0], depths[-1]),
        observed_crossover=observed,
        predicted_crossover=predicted,
        crossover_agrees=crossovers_agree(predicted, observed, depths[0], depths[-1]),
        clear_gaps=len(clear),
        named_correctly=named_correctly(fitted),
        named_correctly_uncalibrated=named_correctly(nominal),
    )


def crossovers_agree(predicted: int | None, observed: int | None, first: int, last: int) -> bool:
    """Within a factor of 2. Outside the measured depths, only a bound was observed."""
    if observed is None:
        return predicted is None or predicted >= last / CROSSOVER_FACTOR
    if predicted is None:
        return False
    if observed == 0:
        return predicted <= max(first, _SHORT_PROMPT) * CROSSOVER_FACTOR
    return observed / CROSSOVER_FACTOR <= predicted <= observed * CROSSOVER_FACTOR
