"""Turning a command line into an arm: fitted once, then fixed flags that any build takes."""

from collections.abc import Iterable

from fitcheck.engine import Inspection
from fitcheck.engine.server import SERVING_FLAGS
from fitcheck.measure.results import Arm
from fitcheck.planning.lending import Loan, asks_to_lend
from fitcheck.planning.placement import layer_map
from fitcheck.planning.planner import place
from fitcheck.planning.request import Request
from fitcheck.units import to_mib

_MODEL_FLAGS = ("-m", "-hf", "-hff")


def make_arm(name: str, request: Request, depths: Iterable[int] = ()) -> tuple[Arm, Inspection]:
    placement, loaded = place(request)
    loan = Loan.of(request, (placement, loaded)) if asks_to_lend(request) else None
    line = request.line.parse(request.line.options.values(), loan.args if loan else placement.args)
    arm = Arm(
        name=name,
        args=line.without(*_MODEL_FLAGS, *SERVING_FLAGS).words,
        context=_chat_context(request, loaded),
        free_mib=sum(card.free_mib for card in placement.devices),
        vram_mib=sum(card.total_mib for card in placement.devices),
        fits=placement.fits,
        stage=placement.stage,
        cpu_weights_mib=placement.cpu_weights_mib,
        cpu_kv_mib=placement.cpu_kv_mib,
        host_mib=placement.host_mib,
        layer_map=layer_map(placement),
        depths=list(depths),
        lent_mib=to_mib(loan.lending.tiers[0].size_bytes) if loan and loan.lending.tiers else 0,
    )
    return arm, loaded


def _chat_context(request: Request, loaded: Inspection) -> int:
    """llama-server refuses a longer chat, however large its cache."""
    per_slot = int(request.line.value("--kv-unified-per-slot") or 0)
    return min(n for n in (loaded.sequence_context, loaded.trained_context, per_slot) if n > 0)


def with_defaults(request: Request, context: int) -> Request:
    """One slot, since one chat is timed, and `context` unless the user chose one."""
    if not request.line.has("-np"):
        request = request.with_("-np", "1")
    if not request.settings.context:
        trained = request.header.key("context_length", context)
        request = request.with_("-c", str(min(context, trained)))
    return request
