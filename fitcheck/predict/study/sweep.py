"""Running the study: fit every case, then price it on every machine."""

import datetime
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from fitcheck.engine.patching import series_digest
from fitcheck.engine.results import host_weights_bytes
from fitcheck.predict.forecast import crossover_depth
from fitcheck.predict.gpus import find_gpu
from fitcheck.predict.hardware import Hardware
from fitcheck.predict.model import generation_tps, prefill_tps
from fitcheck.predict.study import grid
from fitcheck.predict.study.fits import Fits, Rivals, fit_on_every_card
from fitcheck.predict.study.results import Case, Cell, Study
from fitcheck.predict.work import Work
from fitcheck.units import MIB

_MAX_WORKERS = 16

Progress = Callable[[Iterable[Fits], int], Iterable[Fits]]  # given the fits and their number


def run_study(models: Sequence[str] = (), progress: Progress = lambda fits, _: fits) -> Study:
    """Study these built-in models, or all dense ones."""
    tasks = [
        (model, cache_type, context)
        for model in models or grid.dense_models()
        for cache_type in grid.CACHE_TYPES
        for context in grid.contexts_of(model)
    ]
    # Threads will do, since each task's llama.cpp runs in a process of its own.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_WORKERS))
    try:
        fitted = pool.map(lambda task: fit_on_every_card(*task), tasks)
        return price(list(progress(fitted, len(tasks))))
    finally:
        pool.shutdown(cancel_futures=True)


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
            excess_mib = [_host_mib(lent) - _host_mib(rivals.stock) for lent in rivals.lent]
            yield Case(*setting, rivals.stage, has_kv, cells, rivals.lending_obstacle, excess_mib)


def _host_mib(work: Work) -> int:
    return round(host_weights_bytes(work.decode.reads) / MIB)


def _cell(host: str, link: str, hardware: Hardware, rivals: Rivals, growing: list[Work]) -> Cell:
    """`growing` holds the ladder's placements for ever larger contexts, up to this case's."""
    ladder = rivals.ladder
    depths = grid.depths_of(ladder.context)

    def ratio(work: Work, other: Work, depth: int) -> float:
        speeds = [generation_tps(each, hardware, depth) for each in (work, other)]
        return round(speeds[0] / speeds[1], 3)

    def ratios(other: Work) -> list[float]:
        return [ratio(ladder, other, depth) for depth in depths]

    found = filter(None, [ladder, rivals.stock, rivals.ffn_only, *rivals.searched])
    prefills = [prefill_tps(work, hardware, 0) for work in (ladder, rivals.stock, rivals.lent[0])]
    can_refit = len(growing) > 1
    return Cell(
        host=host,
        link=link,
        to_stock=ratios(rivals.stock),
        prefill_to_stock=round(prefills[0] / prefills[1], 3),
        crossover_depth=crossover_depth(ladder, rivals.stock, hardware),
        to_best=min(ratio(ladder, work, ladder.context) for work in found),
        to_ffn_only=ratios(rivals.ffn_only) if rivals.ffn_only else None,
        refit_at_first=ratio(growing[0], ladder, 0) if can_refit else None,
        refit_overall=refit_gain(growing, hardware) if can_refit else None,
        lend_to_stock=[
            ratio(lent, rivals.stock, depth)
            for lent, depth in zip(rivals.lent, depths, strict=True)
        ],
        lend_prefill_to_stock=round(prefills[2] / prefills[1], 3),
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
