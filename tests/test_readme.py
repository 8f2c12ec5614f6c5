"""The README's figures against the saved results, and the manual's links.

Timed figures are worked out from plain JSON, so that they do not rest on the code that reports
them. A desktop's are the speed model's, for the very flags that were timed.
"""

import json
import re
from functools import cache
from pathlib import Path
from statistics import median

import pytest
from msgspec import structs

from fitcheck import Engine
from fitcheck.evidence.study.grid import HOSTS
from fitcheck.evidence.validate.replay import replay
from fitcheck.evidence.validate.tables import read_tables
from fitcheck.fit.gpus import find_gpu
from fitcheck.programs.patching import series_digest
from fitcheck.speed.parts import parse_pcie_gb_s

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "patches" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
README = " ".join(PAGES[0].read_text(encoding="utf-8").split())
RESULTS = " ".join((ROOT / "docs" / "results.md").read_text(encoding="utf-8").split())
LINK_TARGET = re.compile(r"(?<=\])\(([^)\s]+)\)")

MODELS = {
    "27b": ("Qwen3.8 27B", "qwen3.8-27b-ud-q4_k_m"),
    "8b": ("Llama 3.1 8B", "llama-3.1-8b-q4_k_m"),
    "12b": ("Gemma 4 12B", "gemma-4-12b-q4_k_m"),
}
STOCK = "layers"
SHORT_DEPTH = 512
GENERATION, PREFILL = "round_ms", "prefill_token_ms"
DESKTOP = "8-core DDR5 desktop"
DESKTOP_CARDS = {15500: "RTX 4070 Ti SUPER", 7500: "RTX 4060"}  # by their free MiB
H200_RUNS = {f"h200-depth-{size}": "ffn" for size in MODELS} | {"h200-lending-8b": "lend"}
CROSSOVER, LEND_TO_STOCK, LEND_TO_UNPATCHED = 4, 9, 11  # positions in a cell of the study

# All else in the README that has a digit: names, versions and the options of examples.
NOT_FIGURES = [
    "Python 3.11",
    "x86-64 Linux",
    "llama.cpp f5e6915c2",
    "PR 29027",
    "-c 60k",
    "--vram 16GB",
    "port 9931",
    "The H200 ran",
]


def saved(name):
    return json.loads((ROOT / "charts" / f"{name}.json").read_text())


def arm(run, name):
    (found,) = (each for each in run["arms"] if each["name"] == name)
    return found


def setting(run):
    """The context and the free MiB, which all arms of a run share."""
    (shared,) = {(each["context"], round(each["free_mib"])) for each in run["arms"]}
    return shared


def full_depth(run):
    depth = max(arm(run, STOCK)["depths"])
    assert depth >= 0.99 * setting(run)[0]
    return depth


def passes_ms(run, name, depth, field):
    return [sample[field] for sample in arm(run, name)["samples"] if sample["depth"] == depth]


def measured_ratio(data, name, depth, field, other=STOCK):
    """And whether it is within noise."""
    ours, theirs = (passes_ms(saved(f"data/{data}"), each, depth, field) for each in (name, other))
    return median(theirs) / median(ours), min(ours) <= max(theirs) and min(theirs) <= max(ours)


@cache
def desktop_tps(data):
    """By arm, depth and phase, on a desktop whose card has as much memory free."""
    free_mib = setting(saved(f"data/{data}"))[1]
    gpu = find_gpu(DESKTOP_CARDS[free_mib])
    desktop = structs.replace(HOSTS[DESKTOP], gpus=(gpu,), pcie_gb_s=parse_pcie_gb_s(gpu.pcie))
    (table,) = read_tables([ROOT / "charts" / "data" / f"{data}.json"])
    rows = [row for row in table.rows if not row.counts_rounds]
    # Under the label of a host share, the model would leave the card's time out.
    table = structs.replace(table, rows=rows, label="predicted", vram=f"{free_mib}MiB")
    with Engine() as engine:
        curves = replay(engine, table)
    return {
        (row.name, row.depth, field): predict(desktop)
        for curve in curves
        for row, seen in zip(curve.rows, curve.observations, strict=True)
        for field, predict in ((GENERATION, seen.predicted_tg), (PREFILL, seen.predicted_pp))
    }


