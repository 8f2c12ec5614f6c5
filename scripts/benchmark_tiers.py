"""Fill a context with lending on, then start a short chat, and time the changes of tier.

python scripts/benchmark_tiers.py --cap 15500MiB qwen3.8-27b-ud-q4_k_m -c 60k
"""

import argparse
import json
import re
import sys

from fitcheck.base.console import silent
from fitcheck.base.needs import announce
from fitcheck.fit.rig import Machine, Rig
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import WITH_LENDING
from fitcheck.programs.server import serve
from fitcheck.timing.arms import make_arm, open_timed
from fitcheck.timing.campaign import label_of, weights_file, weights_to_write
from fitcheck.timing.timer import SPARE_TOKENS, filler

_CHANGE = re.compile(r"KV capacity (\d+) -> (\d+) cells.* took ([\d.]+) ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--cap")
    parser.add_argument("--vram")
    options, words = parser.parse_known_args()
    rig = Rig.of(Machine(vram=options.vram, cap=options.cap))
    with open_timed(rig, CommandLine.parse([*words, *WITH_LENDING])) as request:
        arm, _ = make_arm("lend", request)
        announce(writes=weights_to_write(request))
        model = weights_file(request, silent)
        request.engine.close()
        # Copies of the chat to the host would lengthen the fill, and so flatter the share.
        lean = ["--ctx-checkpoints", "0", "--cache-ram", "0", "-lv", "4"]
        with serve(["-m", str(model), *arm.args, *lean], request.rig.serving_cards) as server:
            prompts = (filler(0, arm.context - SPARE_TOKENS), filler(1, 9))
            filled, _ = (server.post("/completion", {"prompt": p, "n_predict": 4}) for p in prompts)
            log = server.log()

    print(log, file=sys.stderr)
    if not (logged := _CHANGE.findall(log)):
        sys.exit("Nothing was lent, so no tier changed. The log above says why.")
    start_up, *changes = logged
    growths_ms = [float(ms) for old, new, ms in changes if int(new) > int(old)]
    fill_ms = filled["timings"]["prompt_ms"]
    figures = {
        "label": label_of(rig),
        "gpu": rig.gpu,
        "model": request.name,
        "args": arm.args,
        "fill_ms": round(fill_ms),
        "growths_ms": growths_ms,
        "growth_share": round(sum(growths_ms) / fill_ms, 5),
        "start_up_ms": float(start_up[2]),
        "shrinks_ms": [float(ms) for old, new, ms in changes if int(new) < int(old)],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
