"""The views of `fitcheck bench`: which arms each compares, at equal VRAM."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fitcheck.base.console import Progress
from fitcheck.base.errors import BadInputError, FitcheckError
from fitcheck.base.needs import announce
from fitcheck.base.redaction import note_secrets
from fitcheck.base.typed import words_of
from fitcheck.base.units import MIB, to_mib
from fitcheck.changes.spread import spread
from fitcheck.engine import Engine
from fitcheck.fit.limits import check_patterns
from fitcheck.fit.moves import RIVALS, rival_flags
from fitcheck.fit.placed import Loan, place
from fitcheck.fit.request import Request
from fitcheck.fit.rig import Rig
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import MODEL_FLAGS, WITH_LENDING, WITH_MTP
from fitcheck.timing.arms import make_arm, needed_bytes, open_timed
from fitcheck.timing.campaign import (
    Campaign,
    Question,
    for_arms,
    require_ram,
    weights_file,
    weights_to_write,
)
from fitcheck.timing.results import LEND, MTP, STOCK, Arm, Method, RealMemory, Results
from fitcheck.timing.timer import full_depth

ORDERS = ("ffn", "ffn-only", "weights", STOCK)
_PINNED_FLAGS = ("--load-mode", "none")  # without mmap, the host's weights lie in pinned memory
# The ladder's placement, run in other ways.
_VARIANTS = {
    LEND: WITH_LENDING,
    "pinned": _PINNED_FLAGS,
    "lend-pinned": (*WITH_LENDING, *_PINNED_FLAGS),
}
ARM_NAMES = (*ORDERS, *RIVALS, *_VARIANTS)
_USUAL_ARMS = (*ORDERS, "pr-ladder", "n-cpu-ffn", "layer-by-layer")
_HEADLINE_ARMS = (STOCK, "pr-ladder", LEND)  # which are also timed with MTP
_NO_KERNEL, _NO_PINNING = "no-kernel", "no-pinning"
SUFFIXES = (MTP, _NO_KERNEL, _NO_PINNING)  # of an arm's name, each after a +
# What people run today, so they run as an unpatched build does.
_UNPATCHED_ARMS = (STOCK, "pr-ladder", "n-cpu-ffn")
_MAP_STEPS = 40


def bench(question: Question, rig: Rig, line: CommandLine, progress: Progress) -> Results:
    """Answer `question`, going on from whatever its file holds of the answer already."""
    if question.kind == "memory" and rig.bin_dir:
        raise BadInputError("--llama-bin does not apply: the view memory loads with our own build")
    with (
        open_timed(rig, line, roomy=question.kind == "map") as given,
        Campaign.open(question, for_arms(given), progress) as campaign,
    ):
        if not campaign.resume():
            progress("planning", 0, 1)
            campaign.results.arms = _design(question, campaign.request, campaign.results.method)
            require_ram(campaign.results.arms if question.kind != "map" else [])
            campaign.save()
        for arm in campaign.results.arms if question.kind == "memory" else []:
            if not (arm.real_memory or arm.failure):
                announce(writes=weights_to_write(given))
                _check_memory(campaign.request, weights_file(given, progress), arm)
                campaign.save()
        campaign.take_turns()
        return campaign.results


def _design(question: Question, request: Request, method: Method) -> list[Arm]:
    names = question.arms or ("ffn", STOCK)
    if len({name.partition("=")[0] for name in names}) < len(names):
        raise BadInputError("--arm: two arms have the same name")
    if question.kind == "map":
        return by_vram(request, names)
    if question.kind == "memory":
        return untimed(request, names)
    context = request.settings.context
    if question.kind == "context":
        quick_sizes = [max(1024, context // 4), context] if question.quick else []
        return by_context(request, names, question.sizes or quick_sizes, method)
    names = depth_arms(request, question.arms, quick=question.quick)
    return by_depth(
        request, names, question.sizes or ([0, context] if question.quick else []), method
    )


def depth_arms(request: Request, asked: Sequence[str], *, quick: bool) -> Sequence[str]:
    """Those asked for, or else the usual ones, with `lend` among them where it can lend."""
    lending = [name for name in asked if "--kv-lend" in _VARIANTS.get(name.split("+")[0], ())]
    if asked and not lending:
        return asked
    obstacle = _lending_obstacle(request)
    if asked and obstacle:
        raise BadInputError(f"--arm {lending[0]}: {obstacle}")
    if obstacle:
        logging.getLogger(__name__).warning("The arm lend is left out: %s.", obstacle)
    if asked:
        return asked
    names = [*(("ffn", STOCK) if quick else _USUAL_ARMS), *([] if obstacle else [LEND])]
    if request.header.has_mtp_layer and not (quick or request.speculation):
        names += [f"{name}+{MTP}" for name in _HEADLINE_ARMS if name in names]
    return names


def _lending_obstacle(request: Request) -> str:
    if request.rig.can_lend is False:
        return f"the llama-server in {request.rig.bin_dir} has no --kv-lend; see `fitcheck patch`"
    placed = place(_in_ffn_order(request))
    # A model that fits whole gets a message of its own.
    return Loan.of(placed).obstacle if placed.placement.stage else ""


def _in_ffn_order(request: Request) -> Request:
    """On several cards, --fit is stock's, so the order is spelt out as `plan` prints it."""
    if len(request.rig.card_names) > 1 and (placed := spread(request)).has_room:
        return request.changed(placed.line)
    return request.with_("--fit-order", "ffn")


