"""The steps that `Engine.play` takes on a context, and what it observes of each."""

from typing import Literal

from msgspec import Struct

from fitcheck.engine.results import Lending, Trace

WHOLE_CONTEXT = -1  # as the sequence to save or restore

Action = Literal[
    "decode",
    "remove",
    "copy",
    "shift",
    "drop",  # shift the first tokens out of the sequence
    "save",
    "restore",
    "clear",
    "trace",
    "share",  # a second cache views this one's cells
    "replace",  # a second context of the model, which does not lend, outlives this one
]


class Step(Struct, frozen=True, omit_defaults=True):
    action: Action
    tokens: tuple[int, ...] = ()  # to decode, by sequence
    waits: bool = True  # False: the decode has no output, so the card may still be running
    sequence: int = 0
    target: int = 0  # of a copy or a restore
    share: float = 1.0  # of the sequence to remove or shift, or of the state's bytes to restore
    on_device: bool = False  # the state stays on the card
    path: str = ""  # the whole context's state goes to this file, or comes from it

    @property
    def rewinds(self) -> bool:
        """Whether attention may afterwards reach back to tokens that had left its window."""
        return self.action == "shift" or (self.action == "remove" and self.share < 1)


class Observation(Struct, frozen=True):
    """After one step. A real card gives zeros for the three counts at the end."""

    status: int  # 0 for success
    logits: list[list[float | None]]  # by sequence; None where not finite
    capacity: int
    used_cells: int
    layout_digest: int  # of which token lies in which cell
    tokens_digest: int  # of which tokens the caches hold
    moved_cells: bool  # a decode put an earlier token in another cell
    kept_cells: bool  # a decode left every earlier token's K and V as they were
    counted_tokens: int  # by llama.cpp's performance counters
    allocations: int
    bus_bytes: int  # to and from the buffers that lend
    copied_bytes: int  # within them
    state_digest: int = 0
    trace: Trace | None = None


class Session(Struct, frozen=True):
    lending: Lending
    steps: list[Observation]
    peak_bytes: int  # the most that a simulated card held
