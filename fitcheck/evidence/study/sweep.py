"""Running the study: each case is fitted and traced once, then priced on every machine."""

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from msgspec import structs

from fitcheck.base.console import Progress, silent
from fitcheck.base.errors import BadInputError
from fitcheck.base.needs import announce_cpu_time
from fitcheck.base.turn import AGENT_STEP
from fitcheck.base.units import MIB, TIB
from fitcheck.changes.spread import spread
from fitcheck.engine import Engine
from fitcheck.engine.pool import gather
from fitcheck.engine.results import host_weights_bytes
from fitcheck.evidence.study import grid
from fitcheck.evidence.study.results import Case, Cell, Setup, Steps, Study
from fitcheck.evidence.study.search import PlacementSearch
from fitcheck.evidence.verify.shapes import projector_skeleton
from fitcheck.fit.gpus import Gpu, find_gpu
from fitcheck.fit.moves import Weights, rival_flags
from fitcheck.fit.placed import Loan, Placed, place
from fitcheck.fit.request import Request
from fitcheck.fit.rig import Machine, Rig
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import WITH_MTP
from fitcheck.models import builtin_spec
from fitcheck.programs.patching import series_digest
from fitcheck.speed.hardware import Hardware
from fitcheck.speed.model import crossover_depth, generation_tps, prefill_tps, step_seconds
from fitcheck.speed.settings import work_of
from fitcheck.speed.work import Work

_JOB_CPU_MINUTES = 0.035


@dataclass(frozen=True)
class Contenders:
    """For an agent's step. Ours alone has the CPU kernel, pinning and lending."""

    stock: Work
    pr_ladder: Work
    ours: dict[int, Work]  # by depth
    lending_obstacle: str

    @classmethod
    def of(cls, request: Request, ladder: Placed) -> Self | None:
        """`ladder` is the request's traced placement in our order. None if one does not fit."""
        if len(ladder.loaded.cards) > 1:  # the PR leaves several cards to stock
            stock = pr_ladder = place(request, trace=True)
        elif ladder.placement.stage <= 1:  # so far, the two ladders are one order
            stock, pr_ladder = ladder.stock, ladder
        else:
            stock = ladder.stock
            pr_ladder = place(request.with_(*rival_flags("pr-ladder", request)), trace=True)
        if not (ladder.loaded.fits and stock.loaded.fits):
            return None
        depths = [AGENT_STEP.prompt_tokens, *grid.depths_of(ladder.loaded.sequence_context)]
        loan = Loan.of(ladder.patched, depths)
        ours = {depth: work_of(loan.placed_at(depth)) for depth in depths}
        return cls(work_of(stock), work_of(pr_ladder), ours, loan.lending.obstacle)

    @classmethod
    def fitted(cls, request: Request) -> Self | None:
        if len(request.rig.cards) > 1:
            return cls.of(request, spread(request))
        return cls.of(request, place(request.with_("--fit-order", "ffn"), trace=True))

    def steps(self, hardware: Hardware) -> Steps:
        def seconds(work: Work, depth: int) -> float:
            return float(f"{step_seconds(work, hardware, depth):.3g}")

        depths = [max(d, AGENT_STEP.prompt_tokens) for d in grid.depths_of(self.stock.context)]
        return Steps(
            stock_s=[seconds(self.stock, depth) for depth in depths],
            pr_ladder_s=[seconds(self.pr_ladder, depth) for depth in depths],
            ours_s=[seconds(self.ours[depth], depth) for depth in depths],
        )


def _request_on(engine: Engine, cards_bytes: Sequence[int], words: Sequence[str]) -> Request:
    """With a stated RAM, which limits pinning, so that every machine predicts the same."""
    rig = Rig.of(Machine(vram=",".join(f"{size}B" for size in cards_bytes), host_ram=grid.RAM))
    return Request.read(engine, CommandLine.parse(words), rig)


