"""Prints the cost table: of a small model, or in full of the one in FITCHECK_COST_MODEL."""

import os
import shlex

import pytest

from fitcheck.measure.campaign import Question, measure
from fitcheck.measure.rig import open_rig
from fitcheck.measure.summary import costs
from fitcheck.models.weights import generated
from fitcheck.report.console import console
from fitcheck.report.measurements import sections
from fitcheck.verify.shapes import MTP_FAMILY, small_spec

pytestmark = pytest.mark.cost


def test_every_lever_is_measured(engine, tmp_path, capsys):
    chosen = shlex.split(os.environ.get("FITCHECK_COST_MODEL", ""))
    small = small_spec(MTP_FAMILY, ffn_width=2048)
    words = chosen or [str(generated(engine, small)), "-c", "1024", "-t", "1"]
    with open_rig() as rig:
        question = Question("cost", words, quick=not chosen)
        results = measure(question, rig, tmp_path / "cost.json", lambda *_: None)
    with capsys.disabled():
        sections(results)[0].print(console())

    assert all(cost.freed_mib > 0 and cost.us_per_token_mib for cost in costs(results))
    assert {lever.stage for lever in results.levers} >= (
        {1, 2, 3, 5} if chosen else {1, 2, 3, 4, 5}
    )
    for arm in results.arms:
        assert len(arm.samples) == 3 * len(arm.depths)
        assert all((sample.drafted > 0) == ("MTP" in arm.name) for sample in arm.samples)
