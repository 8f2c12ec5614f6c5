"""The build chooses its GPU backend by the card and the toolkit, and says which."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fitcheck.engine import contents, toolkits
from fitcheck.engine.toolkits import card_maker, choose

ROOT = Path(__file__).parents[2]
NVIDIA_SMI = "echo 'GPU 0: NVIDIA GeForce RTX 4070 Ti SUPER (UUID: GPU-0)'"
NO_DRIVER = "echo 'NVIDIA-SMI has failed because it could not communicate'; exit 9"
CUDA = {"nvidia-smi": NVIDIA_SMI, "nvcc": "true"}
HIP = {"hipcc": "true", "hipconfig": "echo /rocm/llvm/bin"}
VULKAN = {"glslc": "true", "c++": "true"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Its programs are scripts. Those that it lacks fail, so that no real one is found."""
    folder = tmp_path / "the programs"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CUDACXX", raising=False)

    def with_programs(programs):
        for name, script in (dict.fromkeys(CUDA | HIP | VULKAN, "exit 1") | programs).items():
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)
        return folder

    return with_programs


@pytest.mark.parametrize(
    ("devices", "maker"),
    [
        ({}, None),
        ({"0000:00:02.0": "0x030000 0x8086"}, None),  # in the processor
        ({"0000:03:00.0": "0x030000 0x1a03"}, None),  # a server's console
        ({"0000:01:00.1": "0x040300 0x10de"}, None),  # a sound device
        ({"0000:03:00.0": "0x030000 0x8086"}, "Intel"),
        ({"0000:00:02.0": "0x030000 0x8086", "0000:03:00.0": "0x030000 0x1002"}, "AMD"),
        ({"0000:0a:00.0": "0x030000 0x1002", "0000:0b:00.0": "0x030200 0x10de"}, "NVIDIA"),
    ],
)
def test_the_card_is_found_on_the_bus(machine, tmp_path, devices, maker):
    machine({"nvidia-smi": NO_DRIVER})
    for address, ids in devices.items():
        (tmp_path / "pci" / address).mkdir(parents=True)
        for name, text in zip(("class", "vendor"), ids.split(), strict=True):
            (tmp_path / "pci" / address / name).write_text(text + "\n")
    assert card_maker(tmp_path / "pci") == maker


def test_under_wsl_only_the_driver_shows_the_card(machine, tmp_path):
    machine(CUDA)
    assert card_maker(tmp_path / "no bus") == "NVIDIA"


@pytest.mark.parametrize(
    ("maker", "programs", "backend"),
    [
        ("NVIDIA", CUDA | HIP | VULKAN, "CUDA"),
        ("NVIDIA", CUDA | HIP | VULKAN | {"nvcc": "exit 1"}, "Vulkan"),
        ("NVIDIA", CUDA | VULKAN | {"nvidia-smi": NO_DRIVER}, "Vulkan"),
        ("AMD", CUDA | HIP | VULKAN, "HIP"),
        ("AMD", CUDA | VULKAN, "Vulkan"),
        ("Intel", CUDA | HIP | VULKAN, "Vulkan"),
    ],
)
def test_the_makers_own_toolkit_comes_before_vulkan(machine, maker, programs, backend):
    machine(programs)
    options, reason = choose(maker)
    assert [name for name in options if name.startswith("GGML_")] == [f"GGML_{backend.upper()}"]
    assert reason.startswith(f"building for your {maker} card with {backend}.")


@pytest.mark.parametrize(
    ("maker", "programs", "remedy"),
    [
        ("NVIDIA", HIP | {"nvidia-smi": NVIDIA_SMI}, "CUDA Toolkit"),
        ("AMD", CUDA, "ROCm"),
        ("Intel", VULKAN | {"c++": "exit 1"}, "Vulkan SDK"),
    ],
)
def test_a_card_without_a_toolkit_is_told_what_to_install(machine, maker, programs, remedy):
    machine(programs)
    options, reason = choose(maker)
    assert (options, remedy in reason, "CPU alone" in reason) == ({}, True, True)


def test_a_toolkit_that_fails_its_trial_is_passed_over_with_its_reason(machine):
    too_new = "echo 'host.h:9:2: error: gcc 15 is too new; see [1]' >&2; exit 1"
    folder = machine(CUDA | VULKAN | {"nvcc": too_new})
    assert configured(folder) == [
        "-- fitcheck: building for your NVIDIA card with Vulkan. "
        f"Not CUDA, as {folder / 'nvcc'} fails (gcc 15 is too new; see [1]).",
        "-- [] [ON] []",
    ]


def test_toolkits_without_a_card_are_not_used(machine):
    machine(CUDA | HIP | VULKAN)
    assert choose(None)[0] == {}


def configured(folder, *definitions):
    """What cmake/gpu.cmake says, and what it sets."""
    script = folder / "choose.cmake"
    script.write_text(f"""
        include("{ROOT}/cmake/report.cmake")
        include("{ROOT}/cmake/gpu.cmake")
        message(STATUS "[${{GGML_CUDA}}] [${{GGML_VULKAN}}] [${{CMAKE_CUDA_COMPILER}}]")
    """)
    cmake = shutil.which("cmake", path=Path(sys.executable).parent)
    command = [cmake, f"-DPython_EXECUTABLE={sys.executable}", *definitions, "-P", script]
    return subprocess.check_output(command, text=True, start_new_session=True).splitlines()


def test_cmake_takes_the_choice(machine):
    folder = machine(CUDA)
    assert configured(folder) == [
        "-- fitcheck: building for your NVIDIA card with CUDA.",
        f"-- [ON] [] [{folder / 'nvcc'}]",
    ]


@pytest.mark.parametrize(
    ("option", "result"), [("GGML_VULKAN=ON", "[] [ON] []"), ("GGML_CUDA=OFF", "[OFF] [] []")]
)
def test_cmake_args_override_the_choice(machine, option, result):
    said = configured(machine(CUDA | VULKAN), f"-D{option}")
    assert said == [f"-- fitcheck: building with {option}, as asked.", f"-- {result}"]


@pytest.mark.parametrize(
    ("libraries", "advice"),
    [
        (["cpu", "sim"], "no backend for your NVIDIA card. Install NVIDIA's driver"),
        (["cpu-haswell", "cpu-x64", "vulkan"], "Vulkan backend does not find your NVIDIA card"),
    ],
)
def test_an_install_that_misses_the_card_says_why(machine, monkeypatch, libraries, advice):
    folder = machine(CUDA)
    for name in libraries:
        (folder / f"libggml-{name}.so").touch()
    monkeypatch.setattr(contents, "lib_dir", lambda: folder)
    assert advice in contents.why_no_card()


def test_version_gives_that_advice(cli, machine):
    if contents.gpu_backends():
        pytest.skip("this is a GPU build")
    machine(CUDA)
    lines = cli("--version").stdout.splitlines()
    assert lines[2:4] == ["Backends: CPU", "Cards: none found"]
    assert lines[4].endswith(toolkits.what_to_install("NVIDIA"))
