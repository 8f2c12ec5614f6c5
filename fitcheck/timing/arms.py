"""An arm is one placement to time: fitted once, then fixed as flags that any build takes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fitcheck.base.errors import BadInputError
from fitcheck.base.units import MIB, TIB, to_mib
from fitcheck.engine import Inspection
from fitcheck.fit.limits import check_implied_context
from fitcheck.fit.placed import Loan, place, spelt_for
from fitcheck.fit.placement import layer_map
from fitcheck.fit.request import Request, open_request
from fitcheck.fit.rig import Rig
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import MODEL_FLAGS
from fitcheck.flags.trials import trial_line, with_inherited_flags
from fitcheck.timing.results import Arm

DEFAULT_CONTEXT = 32768
_SIXTEEN_GB_CARD_BYTES = 15500 * MIB
_SHARE_THAT_FITS = 0.7  # of a model that a 16 GB card would hold whole
_MIN_CONTEXT = 512  # the method leaves the last 256 tokens of a context empty


def make_arm(name: str, request: Request, depths: Iterable[int] = ()) -> tuple[Arm, Inspection]:
    check_implied_context(request.line, request.header)  # the user's own arm may have changed it
    if request.settings.projector:  # -hf or a URL brings one along, and the arm has neither
        request = request.with_("--mmproj", request.settings.projector)
    placed = place(request)
    placement, loaded = placed.placement, placed.loaded
    loan = Loan.of(placed) if request.asks_to_lend else None
    line = (loan.placed if loan else placed).line
    arm = Arm(
        name=name,
        args=trial_line(line).without(*MODEL_FLAGS, "--fit-order").words,
        context=placed.chat_tokens,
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
        slots=loaded.slots,
        cards=len(loaded.cards),
        has_projector=bool(request.settings.projector),
    )
    return arm, loaded


def with_defaults(request: Request, context: int = DEFAULT_CONTEXT) -> Request:
    """One slot, since one chat is timed, and `context` unless the user chose one."""
    if not request.line.has("-np"):
        request = request.with_("-np", "1")
    if not request.settings.context:
        trained = request.header.key("context_length", context)
        request = request.with_("-c", str(min(context, trained)))
    return request


@contextmanager
def open_timed(
    rig: Rig, line: CommandLine, context: int = DEFAULT_CONTEXT, *, roomy: bool = False
) -> Iterator[Request]:
    """Where the rig has no card, simulate one that is too small for the model, unless `roomy`."""
    line = with_inherited_flags(line)
    with open_request(rig if rig.has_card else rig.with_card(TIB), line) as given:
        request = with_defaults(given, context)
        if not (rig.has_card or roomy):
            whole_bytes = needed_bytes(request)
            smaller_bytes = int(whole_bytes * _SHARE_THAT_FITS / MIB) * MIB
            is_large = whole_bytes > _SIXTEEN_GB_CARD_BYTES
            card_bytes = _SIXTEEN_GB_CARD_BYTES if is_large else smaller_bytes
            request = request.on(request.rig.with_card(card_bytes))
        yield request


def needed_bytes(request: Request) -> int:
    """The free memory that would hold the whole model."""
    cards = request.inspect(request.line.with_("-ngl", "all")).cards
    return sum(card.total_bytes + card.margin_bytes for card in cards)


def trial_arm(name: str, request: Request) -> tuple[Arm, Inspection]:
    """The placement as fixed flags, since the build that runs it may be unpatched."""
    arm, loaded = make_arm(name, request)
    if not loaded.cards:
        raise BadInputError("this command line uses no card, so there is nothing to place")
    if arm.context < _MIN_CONTEXT:
        raise BadInputError(f"-c: a chat of {arm.context} tokens is too short; try {_MIN_CONTEXT}")
    return arm, loaded


def command_for(request: Request, args: list[str]) -> list[str]:
    """An arm's flags with the model, and with the address, keys and all else that a trial drops."""
    tried = (*trial_line(request.line).arguments, *CommandLine.parse(args).arguments)
    in_trials = {argument.flag for argument in tried}
    serving = request.line.without(*in_trials, *MODEL_FLAGS, "--mmproj-url").words
    model = f"{request.name}.gguf" if request.is_builtin else request.settings.model
    words = spelt_for(request, CommandLine.parse([*args, *serving]))
    return [request.rig.program("llama-server"), "-m", model, *words]
