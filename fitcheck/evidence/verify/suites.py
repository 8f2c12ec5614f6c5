"""Everything that `fitcheck verify` runs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from fitcheck.base.console import Progress, silent
from fitcheck.base.errors import BadInputError
from fitcheck.base.needs import announce_cpu_time
from fitcheck.engine.pool import gather
from fitcheck.evidence.verify import (
    lending,
    lending_chats,
    options,
    several_cards,
    sleep,
    unchanged,
)
from fitcheck.evidence.verify.architectures import check_architecture, tiny_models
from fitcheck.evidence.verify.generated import check_seed, check_tiny_seed
from fitcheck.evidence.verify.matrix import MODEL_CPU_MINUTES, matrix_jobs, matrix_names
from fitcheck.evidence.verify.results import Job, Verdict, verdict_of
from fitcheck.evidence.verify.shapes import MTP_FAMILY

N_SEEDS = 105
TINY_SEEDS = range(1000, 1230)


def _unchanged_jobs() -> list[Job]:
    return [partial(check, name) for check in unchanged.CHECKS for name in unchanged.MODELS]


def _architecture_jobs() -> list[Job]:
    return [partial(check_architecture, path) for path in tiny_models()]


def _option_jobs() -> list[Job]:
    cases = [(name, option, False) for name in options.MODELS for option in options.OPTIONS]
    cases += [(MTP_FAMILY, option, True) for option in options.MTP_OPTIONS]
    kinds = [(name, kind) for name in options.MODELS for kind in options.KINDS]
    return [
        *(partial(options.check_option, *case) for case in cases),
        *(partial(options.check_kind, *kind) for kind in kinds),
        *(partial(options.check_unused_card, name) for name in options.MODELS),
        options.check_split_files,
    ]


def _lending_jobs(seed: int | None = None) -> list[Job]:
    sessions = range(lending.N_SEEDS) if seed is None else [seed]
    lending.model_for(sessions[0])  # so llama.cpp's test models are written before any work
    chats = [n for n in range(lending_chats.N_SEEDS) if seed in (None, n)]
    return [
        *(partial(lending_chats.check_chats, each) for each in chats),
        *(partial(lending.check_session, each) for each in sessions),
    ]


class Suite(NamedTuple):
    jobs: Callable[[], list[Job]]
    cpu_minutes: float  # roughly, from a sample of its jobs


SUITES = {
    "matrix": Suite(matrix_jobs, len(matrix_names()) * MODEL_CPU_MINUTES),
    "unchanged": Suite(_unchanged_jobs, 0.3),
    "architectures": Suite(_architecture_jobs, 1),
    "options": Suite(_option_jobs, 1.3),
    several_cards.SUITE: Suite(several_cards.jobs, 0.1),
    "lending": Suite(_lending_jobs, 9),
    "sleep": Suite(lambda: [partial(sleep.check_sleep, *case) for case in sleep.CASES], 0.6),
    "generated": Suite(lambda: [partial(check_seed, seed) for seed in range(N_SEEDS)], 3),
    "exhaustive": Suite(lambda: [partial(check_tiny_seed, seed) for seed in TINY_SEEDS], 8),
}


def run_suites(
    names: Sequence[str] = (), progress: Progress = silent, *, seed: int | None = None
) -> Verdict:
    """Run these suites; given none, all. A `seed` picks one of lending's sessions."""
    for name in names:
        if name not in SUITES:
            raise BadInputError(f"{name}: no such suite; choose from {', '.join(SUITES)}")
    if seed is not None:
        if set(names) != {"lending"}:
            raise BadInputError(
                f"--seed repeats one session: fitcheck verify lending --seed {seed}"
            )
        if not (outcomes := gather(_lending_jobs(seed), "verifying", progress)):
            raise BadInputError(f"--seed {seed} falls on an architecture that cannot lend")
        return verdict_of(outcomes)
    suites = [SUITES[name] for name in dict.fromkeys(names or SUITES)]
    announce_cpu_time(sum(suite.cpu_minutes for suite in suites))
    jobs = [job for suite in suites for job in suite.jobs()]
    return verdict_of(gather(jobs, "verifying", progress))
