"""The arms of `fitcheck bench`: orders at equal VRAM."""

import logging
import shlex
from collections.abc import Sequence

from fitcheck.engine import Card
from fitcheck.engine.builds import can_lend
from fitcheck.errors import BadInputError
from fitcheck.measure.arms import make_arm
from fitcheck.measure.results import Arm, Method
from fitcheck.measure.rig import Rig
from fitcheck.measure.rivals import RIVALS, rival_flags
from fitcheck.measure.timing import full_depth
from fitcheck.planning.lending import LEND_FLAGS, Loan
from fitcheck.planning.planner import place
from fitcheck.planning.request import Request
from fitcheck.units import MIB

STOCK = "layers"
ORDERS = ("ffn", "ffn-only", "weights", STOCK)
LEND = "lend"
_PINNED_FLAGS = ("--load-mode", "none")  # without mmap, the host's weights lie in pinned memory
# The ladder's placement, run in other ways.
_VARIANTS = {
    LEND: LEND_FLAGS,
    "pinned": _PINNED_FLAGS,
    "lend-pinned": (*LEND_FLAGS, *_PINNED_FLAGS),
}
ARM_NAMES = (*ORDERS, *RIVALS, *_VARIANTS)
_USUAL_ARMS = (*ORDERS, "pr-ladder", "n-cpu-ffn", "layer-by-layer")
DEFAULT_CONTEXT = 32768

_SIXTEEN_GB_CARD_BYTES = 15500 * MIB
_SHARE_THAT_FITS = 0.7  # of a model that a 16 GB card would hold whole
_MAP_STEPS = 40


def size_card(rig: Rig, request: Request) -> None:
    """Where nobody chose a card, simulate one that is too small for the model."""
    if not rig.is_sized:
        needed_bytes = _needed_bytes(request)
        smaller_bytes = int(needed_bytes * _SHARE_THAT_FITS / MIB) * MIB
        is_large = needed_bytes > _SIXTEEN_GB_CARD_BYTES
        rig.resize(_SIXTEEN_GB_CARD_BYTES if is_large else smaller_bytes)


def depth_arms(rig: Rig, request: Request, asked: Sequence[str], *, quick: bool) -> Sequence[str]:
    """Those asked for, or else the usual ones, with `lend` among them where it can lend."""
    lending = [name for name in asked if "--kv-lend" in _VARIANTS.get(name, ())]
    if asked and not lending:
        return asked
    obstacle = _lending_obstacle(rig, request)
    if asked and obstacle:
        raise BadInputError(f"--arm {lending[0]}: {obstacle}")
    if obstacle:
        logging.getLogger(__name__).warning("The arm lend is left out: %s.", obstacle)
    usual = ("ffn", STOCK) if quick else _USUAL_ARMS
    return asked or [*usual, *[LEND] * (not obstacle)]


def _lending_obstacle(rig: Rig, request: Request) -> str:
    if rig.bin_dir and not can_lend(rig.bin_dir):
        return f"the llama-server in {rig.bin_dir} has no --kv-lend; see `fitcheck patch`"
    ladder = request.with_("--fit-order", "ffn")
    placed = place(ladder)
    # A model that fits whole gets a message of its own.
    return Loan.of(ladder, placed).lending.obstacle if placed[0].stage else ""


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
    needed_bytes = _needed_bytes(request)
    arms = []
    for step in range(_MAP_STEPS, 0, -1):
        request.engine.use_cards([Card(needed_bytes * step // _MAP_STEPS)])
        arms += [arm for name in names if (arm := _arm(name, request)).fits]
    return arms


def _needed_bytes(request: Request) -> int:
    cards = request.inspect(request.line.with_("-ngl", "all")).cards
    return sum(card.total_bytes + card.margin_bytes for card in cards)


def _arm(name: str, request: Request) -> Arm:
    """`name` is an order, a variant of the ladder, a rival, or NAME=FLAGS."""
    if name in ORDERS:
        flags = ["--fit-order", name]
    elif name in _VARIANTS:
        flags = ["--fit-order", "ffn", *_VARIANTS[name]]
    elif name in RIVALS:
        flags = rival_flags(name, request)
    elif "=" in name and not name.startswith("-"):
        name, text = name.split("=", 1)
        try:
            flags = shlex.split(text)
        except ValueError as error:
            raise BadInputError(f"--arm {name}: {error}") from error
    else:
        raise BadInputError(f"--arm {name}: choose from {', '.join(ARM_NAMES)}, or NAME='FLAGS'")
    return make_arm(name, request.with_(*flags))[0]
