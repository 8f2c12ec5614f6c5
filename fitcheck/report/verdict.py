"""The first lines of a plan: whether it fits, the speed now, the speed on offer, and what to do."""

from collections.abc import Iterator, Sequence

from fitcheck.features.plan.forecast import PredictedPlan
from fitcheck.features.plan.offers import Gain, Offer
from fitcheck.speed.model import Speed


def opening(plan: PredictedPlan) -> Iterator[str]:
    yield f"{_verdict(plan)} ({plan.model}, context {plan.context:,})."
    whose = "your flags" if plan.order == "user" else "stock llama.cpp"
    if plan.now:
        yield f"Now, with {whose}: {speeds_text(plan.now)}, predicted."
    else:
        yield f"Now, with {whose}: it runs out of memory."
    if corrected := plan.diagnosis.corrected:
        speeds = speeds_text(corrected.predicted)
        yield f"Corrected: {speeds}, predicted. Changes: {'; '.join(corrected.changes)}."
    for each in plan.offers:
        build = "a patched build" if each.needs_patches else "any build"
        yield f"On offer, on {build}: {speeds_text(each.predicted, each.gains)}. {_sentence(each)}"
    yield f"What to do: {_advice(plan)}"


def tokens_per_s(value: float) -> str:
    return f"{value:,.{0 if value >= 20 else 1 if value >= 1 else 2}f}"


def speeds_text(speeds: Sequence[Speed], gains: Sequence[Gain] = ()) -> str:
    times = [
        f" ({gain.times:.1f}x; {gain.times_range[0]:.1f} to {gain.times_range[1]:.1f})"
        for gain in gains
    ] or [""]
    return (
        f"{tokens_per_s(speeds[0].tg)} tokens/s with the context empty{times[0]}, "
        f"{tokens_per_s(speeds[-1].tg)} with it full{times[-1]}"
    )


def _sentence(offer: Offer) -> str:
    return f"{offer.change[0].upper()}{offer.change[1:]}."


def _verdict(plan: PredictedPlan) -> str:
    if plan.verdict == "does not fit":
        short = " and ".join(
            f"{card.name} is {card.missing_mib:,} MiB short of its margin of "
            f"{card.margin_mib:,.0f} MiB"
            for card in plan.devices
            if card.missing_mib
        )
        clear_mib = min(card.free_mib - card.total_mib for card in plan.devices)
        may_start = f", though it may start, {clear_mib:,.0f} MiB clear" * (clear_mib >= 0)
        return f"Does not fit: {short}{may_start}"
    if plan.verdict == "does not run well":
        (problem,) = (each for each in plan.diagnosis.problems if each.kind == "host-ram")
        return f"Does not run well: the RAM is {problem.missing_mib:,} MiB short"
    if plan.cpu_kv_mib:
        return f"Fits, with {plan.cpu_kv_mib:,.0f} MiB of KV cache on the CPU"
    return "Fits, with no KV cache on the CPU" if plan.stage else "Fits, with nothing on the CPU"


def _advice(plan: PredictedPlan) -> str:
    diagnosis = plan.diagnosis
    if diagnosis.corrected:
        empty_tps = diagnosis.corrected.predicted[0].tg
        faster = [way for way in diagnosis.ways_out if way.predicted[0].tg > 1.1 * empty_tps]
        run = _preferring_lending(plan, "run the last line")
        if not faster:
            return f"{run}."
        others = " or ".join(f"{' '.join(way.flags)} (costs {way.costs})" for way in faster)
        least = tokens_per_s(faster[-1].predicted[0].tg)
        return f"{run}. Or, for {least} tokens/s or more, run your own flags with {others}."
    if diagnosis.problems:
        return "nothing that was tried mends this; `fitcheck advise` tries smaller quants too."
    if not plan.offers:
        return "change nothing; no placement here is predicted faster."
    plain = next((offer for offer in plan.offers if not offer.needs_patches), None)
    unpatched = _without_lending(plan, plain) if plain else "change nothing"
    return f"{_preferring_lending(plan, unpatched)}."


def _preferring_lending(plan: PredictedPlan, unpatched: str) -> str:
    if not any(offer.needs_patches for offer in plan.offers):
        return unpatched
    return {
        True: "run the command with lending",
        False: f"patch your build (`fitcheck patch`) and plan again; until then, {unpatched}",
        None: f"on a patched build, run the command with lending; on others, {unpatched}",
    }[plan.build_lends]


def _without_lending(plan: PredictedPlan, offer: Offer) -> str:
    advice = f"run {'the command on offer' if plan.order == 'user' else 'the last line'}"
    if offer.is_never_slower:
        return advice
    depth = plan.prediction.crossover_depth if plan.order != "user" else None
    length = f"past about {int(float(f'{depth:.2g}')):,} tokens" if depth else "long"
    return f"{advice} if your chats get {length}, and else change nothing"
