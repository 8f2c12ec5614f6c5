"""Tracing the placements that a table's rows were measured under."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from fitcheck.engine import HOST, Card, Engine, Inspection, parse_cards
from fitcheck.errors import BadInputError, FitcheckError
from fitcheck.models import find_model
from fitcheck.models.requantize import requantized
from fitcheck.planning.command_line import CommandLine
from fitcheck.planning.lending import Loan, asks_to_lend
from fitcheck.planning.planner import place
from fitcheck.planning.request import Request
from fitcheck.predict.fitting import Observation
from fitcheck.predict.tables import Row, Table
from fitcheck.predict.work import Work
from fitcheck.units import TIB

_OVERRIDES = ("-ot", "-ncffn", "-ncmoe", "-cmoe")
_PLACING = (*_OVERRIDES, "-ngl", "-fit", "-fitt", "--fit-order")
_RETIRED = ("--mmap", "--no-mmap", "--mlock")
_ITS_FILES = ("-m", "-hf", "-hff", "--api-key-file", "--chat-template-file", "--slot-save-path")
_REAL_DEVICE = re.compile(r"(?:^|(?<=[=,]))(?:CUDA|ROCm|Vulkan|SYCL)(?=(?:\d+|_Host)(?:,|$))")
_SHORT_CONTEXT = 4096


@dataclass(frozen=True)
class Curve:
    """The rows of a table that differ only in depth."""

    rows: list[Row]
    observations: list[Observation]
    args: str
    setting: frozenset[tuple[str, ...]]  # the model, and the flags that do not place it
    vram_bytes: int
    moves_weights: bool
    moves_only_layers: bool
    caveats: list[str]


def replay(engine: Engine, table: Table) -> list[Curve]:
    by_placement: dict[str, list[Row]] = {}
    for row in table.rows:
        by_placement.setdefault(repr((row.model, row.quant, row.args)), []).append(row)
    where = f"table {table.id}"
    try:
        engine.use_cards(_cards(table))
        curves = []
        for rows in by_placement.values():
            where = f"table {table.id}, row {table.rows.index(rows[0]) + 1}"
            curves.append(_curve(engine, table, rows))
    except FitcheckError as error:
        raise type(error)(f"{where}: {error}") from error
    return curves


def _cards(table: Table) -> list[Card]:
    if table.vram:
        return parse_cards(table.vram)
    return [Card(gpu.usual_free_bytes if gpu.memory_gib else TIB) for gpu in table.hardware().gpus]


def _curve(engine: Engine, table: Table, rows: list[Row]) -> Curve:
    model = find_model(rows[0].model)
    if rows[0].quant:
        model = requantized(engine, model, rows[0].quant)
    words = _words(rows[0].args)
    line = _for_this_machine(engine, words)
    request = Request.read(engine, ["-m", str(model), *line.words])
    unplaced = request.line.without(*_PLACING).arguments
    deepest = max(row.depth for row in rows)
    if request.settings.user_placed and not request.settings.context:
        # As llama-bench does, make the context as long as the test needs.
        request = request.with_("-c", str(_SHORT_CONTEXT + deepest))
    placement, loaded = place(request, trace=True)
    if deepest > loaded.sequence_context:
        raise BadInputError(f"depth {deepest:,} is past the context of {loaded.sequence_context:,}")

    depths = [row.depth for row in rows]
    loan = Loan.of(request, (placement, loaded), depths) if asks_to_lend(request) else None
    works = [Work.of(loan.at(depth) if loan else loaded) for depth in depths]
    threads = request.settings.threads if _states_threads(line) else None
    moves_weights = _moves_weights(loaded)
    return Curve(
        rows=rows,
        observations=[
            Observation(work, row.depth, row.tg, row.pp, threads, table.is_host_share)
            for row, work in zip(rows, works, strict=True)
        ],
        args=shlex.join(words),
        setting=frozenset((each.option.flags[0], *each.values) for each in unplaced),
        vram_bytes=sum(card.total_bytes for card in loaded.cards),
        moves_weights=moves_weights,
        moves_only_layers=placement.stage > 0 and not moves_weights,
        caveats=list(_caveats(table, request, loaded)),
    )


def _words(args: str | list[str]) -> list[str]:
    if isinstance(args, list):
        return args
    lexer = shlex.shlex(args, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.escape = ""  # a table's unquoted -ot blk\.1\.ffn means its backslashes
    try:
        return list(lexer)
    except ValueError as error:
        raise BadInputError(f"args: {error}") from error


def _for_this_machine(engine: Engine, words: list[str]) -> CommandLine:
    """Another machine's command line, of this or an older llama.cpp, for the simulated cards."""
    current = []
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        if word not in _RETIRED:
            current.append(_REAL_DEVICE.sub("SIM", word))
        if word in ("-fa", "--flash-attn") and following.startswith("-") and following != "-1":
            current.append("on")  # it once took no value
    line = CommandLine.parse(engine.server_options(), current)
    if line.has("--rpc"):  # llama.cpp's parser would connect to it
        raise BadInputError("--rpc: the speed model knows no remote card")
    return line.without(*_ITS_FILES)


def _states_threads(line: CommandLine) -> bool:
    return int(line.value("-t") or 0) > 0  # or llama.cpp would count this machine's cores


def _caveats(table: Table, request: Request, loaded: Inspection) -> Iterator[str]:
    if not (request.settings.user_placed or table.vram):
        is_known = all(gpu.memory_gib for gpu in table.hardware().gpus)
        room = "what such a card usually has free" if is_known else "a card that holds them whole"
        yield f'Rows without -ngl or -ot are fitted to {room}. State "vram" if that is wrong.'
    if request.line.has("--spec-type") or any(device.draft_bytes for device in loaded.memory):
        yield "Some rows speculate, and the predicted speeds leave out what that gains."


def _moves_weights(loaded: Inspection) -> bool:
    """Whether a layer that is on a card has weights on the CPU."""
    return any(
        tensor.role == "layer" and tensor.device == HOST != loaded.layer_devices[tensor.layer]
        for tensor in loaded.tensors
        if tensor.layer < len(loaded.layer_devices)
    )
