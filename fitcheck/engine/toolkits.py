"""Which of llama.cpp's GPU backends suits this machine's card, and what building it takes.

The build runs this file before fitcheck is installed, so it uses the standard library alone.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

PCI_DEVICES = Path("/sys/bus/pci/devices")
_MAKERS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}  # in our order of preference
_DISPLAY_CLASS = "0x03"
_INTEL_BUILT_IN = "0000:00:02.0"  # shares the CPU's RAM, so no model is too large for it alone

Options = dict[str, str]  # for CMake


class Toolkit(NamedTuple):
    name: str
    find: Callable[[], Options | None]
    what_to_install: str


def card_maker(pci_devices: Path = PCI_DEVICES) -> str | None:
    """Of the card to build for. WSL and some containers show a card to `nvidia-smi` alone."""
    if _nvidia_driver_works():
        return "NVIDIA"
    vendors = {
        (device / "vendor").read_text().strip()
        for device in pci_devices.glob("*")
        if (device / "class").read_text().startswith(_DISPLAY_CLASS)
        and device.name != _INTEL_BUILT_IN
    }
    return next((maker for vendor, maker in _MAKERS.items() if vendor in vendors), None)


def _nvidia_driver_works() -> bool:
    program = _find_program("nvidia-smi", "/usr/lib/wsl/lib")
    return bool(program and "GPU " in (_output(program, "-L") or ""))


def _find_cuda() -> Options | None:
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    folders = [f"{home}/bin" for home in (*homes, "/usr/local/cuda", "/opt/cuda") if home]
    nvcc = os.environ.get("CUDACXX") or _find_program("nvcc", *folders)
    if not (nvcc and _nvidia_driver_works()):
        return None
    # Fails where cuBLAS is missing, and where nvcc knows neither this card nor this compiler.
    if not _compiles("#include <cublas_v2.h>", ".cu", nvcc, "-arch=native", "-lcublas"):
        return None
    return {"GGML_CUDA": "ON", "CMAKE_CUDA_COMPILER": nvcc}


def _find_hip() -> Options | None:
    hipcc = _find_program("hipcc", f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/bin")
    source = (
        "#include <hip/hip_version.h>\n#include <hipblas/hipblas.h>\n"
        "static_assert(HIP_VERSION >= 60300000);"
    )
    if not (hipcc and _compiles(source, ".hip", hipcc, "-std=c++17", "-lhipblas", "-lrocblas")):
        return None
    clang_folder = _output(str(Path(hipcc).with_name("hipconfig")), "--hipclangpath")
    if not clang_folder:
        return None
    return {"GGML_HIP": "ON", "CMAKE_HIP_COMPILER": f"{clang_folder.strip()}/clang++"}


def _find_vulkan() -> Options | None:
    sdk = os.environ.get("VULKAN_SDK", "/usr")
    glslc = _find_program("glslc", f"{sdk}/bin")
    source = (
        "#include <vulkan/vulkan_core.h>\n#include <spirv/unified1/spirv.hpp>\n"
        "VkLayerSettingEXT newest_type_that_ggml_needs;"
    )
    flags = (f"-I{sdk}/include", f"-L{sdk}/lib", "-lvulkan")
    if not (glslc and _compiles(source, ".cpp", "c++", *flags)):
        return None
    return {"GGML_VULKAN": "ON", "Vulkan_GLSLC_EXECUTABLE": glslc}


_CUDA = Toolkit("CUDA", _find_cuda, "NVIDIA's driver and a CUDA Toolkit that knows the card")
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
    return f"Install {toolkits}, and install fitcheck again."


def choose(maker: str | None) -> tuple[Options, str]:
    """The options to build with, and a sentence that gives the reason."""
    if maker is None:
        return {}, "found no graphics card, so this build is for the CPU alone."
    for toolkit in _TOOLKITS[maker]:
        if options := toolkit.find():
            return options, f"building for your {maker} card with {toolkit.name}."
    lack = f"found your {maker} card but no toolkit for it, so this build is for the CPU alone."
    return {}, f"{lack} {what_to_install(maker)}"


def _find_program(name: str, *other_folders: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(other_folders))


def _compiles(source: str, suffix: str, compiler: str, *flags: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        trial = Path(folder, "trial" + suffix)
        trial.write_text(source + "\nint main() {}\n")
        return _output(compiler, str(trial), "-o", f"{folder}/trial", *flags) is not None


def _output(*command: str) -> str | None:
    """None unless the command succeeds. A broken driver can make its tools hang."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout


if __name__ == "__main__":
    chosen, reason = choose(card_maker())
    print(reason, *(f"{name}={value}" for name, value in chosen.items()), sep="\n")
