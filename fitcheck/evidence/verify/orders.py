"""The orders as the manual states them, written from the GGUF and apart from the patch.

Nothing here searches: it lists the steps, and names placements for llama.cpp to test-load.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from fitcheck.base.errors import BadInputError
from fitcheck.engine import HOST, Inspection, Tensor
from fitcheck.engine.results import size_bytes
from fitcheck.evidence.verify.probe import Probe
from fitcheck.fit.overrides import pattern

ORDERS = ("auto", "ffn", "ffn-only", "weights", "layers")
FFN, REST, OUTPUT, MTP, LAYERS = STAGES = (1, 2, 3, 4, 5)

_FFN_NAME = re.compile(r".*\.(ffn_(up|gate|down)|channel_mix_(key|value|receptance))\.weight")

WHOLE = 0


@dataclass(frozen=True)
class LadderStep:
    """Matrices that move together."""

    stage: int
    layer: int  # the output counts as the layer after the last
    names: tuple[str, ...]
    size_bytes: int


@dataclass(frozen=True)
class Ladder:
    """One order applied to one model, at one context size."""

    probe: Probe
    order: str
    context: int
    needs_flash_attention: bool = True

    @cached_property
    def whole(self) -> Inspection:
        return self.probe.load(self.flags([]))

    @property
    def n_layers(self) -> int:
        return len(self.whole.layer_devices)

    def layer_of(self, tensor: Tensor) -> int:
        return tensor.layer if 0 <= tensor.layer < self.n_layers else self.n_layers

    @cached_property
    def steps(self) -> list[LadderStep]:
        """Every step of the order, whether or not its stage saves anything."""
        matrices = self._matrices_by_layer()
        ffn = {n: [t for t in matrices[n] if _FFN_NAME.fullmatch(t.name)] for n in matrices}
        rest = {n: [t for t in matrices[n] if t not in ffn[n]] for n in matrices}
        layers = range(self.n_layers)

        if self.order == "ffn-only":
            groups = [(FFN, ffn[n]) for n in reversed(layers)]
        elif self.order == "weights":
            groups = [(REST, matrices[n]) for n in layers]
        else:
            main, mtp = layers[: self.whole.main_layers], layers[self.whole.main_layers :]
            largest_first = sorted(main, key=lambda n: (-size_bytes(ffn[n]), n))
            groups = [
                *((FFN, [t]) for n in largest_first for t in ffn[n]),
                *((REST, [t]) for n in largest_first for t in rest[n]),
                (OUTPUT, matrices[self.n_layers]),
                *((MTP, [t]) for part in (ffn, rest) for n in mtp for t in part[n]),
            ]
        return [
            LadderStep(
                stage, self.layer_of(group[0]), tuple(t.name for t in group), size_bytes(group)
            )
            for stage, group in groups
            if group
        ]

    def _matrices_by_layer(self) -> dict[int, list[Tensor]]:
        shapes = {tensor.name: tensor.shape for tensor in self.probe.header.tensors}
        # A weight that several layers read appears once for each, and leaves with the last.
        by_name = {t.name: t for t in self.whole.tensors if t.role in ("layer", "output")}
        matrices: dict[int, list[Tensor]] = {n: [] for n in range(self.n_layers + 1)}
        for name, tensor in sorted(by_name.items()):
            is_plain = name.endswith(".weight") and len(shapes.get(name, [])) == 2
            if tensor.is_matrix and is_plain and tensor.device != HOST:
                matrices[self.layer_of(tensor)].append(tensor)
        return matrices

    def steps_below(self, stage: int) -> list[LadderStep]:
        """The steps that come before `stage`, without the stages that are to be skipped.

        Test loads judge each stage alone: it must keep flash attention and free half of its bytes.
        Stage 2 may instead free something, and half of all that has moved by its end.
        """
        taken: list[LadderStep] = []
        for earlier in range(FFN, stage):
            steps = [step for step in self.steps if step.stage == earlier]
            saved_bytes = self.used_bytes(taken) - self.used_bytes(taken + steps)
            saves = 2 * saved_bytes >= sum(step.size_bytes for step in steps)
            if earlier == REST and saved_bytes > 0:
                in_all_bytes = self.used_bytes([]) - self.used_bytes(taken + steps)
                saves = saves or 2 * in_all_bytes >= sum(step.size_bytes for step in taken + steps)
            if saves and self.keeps_flash_attention(taken + steps):
                taken += steps
        return taken

    def flags(self, steps: Iterable[LadderStep], dropped: int = 0) -> list[str]:
        """The placement with these steps taken and the first `dropped` layers on the CPU."""
        flags = ["-c", str(self.context)] if self.context else []
        flags += ["-ngl", str(self.gpu_layers(dropped)) if dropped else "all"]
        names = [name for step in steps if step.layer >= dropped for name in step.names]
        return [*flags, "-ot", f"{pattern(names)}={HOST}"] if names else flags

    def gpu_layers(self, dropped: int) -> int:
        mtp_layers = self.probe.header.key("nextn_predict_layers")
        counted = self.whole.main_layers + mtp_layers + 1  # loaded or not, and the output
        return 0 if dropped > self.n_layers else counted - dropped

    def used_bytes(self, steps: Iterable[LadderStep], dropped: int = 0) -> float:
        """What that placement takes of the card; infinite if llama.cpp refuses it."""
        try:
            return self.probe.load(self.flags(steps, dropped)).cards[0].total_bytes
        except BadInputError:
            return math.inf

    def keeps_flash_attention(self, steps: Iterable[LadderStep], dropped: int = 0) -> bool:
        loaded = self.probe.load(self.flags(steps, dropped))
        return loaded.flash_attention or not (
            self.needs_flash_attention and self.whole.flash_attention
        )


@dataclass(frozen=True)
class Span:
    """The targets that end in one stage, both ends included."""

    low_bytes: int
    high_bytes: int

    def at(self, fraction: float) -> int:
        return self.low_bytes + round(fraction * (self.high_bytes - self.low_bytes))


def stage_spans(probe: Probe) -> dict[int, Span]:
    """A span for each stage that the model has. A MoE model's stage 1 is its experts."""
    # With no -c, the ladder starts once stock has cut the context to its minimum.
    context = probe.settings.context or min(4096, probe.load().trained_context)
    ladder = Ladder(probe, "ffn", context)
    if ladder.whole.experts:
        ends = {FFN: float(probe.load([*ladder.flags([]), "-cmoe"]).cards[0].total_bytes)}
    else:
        steps = ladder.steps_below(LAYERS)
        ends = {
            stage: ladder.used_bytes([step for step in steps if step.stage <= stage])
            for stage in (FFN, REST, OUTPUT, MTP)
        }
    ends[LAYERS] = ladder.used_bytes([], ladder.n_layers + 1)

    above_bytes = ladder.whole.cards[0].total_bytes
    spans = {WHOLE: Span(above_bytes, 2 * above_bytes)}
    for stage, end_bytes in ends.items():
        if end_bytes < above_bytes:
            spans[stage] = Span(int(end_bytes), above_bytes - 1)
            above_bytes = int(end_bytes)
    return spans