def price_setup(name: str, engine: Engine) -> Iterator[Setup]:
    card_names, flags, has_projector = grid.SETUPS[name]
    gpus = tuple(map(find_gpu, card_names))
    words = [grid.SETUP_MODEL, *flags.split()]
    if has_projector:
        width = builtin_spec(grid.SETUP_MODEL).key("embedding_length")
        words += ["--mmproj", str(projector_skeleton(width))]
    request = _request_on(engine, [gpu.usual_free_bytes for gpu in gpus], words)
    hardware = grid.machines(*gpus)[grid.SETUP_MACHINE]
    plain, with_mtp = (Contenders.fitted(each) for each in (request, request.with_(*WITH_MTP)))
    if plain and with_mtp:
        steps = (plain.steps(hardware), with_mtp.steps(hardware))
        yield Setup(name, grid.SETUP_MODEL, flags, card_names, *grid.SETUP_MACHINE, *steps)


@dataclass(frozen=True)
class Rivals:
    """The placements of one case."""

    stage: int
    ladder: Work
    ffn_only: Work | None  # where the ladder goes past the FFNs
    searched: list[Work]
    plain: Contenders
    with_mtp: Contenders | None

    @property
    def lent(self) -> list[Work]:
        """Ours, at each of the study's depths."""
        return [self.plain.ours[depth] for depth in grid.depths_of(self.ladder.context)]


@dataclass
class Fits:
    """One model, cache type and context on every card."""

    model: str
    cache_type: str
    context: int
    refusal: str | None = None
    whole: dict[str, Work] = field(default_factory=dict)  # by card, where nothing has to move
    rivals: dict[str, Rivals | None] = field(default_factory=dict)  # None: it does not fit

    def ladder_on(self, card: str) -> Work | None:
        rivals = self.rivals.get(card)
        return rivals.ladder if rivals else self.whole.get(card)


def fit_on_every_card(model: str, cache_type: str, context: int, engine: Engine) -> Iterator[Fits]:
    fits = Fits(model, cache_type, context)
    words = [model, "-c", str(context), "-ctk", cache_type, "-ctv", cache_type]
    request = _request_on(engine, [TIB], words)
    try:
        whole = request.inspect(request.line.with_("-ngl", "all"), trace=True)
    except BadInputError as error:
        yield replace(fits, refusal=error.cause)
        return
    weights = Weights.of(request)
    for gpu in map(find_gpu, grid.CARDS):
        if whole.cards[0].total_bytes + whole.cards[0].margin_bytes <= gpu.usual_free_bytes:
            fits.whole[gpu.name] = Work.of(whole)
        else:
            on_card = request.on(request.rig.with_card(gpu.usual_free_bytes))
            fits.rivals[gpu.name] = _rivals(on_card, weights, gpu)
    yield fits


def _rivals(request: Request, weights: Weights, gpu: Gpu) -> Rivals | None:
    placed = place(request.with_("--fit-order", "ffn"), trace=True)
    ladder, stock = placed.loaded, placed.stock.loaded
    if not (plain := Contenders.of(request, placed)):
        return None
    ffn_only = None
    if placed.placement.stage > 1:
        loaded = place(request.with_("--fit-order", "ffn-only"), trace=True).loaded
        ffn_only = Work.of(loaded) if loaded.fits else None
    machines = grid.machines(gpu)
    # A wider link makes a cache on the CPU cheaper, so the best placement may differ by link.
    extremes = [machines[host, link] for host in grid.EXTREME_HOSTS for link in grid.EXTREME_LINKS]
    searched = PlacementSearch(request, weights, ladder, stock).run(extremes)
    with_mtp = None
    if request.header.has_mtp_layer:
        with_mtp = Contenders.fitted(request.with_(*WITH_MTP))
    return Rivals(placed.placement.stage, Work.of(ladder), ffn_only, searched, plain, with_mtp)


def run_study(models: Sequence[str] = (), progress: Progress = silent) -> Study:
    """Study these built-in models, or all dense ones."""
    models = models or grid.dense_models()
    jobs = [
        partial(fit_on_every_card, model, cache_type, context)
        for model in models
        for cache_type in grid.CACHE_TYPES
        for context in grid.contexts_of(model)
    ]
    setups = [partial(price_setup, name) for name in grid.SETUPS if grid.SETUP_MODEL in models]
    announce_cpu_time(len(jobs) * _JOB_CPU_MINUTES)
    study = price(gather(jobs, "fitting", progress))
    return structs.replace(study, setups=gather(setups, "fitting setups", progress))


