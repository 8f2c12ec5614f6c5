"""What most tests start from: a request on a running engine, or a file of a released format."""

from pathlib import Path

from fitcheck.engine.command_line import CommandLine
from fitcheck.planning.request import Request
from fitcheck.planning.rig import Rig, Stated

FIXTURES = Path(__file__).parent / "released" / "fixtures"


def read_request(engine, words, **stated):
    """On the engine's cards, or on the machine of these options."""
    rig = Rig.of(Stated(**stated)) if stated else None
    return Request.read(engine, CommandLine.parse(list(map(str, words))), rig)
