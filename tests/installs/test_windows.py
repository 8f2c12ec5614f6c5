"""`make test-windows`: the zip in dist/ under Wine, whose Vulkan needs a display."""

import os
import re
import shutil
import signal
import subprocess

import pytest

from fitcheck.base.units import MIB
from fitcheck.engine.cards import Card, backend_setting
from fitcheck.evidence.verify.lending_chats import ask, capacity_changes
from fitcheck.evidence.verify.lending_draws import FFN_ON_CPU
from fitcheck.programs.server import ServerError
from tests.installs.using import ROOT, answer, lavapipe, running
from tests.lending import smollm2
from tests.lending.log import LENDING_LINE
from tests.lending.rounding import assert_chats_close
from tests.models.hub_server import over_https
from tests.wine import wine_variables

NAME = "fitcheck-windows-x64"
CONTEXT = 512


@pytest.fixture(scope="module")
def variables():
    assert shutil.which("wine"), "Wine is missing. On Debian: apt-get install wine wine64"
    variables = wine_variables() | lavapipe() | {"LC_ALL": "C.UTF-8"}
    # Otherwise Wine's own services would be children of the first server, and end with it.
    subprocess.run(["wineboot"], env=os.environ | variables, check=True)
    return variables


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("Program Files")
    shutil.unpack_archive(ROOT / f"dist/{NAME}.zip", folder)
    return folder / NAME


def without_vulkan(variables):
    return variables | {"WINEDLLOVERRIDES": variables["WINEDLLOVERRIDES"] + ";vulkan-1="}


def output(program, *words, variables, status=0):
    command, env = ["wine", program, *words], os.environ | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("test-fit-ladder", r"assertions : [1-9]"),
        ("test-kv-lend", r"assertions : [1-9]"),
        ("test-few-mulmat", r"\d{4,} checks, 0 failures"),
    ],
)
def test_the_series_own_tests_pass_on_the_zips_libraries(unpacked, variables, name, verdict):
    program = shutil.copy(ROOT / f"dist/windows/bin/{name}.exe", unpacked)
    assert re.search(verdict, output(program, variables=variables))


def test_each_program_finds_the_card_and_lacks_nothing(unpacked, variables):
    for name in ("llama-server", "llama-bench", "llama-fit-params"):
        said = output(unpacked / f"{name}.exe", "--list-devices", variables=variables)
        assert "Vulkan0: llvmpipe" in said
        assert "lacks" not in said


def test_each_program_ends_by_itself(unpacked, variables, smollm2_model):
    server, model = unpacked / "llama-server.exe", ("-m", smollm2_model)
    assert "--kv-lend" in output(server, "--help", variables=variables)
    assert "--typo" in output(server, "--typo", variables=variables, status=1)
    assert "absent.gguf" in output(server, "-m", "absent.gguf", variables=variables, status=1)
    assert "-ngl" in output(unpacked / "llama-fit-params.exe", *model, variables=variables)
    bench = (unpacked / "llama-bench.exe", *model, "-p", "0", "-n", "2", "-r", "1")
    assert "tg2" in output(*bench, variables=variables)


def test_without_vulkan_it_serves_on_the_cpu(unpacked, variables, smollm2_model, tmp_path):
    model = tmp_path / "módel 小.gguf"
    model.symlink_to(smollm2_model)
    command = ["wine", unpacked / "llama-server.exe", "-m", model, "-c", CONTEXT, "-lv", 4]
    with running(command, without_vulkan(variables)) as server:
        assert "Paris" in answer(server)
        assert "<html" in server.client.get("/").text
        assert "Vulkan" not in server.log()
        server.process.send_signal(signal.SIGINT)  # Wine makes it a Ctrl-C
        assert server.process.wait(timeout=60) == 0


def test_tls_gets_as_far_as_the_certificate(unpacked, variables, smollm2_model, tmp_path):
    """No further: Wine 8 refuses even a trusted one, unless it has a revocation list."""
    with (
        over_https(smollm2_model, tmp_path) as (flags, of_hub),
        pytest.raises(ServerError, match="SSL server verification failed"),
        running(["wine", unpacked / "llama-server.exe", *flags], variables | of_hub),
    ):
        pass


def chats(server_command, variables):
    """SmolLM2's replies through every change of tier, and the log."""
    with running(server_command, variables) as server:
        turns = smollm2.turns(CONTEXT).values()
        replies = [reply for turn in turns for reply in ask(server, turn, smollm2.REPLY_TOKENS)]
        return replies, server.log()


@pytest.fixture
def server_command(unpacked, smollm2_model):
    return [
        "wine",
        unpacked / "llama-server.exe",
        "-m",
        smollm2_model,
        *smollm2.FLAGS,
        "-c",
        CONTEXT,
    ]


def test_it_says_the_same_with_lending_on_and_off(server_command, variables):
    """On a simulated card, which rounds as the CPU does, and which --fit finds too small."""
    card = {
        "GGML_BACKEND_PATH": str(ROOT / "dist/windows/bin/libggml-sim.dll"),
        "FITCHECK_SIM_CARDS": backend_setting([Card(150 * MIB)]),
    }
    variables = without_vulkan(variables) | card
    lent, log = chats(server_command, variables)
    expected, log_without = chats([*server_command, "--kv-lend", "off"], variables)

    assert (LENDING_LINE in log, LENDING_LINE in log_without) == (True, False)
    assert {new > old for old, new in capacity_changes(log)[1:]} == {True, False}
    assert "Paris" in lent[0].text
    assert [reply.text for reply in lent] == [reply.text for reply in expected]


def test_on_vulkan_lending_differs_about_as_two_placements_do(server_command, variables):
    """Vulkan rounds otherwise than the CPU, so moving a matrix may tip a close choice of word."""
    on_card = [*server_command, "-fit", "off", "-ngl", "all"]
    lent, log = chats([*on_card, *FFN_ON_CPU], variables)
    off, _ = chats([*on_card, *FFN_ON_CPU, "--kv-lend", "off"], variables)
    static, _ = chats(on_card, variables)

    assert {new > old for old, new in capacity_changes(log)[1:]} == {True, False}
    assert_chats_close(lent, static, off)
