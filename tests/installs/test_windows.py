"""`make test-windows`: the zip in dist/ under Wine, whose Vulkan needs a display."""

import os
import re
import shutil
import subprocess

import pytest

from fitcheck.evidence.verify.lending_chats import ask, capacity_changes
from fitcheck.evidence.verify.lending_draws import FFN_ON_CPU
from tests.installs.using import LENDING_LINE, ROOT, answer, lavapipe, running
from tests.lending import smollm2
from tests.wine import wine_variables

NAME = "fitcheck-windows-x64"
CONTEXT = 512


@pytest.fixture(scope="module")
def variables():
    assert shutil.which("wine"), "Wine is missing. On Debian: apt-get install wine wine64"
    variables = wine_variables() | lavapipe()
    # Otherwise Wine's own services would be children of the first server, and end with it.
    subprocess.run(["wineboot"], env=os.environ | variables, check=True)
    return variables


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("Program Files")
    shutil.unpack_archive(ROOT / f"dist/{NAME}.zip", folder)
    return folder / NAME


def output(program, *words, variables):
    command, env = ["wine", program, *words], os.environ | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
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


def test_without_vulkan_it_serves_on_the_cpu(unpacked, variables, smollm2_model):
    no_driver = {"WINEDLLOVERRIDES": variables["WINEDLLOVERRIDES"] + ";vulkan-1="}
    command = ["wine", unpacked / "llama-server.exe", "-m", smollm2_model, "-c", CONTEXT, "-lv", 4]
    with running(command, variables | no_driver) as server:
        assert "Paris" in answer(server)
        assert "<html" in server.client.get("/").text
        assert "Vulkan" not in server.log()


def test_it_says_the_same_with_lending_on_and_off(unpacked, variables, smollm2_model):
    flags = [*smollm2.FLAGS, "-c", CONTEXT, "-fit", "off", "-ngl", "all", *FFN_ON_CPU]
    command = ["wine", unpacked / "llama-server.exe", "-m", smollm2_model, *flags]

    def chat(mode):
        with running([*command, "--kv-lend", mode], variables) as server:
            turns = smollm2.turns(CONTEXT).values()
            replies = [reply for turn in turns for reply in ask(server, turn, smollm2.REPLY_TOKENS)]
            return [reply.text for reply in replies], server.log()

    (lent, log), (expected, _) = chat("on"), chat("off")
    assert LENDING_LINE in log
    assert {new > old for old, new in capacity_changes(log)[1:]} == {True, False}
    assert "Paris" in lent[0]
    assert lent == expected
