"""Advice as text."""

from collections import defaultdict
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table

from fitcheck.features.advise.results import Advice, LargestContext, Option, Speculation
from fitcheck.report.console import ToCommand, table
from fitcheck.report.plan import card_lines, generation_with_range, hardware_lines
from fitcheck.report.verdict import tokens_per_s


def print_advice(advice: Advice, out: Console, command: ToCommand) -> None:
    def paragraph(*lines: str) -> None:
        if lines:
            out.print("\n" + "\n".join(lines), soft_wrap=True)

    plan = advice.given.plan
    out.print(f"{advice.model}, context {plan.context:,}", style="bold", soft_wrap=True)
    out.print("\n".join(card_lines(plan)), soft_wrap=True)
    paragraph(f"Tokens/s at depth {advice.depth:,}, predicted; MiB on the CPU, planned:", "")
    out.print(_ranking(advice))
    paragraph(*_prices(advice))
    paragraph(*_rejections(advice), *_speculation(advice.speculation))
    paragraph(*(_context(context, advice.min_tps) for context in advice.contexts))
    paragraph(*hardware_lines(advice.hardware), *(f"Note: {note}" for note in advice.notes))
    if lent := advice.best_lending:
        paragraph(f"On a patched llama-server, with the same quality and context ({lent.change}):")
        paragraph(command(lent.plan.args))
    if best := advice.best:
        paragraph(
            "`fitcheck plan` with a row's flags gives its command, and --json gives them all.",
            f"The fastest {'without lending ' * bool(lent)}that costs neither quality nor context "
            f"({best.change}):",
        )
        paragraph(command(best.plan.args))
    elif any(option.runs and option.costs != "hardware" for option in advice.options):
        paragraph("Nothing runs on this machine without a loss of quality or context.")
    else:
        paragraph("None of these changes lets it run on this machine.")


def _ranking(advice: Advice) -> Table:
    result = table("Change", "Costs", "Generation", "Gain", "Prefill", "CPU", text_columns=2)
    options = [*advice.options, advice.given]
    for option in sorted(options, key=lambda each: (not each.runs, -each.predicted.tg)):
        speeds = [
            generation_with_range(option.predicted),
            f"{option.gain:.2f}x",
            tokens_per_s(option.predicted.pp),
        ]
        if not option.runs:
            speeds = ["RAM too small" if option.plan.fits else "does not fit", "", ""]
        costs = "" if option.costs in ("nothing", "convenience") else option.costs
        cpu_mib = option.plan.cpu_weights_mib + option.plan.cpu_kv_mib
        result.add_row(option.change, costs, *speeds, f"{cpu_mib:,.0f}")
    return result


def _prices(advice: Advice) -> Iterator[str]:
    for option in advice.options:
        flags = f" ({' '.join(option.flags)})" if option.flags else ""
        yield f"{option.change}{flags}{': ' * bool(option.price)}{option.price}{_ram(option)}"
    if advice.given.host_missing_mib:
        yield f"as given{_ram(advice.given)}"


def _ram(option: Option) -> str:
    missing_mib = option.host_missing_mib
    return f"; needs {missing_mib:,} MiB more RAM (--host-ram)" if missing_mib else ""


def _rejections(advice: Advice) -> Iterator[str]:
    names = defaultdict(list)
    for name, reason in advice.rejected.items():
        names[reason].append(name)
    for reason, each in names.items():
        yield f"Left out ({reason}): {', '.join(each)}."


def _speculation(speculation: Speculation | None) -> Iterator[str]:
    if not speculation:
        return
    switched = speculation.switched
    cpu_mib = switched.plan.cpu_weights_mib + switched.plan.cpu_kv_mib
    how = "Without it" if speculation.is_on else f"With {' '.join(switched.flags)}"
    verdict = f"pays where it speeds your text up by more than {speculation.break_even:.2f}x"
    if speculation.break_even < 1.005:
        verdict = "costs no speed by the memory that it takes"
    yield (
        f"Speculation is {'on' if speculation.is_on else 'off'}, and its gain is not predicted. "
        f"{how}, {cpu_mib:,.0f} MiB are on the CPU, so {speculation.kind} {verdict}."
    )


def _context(context: LargestContext, min_tps: float | None) -> str:
    goal = "wholly on the card"
    if context.goal == "min-tps":
        goal = f"that keeps {min_tps:g} tokens/s when full"
    flags = f" ({' '.join(context.flags)})" if context.flags else ""
    if not context.predicted:
        return f"Largest context {goal}: none{flags}."
    limit = ", all that the model was trained for" if context.is_trained_limit else ""
    speed = tokens_per_s(context.predicted.tg)
    return f"Largest context {goal}: {context.tokens:,}{limit}{flags}, {speed} tokens/s predicted."