def price(all_fits: Sequence[Fits]) -> Study:
    refused = {f"{f.model}, cache in {f.cache_type}: {f.refusal}" for f in all_fits if f.refusal}
    return Study(
        date=datetime.date.today().isoformat(),
        patches=series_digest(),
        cards={name: find_gpu(name).memory_gib for name in grid.CARDS},
        hosts=list(grid.HOSTS),
        depth_shares=list(grid.DEPTH_SHARES),
        wholly_on_card=sum(len(fits.whole) for fits in all_fits),
        not_fitting=sum(rivals is None for fits in all_fits for rivals in fits.rivals.values()),
        refused=sorted(refused),
        cases=[case for fits in all_fits for case in _cases(fits, all_fits)],
    )


def _cases(fits: Fits, all_fits: Sequence[Fits]) -> Iterator[Case]:
    alike = [f for f in all_fits if (f.model, f.cache_type) == (fits.model, fits.cache_type)]
    for card, rivals in fits.rivals.items():
        if rivals:
            growing = [w for f in alike if f.context <= fits.context and (w := f.ladder_on(card))]
            cells = [
                _cell(host, link, hardware, rivals, growing)
                for (host, link), hardware in grid.machines(find_gpu(card)).items()
            ]
            has_kv = any(read.kind == "kv" for read in rivals.ladder.decode.reads)
            setting = (fits.model, card, fits.cache_type, fits.context)
            excess_mib = [_host_mib(lent) - _host_mib(rivals.plain.stock) for lent in rivals.lent]
            obstacle = rivals.plain.lending_obstacle
            yield Case(*setting, rivals.stage, has_kv, cells, obstacle, excess_mib)


def _host_mib(work: Work) -> int:
    return round(host_weights_bytes(work.decode.reads) / MIB)


def _cell(host: str, link: str, hardware: Hardware, rivals: Rivals, growing: list[Work]) -> Cell:
    """`growing` holds the ladder's placements for ever larger contexts, up to this case's."""
    ladder, stock = rivals.ladder, rivals.plain.stock
    depths = grid.depths_of(ladder.context)

    def ratio(work: Work, other: Work, depth: int) -> float:
        speeds = [generation_tps(each, hardware, depth) for each in (work, other)]
        return round(speeds[0] / speeds[1], 3)

    def ratios(other: Work) -> list[float]:
        return [ratio(ladder, other, depth) for depth in depths]

    def lent_ratios(other: Work) -> list[float]:
        return [ratio(rivals.plain.ours[depth], other, depth) for depth in depths]

    found = filter(None, [ladder, stock, rivals.ffn_only, *rivals.searched])
    prefills = [prefill_tps(work, hardware, 0) for work in (ladder, stock, rivals.lent[0])]
    can_refit = len(growing) > 1
    return Cell(
        host=host,
        link=link,
        to_stock=ratios(stock),
        prefill_to_stock=round(prefills[0] / prefills[1], 3),
        crossover_depth=crossover_depth(ladder, stock, hardware),
        to_best=min(ratio(ladder, work, ladder.context) for work in found),
        to_ffn_only=ratios(rivals.ffn_only) if rivals.ffn_only else None,
        refit_at_first=ratio(growing[0], ladder, 0) if can_refit else None,
        refit_overall=refit_gain(growing, hardware) if can_refit else None,
        lend_to_stock=lent_ratios(structs.replace(stock, has_few_kernel=True)),
        lend_prefill_to_stock=round(prefills[2] / prefills[1], 3),
        lend_to_unpatched=lent_ratios(stock),
        steps=rivals.plain.steps(hardware),
        mtp_steps=rivals.with_mtp.steps(hardware) if rivals.with_mtp else None,
    )


def refit_gain(growing: Sequence[Work], hardware: Hardware) -> float:
    """How many times as fast a whole context is generated, if each placement serves until full."""
    fixed_s = refitted_s = 0.0
    start = 0
    for work in growing:
        tokens, middle = work.context - start, (start + work.context) // 2
        fixed_s += tokens / generation_tps(growing[-1], hardware, middle)
        refitted_s += tokens / generation_tps(work, hardware, middle)
        start = work.context
    return round(fixed_s / refitted_s, 3)
