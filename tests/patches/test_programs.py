"""What the patches add to llama-bench and llama-fit-params."""

import json
import shlex

import pytest

from fitcheck import Card
from fitcheck.base.units import MIB
from fitcheck.evidence.verify.shapes import MTP_FAMILY, cut_model
from tests.lending.log import LENDING_LINE

MTP = ["--spec-type", "draft-mtp"]


def test_llama_bench_runs_each_order_of_a_list(cli):
    model = cut_model("tinyllama-1.1b-q4_k_m", 4)
    test = ("-m", model, "-p", "0", "-n", "1", "-r", "1", "--no-warmup", "-t", "1", "-o", "json")
    fit = ("-fitt", "1", "--fit-order", "ffn,layers")
    done = cli("exec", "--vram", "130MiB", "--idle", "llama-bench", *test, *fit, "-v")
    assert [row["fit_order"] for row in json.loads(done.stdout)] == ["ffn", "layers"]
    assert done.stderr.count("MiB to the CPU") == 1


def test_llama_bench_lends_in_the_context_that_fitc_sets(cli):
    model = cut_model("tinyllama-1.1b-q4_k_m", 4)
    test = ("-m", model, "-p", "0", "-n", "1", "-r", "1", "--no-warmup", "-t", "1", "-o", "json")
    fit = ("-fitt", "1", "-fitc", "16384", "-ub", "32", "--kv-lend", "on,off")
    done = cli("exec", "--vram", "190MiB", "--idle", "llama-bench", *test, *fit, "-v")
    assert [row["kv_lend"] for row in json.loads(done.stdout)] == ["on", "off"]
    assert done.stderr.count(LENDING_LINE) == 1


def test_fit_params_counts_the_mtp_context_and_takes_an_order(cli, engine):
    args = ["-m", str(cut_model(MTP_FAMILY, 4)), "-c", "32768", "--fit-order", "ffn-only"]
    engine.use_cards([Card(3600 * MIB)])
    with_mtp, without = (engine.fit(args + more, program="llama-fit-params") for more in (MTP, []))

    done = cli("exec", "--vram", "3600MiB", "llama-fit-params", *args, *MTP)

    assert shlex.split(done.stdout) == with_mtp.flags != without.flags
    assert "ffn_down|ffn_gate|ffn_up" in done.stdout


@pytest.mark.parametrize(
    ("model", "draft", "rows"),
    [
        (MTP_FAMILY, MTP, ["SIM0", "Host", "SIM0:draft", "Host:draft"]),
        ("tinyllama-1.1b-q4_k_m", MTP, ["SIM0", "Host"]),
        ("tinyllama-1.1b-q4_k_m", ["-md", "missing.gguf"], ["SIM0", "Host"]),
    ],
)
def test_fit_print_has_rows_for_a_draft_that_loads_and_warns_of_any_other(cli, model, draft, rows):
    args = ["-m", cut_model(model, 4), "-c", "4096", "-fitp", "on", *draft]
    done = cli("exec", "--vram", "8GB", "llama-fit-params", *args)
    assert done.returncode == 0
    assert [line.split()[0] for line in done.stdout.splitlines()] == rows
    assert ("printing without it" in done.stderr) == (len(rows) == 2)
