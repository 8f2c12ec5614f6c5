"""Measures what each way of freeing VRAM costs, each against a base that lacks only it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fitcheck.base.console import Progress
from fitcheck.base.errors import BadInputError
from fitcheck.base.turn import DEFAULT_DRAFTS
from fitcheck.engine import HOST, Tensor
from fitcheck.engine.results import size_bytes
from fitcheck.fit.moves import Weights
from fitcheck.fit.placed import place
from fitcheck.fit.request import Request
from fitcheck.fit.rig import Rig
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import WITH_MTP
from fitcheck.timing.arms import make_arm, open_timed
from fitcheck.timing.campaign import Campaign, Question, for_arms
from fitcheck.timing.results import Arm, Method, Results, TimedLever
from fitcheck.timing.timer import full_depth

_DEFAULT_CONTEXT = 16384
_MTP_FLAGS = (*WITH_MTP, "--spec-draft-n-max", str(DEFAULT_DRAFTS))

# µs per token per MiB from llama.cpp PR 29027: Qwen3.8 27B UD-Q4_K_M at 60k context.
_PUBLISHED = {
    "FFN, K-quants": "12",
    "FFN, IQ3/Q3": "16.5",
    "rest of a layer, whole": "13.5-15",
    "output": "12",
    "output, MTP on": "13.5-23",
    "MTP layer's FFN": "15-20",
    "-ngl": "25-33",
}


def cost(question: Question, rig: Rig, line: CommandLine, progress: Progress) -> Results:
    with (
        open_timed(rig, line, _DEFAULT_CONTEXT, roomy=True) as given,
        Campaign.open(question, for_arms(given), progress) as campaign,
    ):
        if not campaign.resume():
            progress("planning", 0, 1)
            results, layers = campaign.results, 4 if question.quick else 8
            results.arms, results.levers = design(campaign.request, results.method, layers)
        campaign.take_turns()
        return campaign.results


def quant_family(tensor_type: str) -> str:
    name = tensor_type.upper()
    if name.startswith(("IQ3", "Q3")):
        return "IQ3/Q3"
    return "K-quants" if name in ("Q4_K", "Q5_K", "Q6_K") else name.split("_")[0]


@dataclass
class _Design:
    method: Method
    arms: dict[str, Arm] = field(default_factory=dict)
    levers: list[TimedLever] = field(default_factory=list)

    def arm(self, name: str, request: Request, flags: list[str]) -> str:
        self.arms[name] = make_arm(name, request.with_(*flags))[0]
        return name

    def lever(self, stage: int, base: str, moved: str, depth: int | None = None) -> None:
        full = full_depth(self.arms[base].context, self.method)
        depth = depth or min(self.method.prefill_tokens, full)
        for name in (base, moved):
            self.arms[name].depths = sorted({*self.arms[name].depths, depth})
        self.levers.append(TimedLever(moved, stage, base, moved, depth, _PUBLISHED.get(moved, "")))


def design(
    request: Request, method: Method, lever_layers: int
) -> tuple[list[Arm], list[TimedLever]]:
    """Each lever moves about `lever_layers` layers' worth, enough to stand out from the noise."""
    result = _Design(method)
    weights = Weights.of(request)
    if weights.loaded.experts or len(weights.loaded.cards) > 1:
        raise BadInputError(f"{request.name}: the costs are those of a dense model on one card")
    base = _base(request, weights)
    result.arm("base", request, weights.flags(base))

    layers = weights.largest_ffn_first
    _ffn_levers(result, request, weights, base, lever_layers)

    chosen = layers[:lever_layers]
    without_ffn = [*base, *_each(weights.ffn, chosen)]
    result.arm("FFNs off", request, weights.flags(without_ffn))
    parts = {"matrices": weights.other_matrices, "whole": weights.remainder}
    for name, part in parts.items():
        flags = weights.flags([*without_ffn, *_each(part, chosen)])
        result.lever(2, "FFNs off", result.arm(f"rest of a layer, {name}", request, flags))

    flags = weights.flags([*base, *weights.output])
    result.lever(3, "base", result.arm("output", request, flags))
    if weights.ngl_all - 1 > weights.loaded.main_layers:
        _mtp_levers(result, request.with_(*_MTP_FLAGS))

    result.arm("-ngl", request, weights.flags(base, dropped_layers=lever_layers))
    full = full_depth(result.arms["base"].context, method)
    short = min(method.prefill_tokens, full)
    for depth in sorted({short, max(full // 4, short), full}):
        result.lever(5, "base", "-ngl", depth)
    return [arm for arm in result.arms.values() if arm.depths], result.levers


def _each(part: Callable[[int], list[Tensor]], layers: Iterable[int]) -> list[Tensor]:
    return list(itertools.chain.from_iterable(map(part, layers)))


def _base(request: Request, weights: Weights) -> list[Tensor]:
    """What must move for the model to fit, and at least one FFN.

    The first weight to move enlarges the compute buffer and wakes the CPU's threads. With one
    FFN in the base, no lever is charged for that.
    """
    placed = place(request.with_("--fit-order", "ffn"))
    if placed.placement.stage > 1 or not placed.loaded.fits:
        raise BadInputError(
            f"{request.name} needs more than its FFNs off this card, which leaves no lever "
            "to measure; lower -c or take a smaller model"
        )
    moved = {t.layer for t in placed.loaded.tensors if t.device == HOST and t.role == "layer"}
    return _each(weights.ffn, moved or weights.largest_ffn_first[:1])


def _ffn_levers(
    result: _Design, request: Request, weights: Weights, base: list[Tensor], lever_layers: int
) -> None:
    families: dict[str, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for matrix in _each(weights.ffn, weights.largest_ffn_first):
        if matrix not in base:
            families[quant_family(matrix.type)][matrix.layer].append(matrix)
    for family, by_layer in families.items():
        # Whole FFNs first: each layer touched costs a trip over the bus, however little moves.
        groups = sorted(by_layer.values(), key=size_bytes, reverse=True)
        # The last layer's FFN gets only the last token of a prompt, which would flatter a check.
        groups.sort(key=lambda group: group[0].layer == weights.loaded.main_layers - 1)
        flags = weights.flags([*base, *itertools.chain(*groups[:lever_layers])])
        result.lever(1, "base", result.arm(f"FFN, {family}", request, flags))


def _mtp_levers(result: _Design, request: Request) -> None:
    weights = Weights.of(request)
    base = _base(request, weights)
    result.arm("base, MTP on", request, weights.flags(base))
    levers = [
        (3, "output, MTP on", weights.output),
        (4, "MTP layer's FFN", _each(weights.ffn, weights.mtp_layers)),
    ]
    for stage, name, moved in levers:
        flags = weights.flags([*base, *moved])
        result.lever(stage, "base, MTP on", result.arm(name, request, flags))
