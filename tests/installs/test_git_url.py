"""`make test-install`: what is committed, as `pip install git+URL` builds it."""

import pytest

from tests.installs.using import ROOT, SMALL_CARD, Install, answer
from tests.lending.log import LENDING_LINE


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    return Install(tmp_path_factory.mktemp("home"), f"git+{ROOT.as_uri()}")


def test_nothing_is_left_out(install):
    version = install.run("--version")
    assert str(install.home) in version
    assert "lacks" not in version


def test_it_serves_and_lends_on_a_card_that_is_too_small(install, smollm2_model):
    with install.serve(smollm2_model, *SMALL_CARD) as server:
        assert "Paris" in answer(server)
        assert LENDING_LINE in server.log()
        assert "<html" in server.client.get("/").text
