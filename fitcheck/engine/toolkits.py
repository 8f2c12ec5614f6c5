"""Which of llama.cpp's GPU backends suits this machine's card, and what building it takes.

The build runs this file before fitcheck is installed, so it uses the standard library alone.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PCI_DEVICES = Path("/sys/bus/pci/devices")
_MAKERS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}  # in our order of preference
_DISPLAY_CLASS = "0x03"
_INTEL_BUILT_IN = "0000:00:02.0"  # shares the CPU's RAM, so no model is too large for it alone
_WSL_DRIVER = "/usr/lib/wsl/lib"

Options = dict[str, str]  # for CMake


class UnusableError(Exception):
    """Says why a toolkit cannot be built with."""


class Toolkit(NamedTuple):
    name: str
    find: Callable[[], Options]
    what_to_install: str


def card_maker(pci_devices: Path = PCI_DEVICES) -> str | None:
    """Of the card to build for. WSL and some containers show a card to `nvidia-smi` alone."""
    with suppress(UnusableError):
        if "GPU " in _run(_find_program("nvidia-smi", _WSL_DRIVER), "-L"):
            return "NVIDIA"
    vendors = {
        (device / "vendor").read_text().strip()
        for device in pci_devices.glob("*")
        if (device / "class").read_text().startswith(_DISPLAY_CLASS)
        and device.name != _INTEL_BUILT_IN
    }
    return next((maker for vendor, maker in _MAKERS.items() if vendor in vendors), None)


def _find_cuda() -> Options:
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    folders = [f"{home}/bin" for home in (*homes, "/usr/local/cuda", "/opt/cuda") if home]
    nvcc = os.environ.get("CUDACXX") or _find_program("nvcc", *folders)
    _run(_find_program("nvidia-smi", _WSL_DRIVER), "-L")
    host_compiler = os.environ.get("CUDAHOSTCXX")
    flags = ["-arch=native", "-lcublas", *(["-ccbin", host_compiler] if host_compiler else [])]
    # Fails where cuBLAS is missing, and where nvcc knows neither this card nor this compiler.
    _compile("#include <cublas_v2.h>", ".cu", nvcc, *flags)
    return {"GGML_CUDA": "ON", "CMAKE_CUDA_COMPILER": nvcc}


def _find_hip() -> Options:
    hipcc = _find_program("hipcc", f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/bin")
    source = (
        "#include <hip/hip_version.h>\n#include <hipblas/hipblas.h>\n"
        'static_assert(HIP_VERSION >= 60300000, "ROCm is older than 6.3");'
    )
    _compile(source, ".hip", hipcc, "-std=c++17", "-lhipblas", "-lrocblas")
    clang_folder = _run(str(Path(hipcc).with_name("hipconfig")), "--hipclangpath").strip()
    return {"GGML_HIP": "ON", "CMAKE_HIP_COMPILER": f"{clang_folder}/clang++"}


def _find_vulkan() -> Options:
    sdk = os.environ.get("VULKAN_SDK", "/usr")
    glslc = _find_program("glslc", f"{sdk}/bin")
    source = (
        "#include <vulkan/vulkan_core.h>\n#include <spirv/unified1/spirv.hpp>\n"
        'static_assert(VK_HEADER_VERSION >= 272, "the headers are older than 1.3.272");'
    )
    _compile(source, ".cpp", "c++", f"-I{sdk}/include", f"-L{sdk}/lib", "-lvulkan")
    return {"GGML_VULKAN": "ON", "Vulkan_GLSLC_EXECUTABLE": glslc}


_CUDA = Toolkit("CUDA", _find_cuda, "NVIDIA's driver and a CUDA Toolkit with cuBLAS")
_HIP = Toolkit("HIP", _find_hip, "ROCm 6.3 or later with hipBLAS")
_VULKAN = Toolkit(
    "Vulkan",
    _find_vulkan,
    "the Vulkan SDK 1.3.272 or later (on Ubuntu 24.04: apt install glslc libvulkan-dev "
    "spirv-headers)",
)
_TOOLKITS = {"NVIDIA": (_CUDA, _VULKAN), "AMD": (_HIP, _VULKAN), "Intel": (_VULKAN,)}


def what_to_install(maker: str) -> str:
    toolkits = ", or ".join(toolkit.what_to_install for toolkit in _TOOLKITS[maker])
    again = "install fitcheck again with pip's --force-reinstall, or make -B install"
    return f"Install {toolkits}. Then {again}."


def choose(maker: str | None) -> tuple[Options, str]:
    """The options to build with, and a sentence that gives the reason."""
    if maker is None:
        return {}, "found no graphics card, so this build is for the CPU alone."
    passed_over = ""
    for toolkit in _TOOLKITS[maker]:
        try:
            choice = f"building for your {maker} card with {toolkit.name}."
            return toolkit.find(), choice + passed_over
        except UnusableError as error:
            passed_over += f" Not {toolkit.name}, as {error}."
    lack = f"found your {maker} card but no toolkit for it, so this build is for the CPU alone."
    return {}, f"{lack}{passed_over} {what_to_install(maker)}"


def _find_program(name: str, *other_folders: str) -> str:
    if path := shutil.which(name) or shutil.which(name, path=os.pathsep.join(other_folders)):
        return path
    raise UnusableError(f"there is no {name}")


def _compile(source: str, suffix: str, compiler: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trial = Path(folder, "trial" + suffix)
        trial.write_text(source + "\nint main() {}\n")
        _run(compiler, str(trial), "-o", f"{folder}/trial", *flags)


def _run(program: str, *words: str) -> str:
    """A broken driver can make its tools hang."""
    try:
        done = subprocess.run([program, *words], capture_output=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnusableError(f"{program} does not run ({type(error).__name__})") from None
    if done.returncode:
        lines = (done.stderr + done.stdout).splitlines() or ["no message"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise UnusableError(f"{program} fails ({cause.rpartition('error:')[2].strip()})")
    return done.stdout


if __name__ == "__main__":
    chosen, reason = choose(card_maker())
    print(reason, *(f"{name}={value}" for name, value in chosen.items()), sep="\n")
