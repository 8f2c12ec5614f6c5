"""`make test-wheel`: the wheel in dist/, installed where there is no compiler."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.installs.using import QUESTION, ROOT, SMALL_CARD, Install, answer, lavapipe
from tests.lending.log import LENDING_LINE
from tests.models.hub_server import over_https


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    wheels = list(ROOT.glob("dist/*.whl"))
    assert wheels, "dist/ has no wheel: run `make wheel`"
    return Install(tmp_path_factory.mktemp("home"), "--only-binary", ":all:", *wheels)


def test_it_holds_vulkan_and_leaves_nothing_out(install):
    version = install.run("--version", **lavapipe())
    assert "Backends: Vulkan, CPU\nCards: llvmpipe" in version
    assert "lacks" not in version


def test_it_names_no_folder_of_the_machine_that_built_it(install):
    files = [path for path in install.home.glob("venv/**/fitcheck/**/*") if path.is_file()]
    assert len(files) > 100
    assert [path.name for path in files if bytes(ROOT) in path.read_bytes()] == []


def test_it_plans_and_verifies(install):
    model = "qwen3.8-27b-ud-q4_k_m"
    assert "llama-server" in install.run("plan", model, "--vram", "15500MiB", "-c", "60k")
    fit = ("llama-fit-params", "-m", model, "-c", "61440")
    assert "-ot" in install.run("exec", "--vram", "15500MiB", *fit)
    assert "violation" in install.run("verify", "sleep")


def test_it_serves_and_lends_on_a_card_that_is_too_small(install, smollm2_model):
    with install.serve(smollm2_model, *SMALL_CARD) as server:
        assert "Paris" in answer(server)
        assert LENDING_LINE in server.log()


@pytest.fixture
def steady_lavapipe(tmp_path):
    """Its free memory is the machine's, which wavers by more than SmolLM2's size."""
    copy, library = tmp_path / "meminfo", tmp_path / "still_memory.so"
    copy.write_bytes(Path("/proc/meminfo").read_bytes())
    source = Path(__file__).with_name("still_memory.c")
    options = ("-shared", "-fPIC", f'-DCOPY="{copy}"')
    subprocess.run(["cc", *options, source, "-o", library], check=True)
    return lavapipe() | {"LD_PRELOAD": str(library)}


def test_it_serves_and_lends_on_vulkan(install, smollm2_model, steady_lavapipe):
    devices = install.run("exec", "llama-server", "--list-devices", **steady_lavapipe)
    free_mib = int(re.search(r"Vulkan0: .* (\d+) MiB free", devices)[1])
    flags = ("-fitt", str(free_mib - 160), "-c", "1k")
    with install.serve(smollm2_model, *flags, **steady_lavapipe) as server:
        assert "Paris" in answer(server)
        assert LENDING_LINE in server.log()


def test_without_vulkans_loader_it_serves_on_the_cpu(install, smollm2_model, tmp_path):
    (tmp_path / "libvulkan.so.1").write_text("The loader cannot be loaded.")
    variables = lavapipe() | {"LD_LIBRARY_PATH": str(tmp_path)}
    assert "Cards: none found" in install.run("--version", **variables)
    with install.serve(smollm2_model, "-c", "1k", **variables) as server:
        assert "Paris" in answer(server)


def test_hf_downloads_over_https(install, smollm2_model, tmp_path):
    with (
        over_https(smollm2_model, tmp_path) as (flags, variables),
        install.serve(*flags, *SMALL_CARD, **variables) as server,
    ):
        assert "Paris" in answer(server)
        assert LENDING_LINE in server.log()


def test_a_browser_chats_through_the_web_ui(install, smollm2_model):
    chromium = shutil.which("chromium")
    assert chromium, "Chromium is missing. On Debian: apt-get install chromium"
    with (
        install.serve(smollm2_model, *SMALL_CARD, "--temp", "0", "-n", "12") as server,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium) as browser,
    ):
        page = browser.new_page()
        page.goto(str(server.client.base_url))
        message = page.get_by_role("textbox").first
        message.fill(QUESTION)
        expect(page.get_by_text("Paris")).to_have_count(0)
        message.press("Enter")
        expect(page.get_by_text("Paris").first).to_be_visible(timeout=120_000)