def desktop_ratio(data, name, depth, field, other=STOCK):
    return desktop_tps(data)[name, depth, field] / desktop_tps(data)[other, depth, field]


def both_ratios(*case):
    ratio, is_noise = measured_ratio(*case)
    return f"{'~' * is_noise}{ratio:.2f}x ({desktop_ratio(*case):.2f}x)"


def title_of(data):
    return MODELS[data.rpartition("-")[2]][0]


def headline_passages():
    data = "step-host-27b"
    run = saved(f"data/{data}")
    context, free_mib = setting(run)
    short, half, full = depths = arm(run, STOCK)["depths"]
    assert (half, full) == (context // 2, full_depth(run))
    card = DESKTOP_CARDS[free_mib]
    yield f"## {title_of(data)} on a {find_gpu(card).memory_gib:.0f} GB card"
    yield f"*predicted* for an {DESKTOP} with an {card}"
    yield f"a context of {context // 1024}k and {free_mib:,} MiB free"
    yield f"| At {short} tokens | Half full | Context full |"
    for name, title, mark in ((STOCK, "Stock llama.cpp", ""), ("lend", "fitcheck", "**")):
        cells = (f"{mark}{desktop_tps(data)[name, d, GENERATION]:.1f}{mark}" for d in depths)
        yield f"| {title} | {' | '.join(cells)} |"
    yield f"reads {run['method']['prefill_tokens']} tokens and writes 214"
    yield f"*{run['label']}*: the seconds of {run['machine']['threads']} CPU cores"
    yield "70% of the drafts are assumed accepted"


def h200_passages():
    timed = {data: saved(f"data/{data}") for data in H200_RUNS}
    (gpu,) = {run["machine"]["gpu"].removeprefix("NVIDIA ") for run in timed.values()}
    yield f"*measured* on an {gpu} capped to the sizes shown"
    yield f"*predicted* for that desktop, with an {DESKTOP_CARDS[7500]} at 7,500 MiB"
    yield "**A desktop's gain is smaller**, except for the 27B"
    short = f"{SHORT_DEPTH} tokens"
    yield f"| Generation, {short} | Generation, context full | Prefill, {short} |"
    for data, name in H200_RUNS.items():
        (context, free_mib), full = setting(timed[data]), full_depth(timed[data])
        cases = ((SHORT_DEPTH, GENERATION), (full, GENERATION), (SHORT_DEPTH, PREFILL))
        model = f"{title_of(data)} at {context // 1024}k, {free_mib:,} MiB"
        cells = [model, "On" if name == "lend" else "Off"]
        yield f"| {' | '.join(cells + [both_ratios(data, name, *case) for case in cases])} |"


def quick_passages():
    checks = saved("quick-checks")
    yield f"timed on {checks['cores']} cores"
    for command, seconds in checks["seconds"].items():
        yield f"{command} # {seconds:.0f} s"


def study_passages():
    study = saved("study/study")
    cells = [(case, cell) for case in study["cases"] for cell in case["cells"]]
    label = f"*{study['label']}*"

    unpatched, same_kernel = (
        sum(min(cell[position]) < 0.97 for _, cell in cells) / len(cells)
        for position in (LEND_TO_UNPATCHED, LEND_TO_STOCK)
    )
    yield f"{label} to lose by over 3% in {unpatched:.1%} of"
    yield f"or in {same_kernel:.1%} if stock gets our CPU kernel too"

    f16, q8_0 = (
        median(
            cell[CROSSOVER] / case["context"]
            for case, cell in cells
            if case["cache_type"] == cache_type and cell[CROSSOVER] is not None
        )
        for cache_type in ("f16", "q8_0")
    )
    yield (
        f"{label} to get ahead at a median {f16:.1%} of the context with an f16 cache, "
        f"the default, and {q8_0:.1%} with q8_0"
    )


def verdict_passages():
    """A verdict on other patches supports no claim, and a claim without one has unknown figures."""
    verdict = saved("data/verify/verdict")
    fits = sum(verdict["fits_by_suite"].values())
    cases = f"{fits:,} fits and {verdict['lending']['sessions']:,} sessions"
    claim = f"{len(verdict['violations']) or 'no'} violations in {cases} ({verdict['label']})"
    yield f"finds {claim}" if verdict.get("patches") == series_digest() else "verify"


CONDITIONS = "at equal VRAM, with generated weights, an f16 cache and one slot"
SOURCES = [headline_passages, h200_passages, quick_passages, study_passages, verdict_passages]


def unknown_figures(text):
    """The words with a digit that are left once all that is accounted for is taken out."""
    passages = [passage for source in SOURCES for passage in source()]
    for known in [*passages, CONDITIONS, *NOT_FIGURES]:
        text = text.replace(known, " ")
    return re.findall(r"\S*\d\S*", LINK_TARGET.sub("", text))


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.__name__)
def test_each_figure_is_what_its_saved_file_gives(source):
    passages = list(source())
    assert passages
    assert [passage for passage in passages if passage not in README] == []


