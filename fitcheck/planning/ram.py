"""What a placement asks of the machine's RAM."""

from fitcheck.engine import Inspection
from fitcheck.planning.request import Request


def shared_bytes(request: Request, loaded: Inspection) -> int:
    """What integrated GPUs take from it."""
    return sum(card.total_bytes for card in loaded.cards if card.name in request.rig.integrated)


def missing_ram_bytes(request: Request, loaded: Inspection) -> int:
    return max(0, loaded.host.total_bytes + shared_bytes(request, loaded) - request.rig.ram_bytes)