def by_depth(
    request: Request, names: Sequence[str], depths: Sequence[int], method: Method
) -> list[Arm]:
    """Each order placed once for the whole context, and timed as the cache fills."""
    arms = [_arm(name, request) for name in names]
    if all(arm.stage == 0 for arm in arms):
        raise BadInputError(
            f"{request.name} fits whole, so every order gives the same placement; "
            "raise -c, or shrink the card with --cap or --vram"
        )
    for arm in arms:
        full = full_depth(arm.context, method)
        wanted = depths or [0, arm.context // 16, arm.context // 4, arm.context // 2, full]
        arm.depths = sorted({min(max(depth, method.prefill_tokens), full) for depth in wanted})
    return arms


def by_context(
    request: Request, names: Sequence[str], contexts: Sequence[int], method: Method
) -> list[Arm]:
    """Each order fitted afresh for each context, and timed with that context full."""
    largest = request.settings.context
    sizes = sorted(
        set(contexts or [max(1024, largest * n // 8 // 256 * 256) for n in (1, 2, 4, 8)])
    )
    arms = [_arm(name, request.with_("-c", str(size))) for size in sizes for name in names]
    for arm in arms:
        arm.depths = [full_depth(arm.context, method)]
    return arms


def untimed(request: Request, names: Sequence[str]) -> list[Arm]:
    """Orders alone: only they can be fitted again on a simulated card."""
    if others := [name for name in names if name not in ORDERS]:
        raise BadInputError(f"--arm {others[0]}: this view takes {', '.join(ORDERS)}")
    return [_arm(name, request) for name in names]


def by_vram(request: Request, names: Sequence[str]) -> list[Arm]:
    """Each order on ever smaller simulated cards. Planned only: nothing is timed."""
    whole_bytes = needed_bytes(request)
    arms = []
    for step in range(_MAP_STEPS, 0, -1):
        request = request.on(request.rig.with_card(whole_bytes * step // _MAP_STEPS))
        arms += [arm for name in names if (arm := _arm(name, request)).fits]
    return arms


def _arm(name: str, request: Request) -> Arm:
    """`name` is an order, a variant of the ladder or a rival, with any suffixes, or NAME=FLAGS."""
    if "=" in name and not name.startswith("-"):
        name, text = name.split("=", 1)
        return _own_arm(name, text, request)
    base, *suffixes = name.split("+")
    if base not in ARM_NAMES:
        raise BadInputError(f"--arm {name}: choose from {', '.join(ARM_NAMES)}, or NAME='FLAGS'")
    if not set(suffixes) <= set(SUFFIXES):
        raise BadInputError(f"--arm {name}: after a +, choose from {', '.join(SUFFIXES)}")
    if MTP in suffixes and not request.header.has_mtp_layer:
        raise BadInputError(f"--arm {name}: {request.name} has no MTP layer")
    if MTP in suffixes:
        request = request.with_(*WITH_MTP)
    is_unpatched = base in _UNPATCHED_ARMS
    if base in RIVALS:
        request = request.with_(*rival_flags(base, request))
    elif base == "ffn" or base in _VARIANTS:
        request = _in_ffn_order(request.with_(*_VARIANTS.get(base, ())))
    else:
        request = request.with_("--fit-order", base)
    if _NO_PINNING in suffixes or (is_unpatched and not request.line.has("--load-mode")):
        request = request.with_("--load-mode", "mmap")
    arm, _ = make_arm(name, request)
    arm.kernel_off = is_unpatched or _NO_KERNEL in suffixes
    return arm


def _own_arm(name: str, text: str, request: Request) -> Arm:
    flags = words_of(text, f"--arm {name}")
    note_secrets(flags)
    if CommandLine.parse(flags).has(*MODEL_FLAGS):
        raise BadInputError(f"--arm {name}: it names a model, or a word belongs to no flag")
    request = request.with_(*flags)
    check_patterns(request.engine, request.line, request.header)
    return make_arm(name, request)[0]


def _check_memory(request: Request, model: Path, arm: Arm) -> None:
    """Load the arm for real, and plan it again on a simulated card with the same free memory."""
    args = ["-m", str(model), *arm.args]
    cards, variables = request.rig.with_card(round(arm.free_mib * MIB)).cards, request.rig.variables
    with Engine(cards, variables=variables) as simulated:
        simulated_bytes = simulated.inspect(args).cards[0].total_bytes
        line = request.line.with_("-m", str(model), "--fit-order", arm.name)
        flags = simulated.fit(line.for_engine).flags
    request.engine.close()  # a new process, so that the driver's pools start empty
    try:
        with Engine(request.rig.serving_cards, variables=variables) as engine:
            run = engine.run(args)
    except FitcheckError as error:
        arm.failure = str(error)
        return
    card = run.memory[0]
    arm.real_memory = RealMemory(
        allocated_mib=to_mib(card.total_bytes),
        taken_mib=to_mib(run.taken_bytes[card.name]),
        simulated_mib=to_mib(simulated_bytes),
        same_placement=CommandLine.parse(arm.args).includes(flags),
    )