@pytest.mark.parametrize("name", ["step-host-27b", *H200_RUNS])
def test_all_runs_were_timed_under_the_stated_conditions(name):
    run = saved(f"data/{name}")
    assert CONDITIONS in README
    assert run["label"] == ("measured" if "h200" in name else "measured, host share")
    assert (run["model"], run["weights"]) == (MODELS[name.rpartition("-")[2]][1], "generated")
    for each in run["arms"]:
        args = each["args"]
        assert len(each["samples"]) == run["method"]["passes"] * len(each["depths"])
        assert args[args.index("-np") + 1] == "1"
        assert not [word for word in args if word.startswith(("-ctk", "-ctv", "--cache-type"))]


def test_a_desktop_gains_less_than_the_h200_except_where_the_pages_say():
    cases = [
        (data, name, depth, field)
        for data, name in H200_RUNS.items()
        for depth in (SHORT_DEPTH, full_depth(saved(f"data/{data}")))
        for field in (GENERATION, PREFILL)
    ]
    gains = {case: ratio for case in cases for ratio, noise in [measured_ratio(*case)] if not noise}
    larger = [case for case, ratio in gains.items() if 1 < ratio < desktop_ratio(*case)]
    assert larger == [("h200-depth-27b", "ffn", 61184, GENERATION)]
    assert all(ratio < desktop_ratio(*case) < 1 for case, ratio in gains.items() if ratio < 1)


def test_the_manual_has_a_desktops_ratio_beside_each_of_the_h200():
    passages = [both_ratios("h200-depth-27b", "ffn", 61184, GENERATION, "pr-ladder")]
    for data, name in H200_RUNS.items():
        for depth in (SHORT_DEPTH, full_depth(saved(f"data/{data}"))):
            ratios = [both_ratios(data, name, depth, field) for field in (GENERATION, PREFILL)]
            passages += [" | ".join(ratios)] if name == "ffn" else ratios
    assert [passage for passage in passages if passage not in RESULTS] == []


@pytest.mark.slow
@pytest.mark.parametrize("command", saved("quick-checks")["seconds"])
def test_a_quick_check_works_as_printed_and_needs_no_announcement(cli, tmp_path, command):
    (tmp_path / "charts").symlink_to(ROOT / "charts")
    done = cli(*command.split()[1:], cwd=tmp_path)
    assert (done.returncode, bool(done.stdout)) == (0, True)
    assert [line for line in done.stderr.splitlines() if not line.startswith("[")] == []


def test_the_readme_has_no_other_figure():
    assert unknown_figures(README) == []


def test_an_added_or_altered_figure_is_noticed():
    assert "3.1x" in unknown_figures(f"{README} It is 3.1x as fast.")
    assert "(9.99x)" in unknown_figures(re.sub(r"\([\d.]+x\)", "(9.99x)", README))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = (page.parent / path).resolve() if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_the_readme_lists_every_page_of_the_manual():
    listed = re.findall(r"\| \[[^]]+\]\((docs/[\w-]+\.md)\) \|", README)
    assert sorted(listed) == sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))


def test_every_relative_link_resolves():
    links = [(page, link) for page in PAGES for link in LINK_TARGET.findall(prose(page))]
    relative = [(page, link) for page, link in links if "://" not in link]
    assert len(relative) > len(PAGES)
    assert [(page.name, link) for page, link in relative if not resolves(page, link)] == []


@pytest.mark.parametrize("link", ["docs/absent.md", "docs/install.md#absent", "#absent"])
def test_a_broken_link_is_noticed(link):
    assert not resolves(PAGES[0], link)
