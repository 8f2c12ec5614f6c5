"""One seed chooses a model, its flags and its budgets."""

import random
from collections.abc import Iterator
from contextlib import suppress

from fitcheck.engine import Engine
from fitcheck.errors import FitcheckError
from fitcheck.models.cache import skeleton
from fitcheck.verify.bench import Bench
from fitcheck.verify.budgets import WHOLE, stage_spans
from fitcheck.verify.judge import judge
from fitcheck.verify.matrix import WITH_MTP
from fitcheck.verify.orders import MTP
from fitcheck.verify.results import Outcome
from fitcheck.verify.shapes import generated_spec

_MTP_BUDGETS = 4  # few models have stage 4, so those that do are asked more often
_MAX_DRAWS = 20
_CACHE_TYPES = ("q8_0", "q8_0", "q4_0", "q5_1", "bf16", "f32")
_CHOICES = {  # for each flag, the share of the draws that set it, and its values
    "-ub": (0.75, ("16", "128", "256", "1024", "2048", "4096")),
    "-b": (0.5, ("512", "1024", "4096", "8192")),
    "-np": (0.75, ("1", "1", "2", "4", "8", "16", "32")),
    "-ctk": (0.4, _CACHE_TYPES),
    "-ctv": (0.3, _CACHE_TYPES),
    "-fa": (0.15, ("on", "off")),
    "-kvu": (0.2, ()),
    "--embeddings": (0.15, ()),
}


def random_flags(rng: random.Random) -> list[str]:
    """Every flag that shapes the compute buffer or the cache is drawn apart from the others."""
    flags = ["-fitt", "0", "-c", str(rng.choice((512, 4096, 8192, 32768, 65536)))]
    for flag, (share, values) in _CHOICES.items():
        if rng.random() < share:
            flags += [flag, rng.choice(values)] if values else [flag]
    return flags


def generated_bench(engine: Engine, seed: int, *, tiny: bool = False) -> Bench:
    """Flags that llama.cpp refuses for the whole model, before any fit, are drawn again."""
    rng = random.Random(f"flags {seed}")
    mtp = seed % (6 if tiny else 3) == 0
    path = skeleton(generated_spec(seed, mtp=mtp, tiny=tiny))
    for _ in range(_MAX_DRAWS):
        bench = Bench(engine, str(path), path, (*random_flags(rng), *(WITH_MTP if mtp else ())))
        with suppress(FitcheckError):
            bench.load()
            break
    return bench


def check_seed(seed: int, engine: Engine) -> Iterator[Outcome]:
    return check_budgets(generated_bench(engine, seed), seed)


def check_budgets(bench: Bench, seed: int) -> Iterator[Outcome]:
    """Budgets in every stage, and one byte either side of where a placement starts to fit."""
    rng = random.Random(f"budgets {seed}")
    for stage, span in stage_spans(bench).items():
        targets_bytes = [span.at(rng.random()) for _ in range(_MTP_BUDGETS if stage == MTP else 1)]
        if stage == WHOLE:
            targets_bytes = [span.low_bytes]
        elif rng.random() < 0.5:
            targets_bytes += [span.low_bytes, span.high_bytes]
        else:
            fit = bench.fit(bench.card(targets_bytes[0]), "ffn")
            used_bytes = bench.load(fit.flags).cards[0].total_bytes
            targets_bytes += [used_bytes, used_bytes - 1]
        for target_bytes in targets_bytes:
            yield judge("generated", bench, bench.card(target_bytes), "auto")
        simple_order = rng.choice(("ffn-only", "weights"))
        yield judge("generated", bench, bench.card(targets_bytes[-1]), simple_order)
    yield judge("generated", bench, bench.card(span.low_bytes - 1), "auto")
