"""The bundled llama-server has its web UI and TLS, or says what it lacks."""

import filecmp
from pathlib import Path

import pytest

from fitcheck.engine.contents import left_out
from fitcheck.evidence.verify.lending_chats import ask, chat_args
from fitcheck.programs.server import ServerError, serve
from tests.models.hub_server import over_https


def unless_left_out(part):
    sentences = [sentence for sentence in left_out() if part in sentence]
    return pytest.mark.skipif(bool(sentences), reason=" ".join(sentences))


@pytest.fixture
def model(engine):
    return Path(chat_args(engine)[1])


def test_it_has_the_web_ui_unless_it_says_otherwise(model):
    with serve(["-m", str(model), "-c", "256"]) as server:
        has_page = "<html" in server.client.get("/").text
        assert has_page == ("lacks the web UI" not in server.log())


@unless_left_out("TLS")
def test_hf_downloads_over_https(model, tmp_path):
    with (
        over_https(model, tmp_path) as (flags, variables),
        serve([*flags, "-c", "256"], variables=variables) as server,
    ):
        assert len(ask(server, [[400, 401]], 2)[0].tokens) == 2
    (download,) = tmp_path.glob("downloads/**/*.gguf")
    assert filecmp.cmp(download, model, shallow=False)


@unless_left_out("TLS")
def test_hf_refuses_a_certificate_that_it_does_not_trust(model, tmp_path):
    with (
        over_https(model, tmp_path) as (flags, variables),
        pytest.raises(ServerError, match="ended while loading"),
        serve(flags, variables=variables | {"SSL_CERT_FILE": None}),
    ):
        pass
    assert list(tmp_path.glob("downloads/**/*.gguf")) == []
