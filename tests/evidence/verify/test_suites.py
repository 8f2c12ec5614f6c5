"""A slice of each suite of `fitcheck verify`."""

import pytest

from fitcheck.evidence.verify import architectures, options, sleep, unchanged
from fitcheck.evidence.verify.architectures import check_architecture, check_real_loads, tiny_models
from fitcheck.evidence.verify.judge import sweep
from fitcheck.evidence.verify.probe import Probe
from fitcheck.evidence.verify.results import JudgedFit, RealLoad, verdict_of
from fitcheck.evidence.verify.shapes import MTP_FAMILY

LLAMA = "llama-3.1-8b-q4_k_m"


def passing(outcomes):
    outcomes = list(outcomes)
    assert verdict_of(outcomes).violations == []
    return outcomes


def stages(outcomes):
    return {outcome.stage for outcome in outcomes if isinstance(outcome, JudgedFit)}


@pytest.mark.slow(but="olmoe|nemotron")
@pytest.mark.parametrize("architecture", ["minicpm3", "nemotron_h", "phi3", "olmoe"])
def test_architecture(engine, architecture):
    (path,) = tiny_models(f"^{architecture}$")
    outcomes = passing(check_architecture(path, engine))
    assert sum(isinstance(outcome, RealLoad) for outcome in outcomes) >= 3
    assert verdict_of(outcomes).stock_faults == []


@pytest.mark.slow(but="q8_0|no context|draft|host")
@pytest.mark.parametrize("option", options.OPTIONS)
def test_option(engine, option):
    probe = options.option_probe(engine, LLAMA, option)
    reached = stages(passing(sweep("options", probe, ["auto"])))
    assert reached == {None} if option == "cache on the host" else {1, 2} <= reached


@pytest.mark.slow
def test_mtp(engine):
    assert 4 in stages(passing(options.check_option(MTP_FAMILY, "one slot", True, engine)))


@pytest.mark.slow(but="igpu")
@pytest.mark.parametrize("kind", options.KINDS)
def test_auto_leaves_other_devices_to_stock(engine, kind):
    cells = passing(options.check_kind(LLAMA, kind, engine))
    assert stages(cell for cell in cells if cell.order == "auto") == {None}
    assert 1 in stages(cell for cell in cells if cell.order == "ffn")


@pytest.mark.slow
def test_an_unused_card_leaves_the_other_to_the_ladder(engine):
    cells = passing(options.check_unused_card(LLAMA, engine))
    assert [cell.stage for cell in cells] == [None, 1, 2, 3, 5] * 2


def test_split_files(engine):
    assert {1, 2, 3, 5} <= stages(passing(options.check_split_files(engine)))


@pytest.mark.parametrize("check", unchanged.CHECKS)
def test_unchanged(engine, check):
    assert stages(passing(check(LLAMA, engine))) == {None}


@pytest.mark.slow(but="5")
@pytest.mark.parametrize("stage", [4, 5])
def test_a_server_with_mtp_wakes_into_the_same_placement(engine, stage):
    (note,) = sleep.check_sleep(stage, True, engine)
    assert note.violations == []


def test_a_model_that_does_not_load_is_a_violation_and_no_skip(engine, tmp_path):
    (tmp_path / "junk.gguf").write_bytes(b"GGUF" + bytes(100))
    probe = Probe(engine, "junk", tmp_path / "junk.gguf", ())
    outcomes = [*sweep("x", probe, ["ffn"]), *check_real_loads("x", probe)]
    checks = [finding.check for outcome in outcomes for finding in outcome.violations]
    assert checks == ["does not load", "does not run"]


def test_the_cache_keeps_the_test_models_of_only_one_build(tmp_path, monkeypatch):
    def build(version):
        generator = tmp_path / "test-llama-archs"
        generator.write_text(f'#!/bin/sh\necho {version} > "$6/model.gguf"\n')
        generator.chmod(0o755)

    cache = tmp_path / "cache"
    monkeypatch.setenv("FITCHECK_CACHE", str(cache))
    monkeypatch.setattr(architectures, "lib_dir", lambda: tmp_path)
    others = {cache / "architectures-of-mine", cache / "skeleton-0123abcd"}
    for folder in (*others, cache / "architectures-0123abcd"):  # the last is version 0.1's
        folder.mkdir(parents=True)

    for version in ("old", "new"):
        build(version)
        models = [*tiny_models("^llama$"), *tiny_models("^qwen3$")]
        assert [model.read_text().strip() for model in models] == [version] * 2
        assert set(cache.iterdir()) == others | {model.parents[1] for model in models}
