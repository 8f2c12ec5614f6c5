"""How fast a trial's neighbour could be at best, which tells if that is worth a test load.

A bound errs towards trying. No result is ever taken from one.
"""

import math
from typing import NamedTuple

from msgspec import structs

from fitcheck.base.turn import Turn
from fitcheck.base.units import MIB
from fitcheck.changes.trials import Trial
from fitcheck.engine import HOST
from fitcheck.engine.results import size_bytes
from fitcheck.speed.model import seconds, step_seconds, token_seconds
from fitcheck.speed.settings import work_of


class BatchSizes(NamedTuple):
    drafts: int  # 0 without MTP
    batch: int


def cpu_bytes(trial: Trial) -> int:
    """The weights and caches that the CPU still reads at the trial's depth."""
    on_cpu = (t for t in trial.placed.loaded.tensors if t.device == HOST and t.role != "input")
    return max(0, size_bytes(on_cpu) - trial.lent_bytes)


def least_seconds(trial: Trial, turn: Turn, own: BatchSizes, other: BatchSizes) -> float:
    """On the trial's placement, as if memory that `other` takes were free, and as if what it
    frees took the place of the slowest weights.
    """
    if other.drafts and not own.drafts:  # the trial did not load the MTP layer
        return 0
    work, hardware, depth = trial.work, trial.hardware, trial.depth
    placed, freed_bytes = trial.at(depth), _freed_bytes(trial, own, other)
    flags = ["--spec-draft-n-max", str(other.drafts)] if other.drafts != own.drafts else []
    if cache_mib := int(placed.line.value("--moe-cache-mib") or 0):
        # There, a byte gains more than its share: it holds the experts that are chosen most.
        flags += ["--moe-cache-mib", str(cache_mib + math.ceil(freed_bytes / MIB))]
    if flags:
        work = work_of(placed.with_(*flags))
    work = structs.replace(work, prefill=work.prefill.narrowed(other.batch))
    total_s = step_seconds(work, hardware, depth, turn)
    if not freed_bytes or not cpu_bytes(trial):
        return total_s
    writing = token_seconds(work, hardware, depth)
    reading = seconds(work, work.prefill, hardware, depth)
    writing_s = turn.reply_tokens * sum(writing)
    card_s = turn.reply_tokens * writing.card + (total_s - writing_s) * reading.card / sum(reading)
    # A cache on the CPU takes most of its time, and is the first to return.
    slowest_bytes = min(cpu_bytes(trial), placed.placement.cpu_kv_mib * MIB or math.inf)
    return total_s - (total_s - card_s) * min(1, freed_bytes / slowest_bytes)


def _freed_bytes(trial: Trial, own: BatchSizes, other: BatchSizes) -> float:
    """At most, and with the room that the placement had no use for."""
    loaded = trial.placed.loaded
    on_cards = [tensor for tensor in loaded.tensors if tensor.device != HOST]
    compute_bytes = sum(card.compute_bytes for card in loaded.cards)
    draft_bytes = sum(card.draft_bytes for card in loaded.cards)
    freed_bytes = (compute_bytes + draft_bytes) * max(0, 1 - other.batch / own.batch)
    # A recurrent state is kept once for each token that is checked.
    state_bytes = size_bytes(tensor for tensor in on_cards if tensor.role == "state")
    freed_bytes += state_bytes * max(0, own.drafts - other.drafts) / (own.drafts + 1)
    if own.drafts and not other.drafts:
        freed_bytes += draft_bytes + size_bytes(
            t for t in on_cards if t.layer >= loaded.main_layers
        )
    return freed_bytes and freed_bytes + sum(card.room_bytes for card in loaded.cards)
