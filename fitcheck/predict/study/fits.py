"""The study's test loads. One fit and trace then serves every host, link and depth."""

from dataclasses import dataclass, field

from fitcheck.engine import Card, Engine
from fitcheck.errors import BadInputError
from fitcheck.measure.moves import Weights
from fitcheck.planning.lending import Loan
from fitcheck.planning.planner import place
from fitcheck.planning.request import Request
from fitcheck.predict.gpus import Gpu, find_gpu
from fitcheck.predict.study import grid
from fitcheck.predict.study.search import Search
from fitcheck.predict.work import Work
from fitcheck.units import TIB


@dataclass(frozen=True)
class Rivals:
    """The placements of one case."""

    stage: int
    ladder: Work
    stock: Work
    ffn_only: Work | None  # where the ladder goes past the FFNs
    searched: list[Work]
    lent: list[Work]  # the ladder with lending on, at each of the study's depths
    lending_obstacle: str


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


def fit_on_every_card(model: str, cache_type: str, context: int) -> Fits:
    fits = Fits(model, cache_type, context)
    with Engine([Card(TIB)]) as engine:
        words = [model, "-c", str(context), "-ctk", cache_type, "-ctv", cache_type]
        request = Request.read(engine, words)
        try:
            whole = request.inspect(request.line.with_("-ngl", "all"), trace=True)
        except BadInputError as error:
            fits.refusal = str(error).removeprefix(f"{request.settings.model}: ")
            return fits
        weights = Weights.of(request)
        for gpu in map(find_gpu, grid.CARDS):
            if whole.cards[0].total_bytes + whole.cards[0].margin_bytes <= gpu.usual_free_bytes:
                fits.whole[gpu.name] = Work.of(whole)
            else:
                engine.use_cards([Card(gpu.usual_free_bytes)])
                fits.rivals[gpu.name] = _rivals(request, weights, gpu)
    return fits


def _rivals(request: Request, weights: Weights, gpu: Gpu) -> Rivals | None:
    placement, ladder = place(request.with_("--fit-order", "ffn"), trace=True)
    _, stock = place(request.with_("--fit-order", "layers"), trace=True)
    if not (ladder.fits and stock.fits):
        return None
    ffn_only = None
    if placement.stage > 1:
        _, loaded = place(request.with_("--fit-order", "ffn-only"), trace=True)
        ffn_only = Work.of(loaded) if loaded.fits else None
    machines = grid.machines(gpu)
    # A wider link makes a cache on the CPU cheaper, so the best placement may differ by link.
    extremes = [machines[host, link] for host in grid.EXTREME_HOSTS for link in grid.EXTREME_LINKS]
    searched = Search(request, weights, ladder, stock).run(extremes)
    depths = grid.depths_of(ladder.sequence_context)
    loan = Loan.of(request, (placement, ladder), depths)
    lent = [Work.of(loan.at(depth)) for depth in depths]
    works = (Work.of(ladder), Work.of(stock), ffn_only, searched, lent)
    return Rivals(placement.stage, *works, loan.lending.obstacle)
