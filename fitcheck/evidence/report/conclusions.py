"""The opening of the reviewer's report: a conclusion, its limits, and the objections to PR 29027.

Every figure here is computed from the evidence that the page goes on to show.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fitcheck.base.sections import Section
from fitcheck.changes.text import listed
from fitcheck.evidence.study.results import Study
from fitcheck.evidence.study.summary import LEND_LOSS, summarise
from fitcheck.evidence.verify import text as verification
from fitcheck.evidence.verify.results import Verdict
from fitcheck.programs.patching import series, series_digest
from fitcheck.timing.results import LEND, Arm, Results
from fitcheck.timing.summary import Phase, Ratio, ratio, stock_for

YOURS, OURS = "yours", "the project's"
_UNCHECKED = "The project has saved no verification of these patches. Run fitcheck verify."
_NOT_ROBUST = "Objection 1: it is not robust"
_ONE_GPU = "Objection 2: it does not handle several GPUs"
_ARMS = {"ffn": "the ordering alone", LEND: "with lending"}


@dataclass(frozen=True)
class ReportSources:
    """A part that was skipped is empty, or None."""

    results: dict[str, list[Results]]  # by whose they are
    saved_verdict: Verdict | None  # of the project's verification of these patches
    own_verdict: Verdict | None
    study: Study | None


@dataclass(frozen=True)
class _Contrast:
    """One arm against stock, at the first and the last depth that it was timed at."""

    whose: str
    results: Results
    arm: Arm
    stock: Arm

    def at(self, end: int, phase: Phase = "generation") -> Ratio | None:
        return ratio(self.arm, self.stock, self.arm.depths[end], phase)

    def cell(self, end: int, phase: Phase = "generation") -> str:
        if not (found := self.at(end, phase)):
            return "-"
        mark = "~" if found.within_noise else ""
        return f"{mark}{found.times_as_fast:.2f}x at {self.arm.depths[end]:,}"


def opening(evidence: ReportSources) -> list[Section]:
    curves = list(_curves(evidence))
    return [
        Section(
            "Conclusion",
            "Against stock --fit at equal VRAM, from the evidence below.",
            notes=[*_findings(curves), *_predicted(evidence.study), *_checked(evidence)],
        ),
        Section(
            "Its limits", "What this evidence does not show.", notes=list(_limits(evidence, curves))
        ),
        Section(
            "Your results beside the project's",
            "Times stock's speed, at so many tokens in the cache. ~ is within noise. The host's "
            "share leaves out the card, so it overstates a ratio and has no prefill.",
            ["Whose", "Label", "Card", "Model", "Arm", "Shallowest", "Deepest", "Prefill"],
            [_row(curve) for curve in curves],
        ),
        *_objections(evidence),
    ]


def _curves(evidence: ReportSources) -> Iterator[_Contrast]:
    for whose, all_results in evidence.results.items():
        for results in (each for each in all_results if each.kind == "depth"):
            for arm in (arm for arm in results.arms if arm.name in _ARMS and arm.samples):
                if (stock := stock_for(results, arm)) and stock.samples:
                    yield _Contrast(whose, results, arm, stock)


def _row(curve: _Contrast) -> list[str]:
    results = curve.results
    card = f"{results.machine.gpu}, {curve.arm.free_mib:,.0f} MiB free"
    prefill = curve.cell(0, "prefill") if results.label == "measured" else "-"
    setting = [curve.whose, results.label, card, results.model, curve.arm.name]
    return [*setting, curve.cell(0), curve.cell(-1), prefill]


def _findings(curves: Sequence[_Contrast]) -> Iterator[str]:
    groups = defaultdict(list)
    for curve in curves:
        groups[curve.whose, curve.results.label, curve.arm.name].append(curve)
    for (whose, label, arm), group in groups.items():
        deep = [curve for curve in group if len(curve.arm.depths) > 1]
        spans = [_span(deep, -1, "at the greatest depth"), _span(group, 0, "at the least depth")]
        ratios = [ratio(c.arm, c.stock, depth) for c in group for depth in c.arm.depths]
        timed = [each for each in ratios if each]
        losses = sum(each.times_as_fast < 1 and not each.within_noise for each in timed)
        what = "generation" if label == "measured" else "the CPU's part of generation alone"
        lost = f"It loses beyond noise at {losses} of the {len(timed)} depths timed."
        yield (
            f"{whose.capitalize()} ({label}), {_ARMS[arm]}: {what} runs "
            f"{' and '.join(filter(None, spans))}. "
            f"{lost if losses else 'It loses beyond noise at no depth that was timed.'}"
        )


def _span(curves: Sequence[_Contrast], end: int, where: str) -> str:
    ratios = sorted(found.times_as_fast for curve in curves if (found := curve.at(end)))
    ends = dict.fromkeys(f"{value:.2f}" for value in (*ratios[:1], *ratios[-1:]))
    return f"{' to '.join(ends)} times as fast {where}" if ratios else ""


def _predicted(study: Study | None) -> Iterator[str]:
    summary = summarise(study) if study else None
    if not summary:
        return
    empty, *_, full = summary.overall.by_depth
    if empty and full:
        yield (
            f"Over {full.cells:,} other settings and machines (predicted), the ordering alone wins "
            f"{full.wins:.1%} with the context full, and loses {empty.losses:.1%} with it empty."
        )
    if lend := summary.lend:
        share, alike = lend.losing_share, ""
        if lend.unpatched_losing_share is not None:
            share = lend.unpatched_losing_share
            alike = f", or {lend.losing_share:.1%} if stock gets our CPU kernel too"
        yield (
            f"With lending (predicted), {share:.1%} of them lose by more than {LEND_LOSS:.0%} at "
            f"some depth{alike}."
        )


def _checked(evidence: ReportSources) -> Iterator[str]:
    saved = evidence.saved_verdict
    yield (
        f"The project's saved verification: {verification.summary(saved)}" if saved else _UNCHECKED
    )
    if evidence.own_verdict:
        yield f"The matrix, on your machine: {verification.summary(evidence.own_verdict)}"


def _limits(evidence: ReportSources, curves: Sequence[_Contrast]) -> Iterator[str]:
    real = [curve for curve in curves if curve.results.label == "measured"]
    for arm, called in _ARMS.items():
        cards = sorted({curve.results.machine.gpu for curve in real if curve.arm.name == arm})
        yield f"Real GPUs timed, {called}: {' and '.join(cards) or 'none'}."
    yield from _age(real)
    if any(curve.whose == OURS and curve.arm.name == LEND for curve in real):
        yield "The project's card is a capped server card: a desktop gains less from lending."
    own = evidence.results.get(YOURS, [])
    if not any(results.label == "measured" for results in own):
        yield "None of your own timings here is from a real GPU." if own else "You timed nothing."
    if any(curve.results.weights == "generated" for curve in curves):
        yield "Built-in models are timed with generated weights of the real shapes and types."
    yield "--fit applies the new order only to a dense model on one GPU."
    if evidence.study:
        yield "Predictions come from a speed model. Run fitcheck validate to see its errors."


def _age(real: Sequence[_Contrast]) -> Iterator[str]:
    """A timing vouches only for the patches that it ran."""
    digest = series_digest()
    todays = [curve for curve in real if curve.results.machine.patches == digest]
    earlier = defaultdict(set)
    for results in (curve.results for curve in real if curve.results.machine.patches != digest):
        earlier[results.machine.gpu].add(f"{results.date} ({results.machine.patches})")
    for gpu, runs in sorted(earlier.items()):
        yield (
            f"The runs on the {gpu} of {listed(sorted(runs))} had earlier patches than today's "
            f"({digest})."
        )
    untimed = [] if any(curve.arm.name == LEND for curve in todays) else ["lending"]
    if not any(curve.results.machine.has_few_kernel for curve in todays):
        untimed += ["CPU kernel", "pinning"]
    if untimed:
        yield f"No run here has timed today's {listed(untimed)} on a real GPU."


def _verified_objections(verdict: Verdict | None) -> Iterator[Section]:
    if not verdict:
        yield from (Section(title, _UNCHECKED) for title in (_NOT_ROBUST, _ONE_GPU))
        return
    saved = f"{verdict.label}: the project's saved run. Run fitcheck verify to repeat it."
    yield Section(
        _NOT_ROBUST,
        saved,
        ["Suite", "Fits"],
        [[suite, f"{fits:,}"] for suite, fits in verdict.fits_by_suite.items()],
        [
            "A checker that is written apart from the patch test-loads each fit's flags. A fit "
            "must meet any target that stock meets, keep flash attention where stock does, and "
            "leave no more KV cache on the CPU.",
            verification.summary(verdict),
            *verification.search_lines(verdict),
        ],
    )
    as_stock = sum(cell.stage is None for cell in verdict.matrix)
    yield Section(
        _ONE_GPU,
        saved,
        notes=[
            "True, and it does not try: with several GPUs, a MoE model or a placement by hand, "
            "stock's search runs as before.",
            f"{verdict.fits_by_suite.get('unchanged', 0):,} fits of the suite 'unchanged' and "
            f"{as_stock:,} of the matrix are held to the unpatched fit.cpp, flag for flag.",
        ],
    )


def _objections(evidence: ReportSources) -> Iterator[Section]:
    yield from _verified_objections(evidence.saved_verdict)
    yield Section(
        "Objection 3: it costs too much to review",
        "Counted in the installed series.",
        ["Patch", "Lines added", "Lines removed", "Lines of tests"],
        [[patch.stem, *map(str, _size(patch.read_text()))] for patch in series()],
        [
            "The first two are the ordering, and llama.cpp builds without any of the others.",
            "The ordering's test, test-fit-ladder, runs under ctest with no model and no GPU.",
        ],
    )
    machines = {
        (f"{results.label}: {results.machine.gpu}, {results.machine.cpu}", whose)
        for whose, all_results in evidence.results.items()
        for results in all_results
        if any(arm.samples for arm in results.arms)
    }
    yield Section(
        "Objection 4: it was shown on one machine",
        "The machines timed on this page, then the predictions for others.",
        notes=[
            *(f"{machine} ({whose})" for machine, whose in sorted(machines)),
            *_predicted(evidence.study),
            "Run fitcheck validate to compare the order with speeds that others have published.",
        ],
    )


def _size(patch: str) -> tuple[int, int, int]:
    """The lines added and removed outside tests/, and those added to it."""
    added = removed = tests = 0
    for diff in patch.split("\ndiff --git a/")[1:]:
        hunks = diff.partition("\n@@")[2]
        plus, minus = (len(re.findall(rf"^\{sign}", hunks, re.MULTILINE)) for sign in "+-")
        if diff.startswith("tests/"):
            tests += plus
        else:
            added, removed = added + plus, removed + minus
    return added, removed, tests
