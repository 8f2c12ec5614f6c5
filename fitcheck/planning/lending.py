"""What a placement lends while its cache is short."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from msgspec import structs

from fitcheck.engine import Inspection
from fitcheck.engine.results import Lending
from fitcheck.planning.planner import Placed
from fitcheck.planning.request import Request

LEND_FLAGS = ("--kv-lend", "on")  # only a patched build takes them
_LENDING_BACKENDS = ("CUDA", "ROCm", "Vulkan", "SIM")


@dataclass(frozen=True)
class Loan:
    lending: Lending
    loaded: Inspection  # with the cache full, when nothing is lent
    args: list[str]

    @classmethod
    def of(cls, request: Request, placed: Placed, depths: Iterable[int] = ()) -> Self:
        """Test-load `placed` with lending on. `at` will serve these depths."""
        placement, loaded = placed
        line = request.line.parse(request.line.options.values(), placement.args)
        lending = request.lending(line, list(depths))
        # A simulated card stands in for the user's, and would lend under any name.
        if lending.tiers and not loaded.cards[0].name.startswith(_LENDING_BACKENDS):
            lending = Lending("only the CUDA, HIP and Vulkan backends support it", [])
        return cls(lending, loaded, line.with_(*LEND_FLAGS).words)

    def at(self, depth: int) -> Inspection:
        """The load, with the traces of the tier that serves this depth."""
        if not self.lending.tiers:
            return self.loaded
        tier = self.lending.tier_at(depth)
        return structs.replace(self.loaded, decode=tier.decode, prefill=tier.prefill)


def asks_to_lend(request: Request) -> bool:
    """Only the flag counts: a command without it may be meant for an unpatched build."""
    return request.line.has("--kv-lend") and request.settings.kv_lend != "off"
