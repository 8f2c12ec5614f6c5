"""One seed chooses what is done to a cache: the steps of a session."""

import random
from collections.abc import Iterator

from fitcheck.engine.sessions import WHOLE_CONTEXT, Step

N_SEQUENCES = 4
BATCH_TOKENS = 512
_N_DRAWS = 12


def draw_steps(seed: int, context: int) -> list[Step]:
    """Random steps, then an empty cache with its trace: lending must be back where it began."""
    rng = random.Random(f"steps {seed}")
    saved: list[Step] = []
    steps = [_decode(rng, rng.randint(context // 4, min(context // 2, BATCH_TOKENS)))]
    for _ in range(_N_DRAWS):
        steps += _draw(rng, context, saved)
        steps += [_decode(rng, rng.randint(1, 3))] * (rng.random() < 0.7)
    return [*steps, _decode(rng, 1), Step("clear"), _decode(rng, 1), Step("trace")]


def _draw(rng: random.Random, context: int, saved: list[Step]) -> Iterator[Step]:
    sequence, target = rng.sample(range(N_SEQUENCES), 2)
    weights = {"decode": 4, "remove": 5, "copy": 1, "shift": 2, "save": 3, "clear": 0.3}
    weights["restore"] = 6 * bool(saved)
    (action,) = rng.choices(list(weights), list(weights.values()))
    if action == "decode":
        yield _decode(rng, rng.randint(8, min(context // 4, BATCH_TOKENS)), rng.random() < 0.7)
    elif action == "remove":
        yield Step("remove", sequence=sequence, share=rng.choice((1, 1, rng.random())))
    elif action == "copy":
        yield Step("copy", sequence=sequence, target=target)
    elif action == "shift":
        yield Step("shift", sequence=sequence, share=rng.random())
    elif action == "save":
        saved.append(Step("save", sequence=WHOLE_CONTEXT if rng.random() < 0.2 else sequence))
        yield saved[-1]
    elif action == "restore":
        share = rng.random() if rng.random() < 0.15 else 1  # a truncated state is refused
        source = rng.choice(saved).sequence
        yield Step("restore", sequence=source, target=target, share=share)
        if share < 1:  # as llama-server does: a sliding-window cache keeps cells without their data
            yield Step("clear") if source == WHOLE_CONTEXT else Step("remove", sequence=target)
    else:
        yield Step("clear")


def _decode(rng: random.Random, n_tokens: int, waits: bool = True) -> Step:
    """Several sequences in one batch take turns, which scatters their cells."""
    sequences = rng.sample(range(N_SEQUENCES), rng.choice((1, 1, 2, 3)))
    each = max(1, n_tokens // len(sequences))
    return Step("decode", tuple(each * (n in sequences) for n in range(N_SEQUENCES)), waits)
