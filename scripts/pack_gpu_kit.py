"""Compile fitcheck for a CUDA machine that has no network, and pack it into gpu-run/kit.

The CUDA backend takes about an hour of one core. Our patches do not touch it, so it is built from
unpatched source, once for each version of llama.cpp and set of options, and kept in the cache.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path

import llama_source
import pybind11

from fitcheck.base.cache import cached
from fitcheck.base.units import MIB

ROOT = Path(__file__).resolve().parent.parent
KIT = ROOT / "gpu-run" / "kit"
LIB_DIR = Path("fitcheck/engine/llama")

_CUDA_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_BUILD_RPATH": "$ORIGIN",
    "CMAKE_CUDA_FLAGS_RELEASE": "-O1 -DNDEBUG",  # of the host's code; kernels are always optimised
    "BUILD_SHARED_LIBS": "ON",
    "GGML_BACKEND_DL": "ON",
    "GGML_NATIVE": "OFF",
    "GGML_CCACHE": "OFF",
    "GGML_CUDA": "ON",
    "GGML_CUDA_FA_QUANTS": "f16-f16;q8_0-q8_0",
    "GGML_CUDA_NCCL": "OFF",
    "GGML_CUDA_COMPRESSION_MODE": "none",  # xz does far better on the whole
    "LLAMA_BUILD_COMMON": "OFF",
}
# A desktop's instructions, whatever this machine and the other have.
_CPU_OPTIONS = {
    **{f"GGML_{name}": "ON" for name in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")},
    **{f"GGML_AVX{name}": "OFF" for name in ("_VNNI", "512", "512_VBMI", "512_VNNI", "512_BF16")},
}
# The CUDA backend is packed apart, and the other machine has no network and no browser.
_LEFT_OUT = {"GGML_CUDA": "OFF", "LLAMA_BUILD_UI": "OFF", "LLAMA_OPENSSL": "OFF"}
_TEST_PACKAGES = ("pytest", "pytest-xdist", "filelock")
# They would double the kit, so the machine must have NumPy and matplotlib. hf-xet only downloads.
_NOT_CARRIED = {"numpy", "matplotlib", "pillow", "fonttools", "contourpy", "kiwisolver", "hf-xet"}


def run(*command: str | Path) -> str:
    tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # With these, ccache serves all that the ordinary build has compiled alike.
    env = {"PATH": tools, "CCACHE_BASEDIR": str(ROOT), "CCACHE_NOHASHDIR": "1"}
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, text=True, capture_output=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


def configure(source: Path, build: Path, options: dict[str, str]) -> None:
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    run("cmake", "-S", source, "-B", build, "-G", "Ninja", *definitions)


def pack(archive: Path, fill: Callable[[Path], object], preset: int = 6) -> None:
    """An archive of all that `fill` puts into the folder that it is given."""
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder))
        with tarfile.open(archive, "w:xz", preset=preset) as packed:
            for path in sorted(Path(folder).iterdir()):
                packed.add(path, path.name)


def cuda_backend(architecture: str, toolkit: Sequence[str], built: Path | None) -> Path:
    """`toolkit` holds CMake's NAME=VALUE for parts of CUDA that it cannot find by itself."""
    options = _CUDA_OPTIONS | {"CMAKE_CUDA_ARCHITECTURES": f"{architecture}-real"}

    def compile_backend() -> Path:
        print("Compiling the CUDA backend, which takes about an hour of one core.")
        work = KIT.with_name("cuda")  # kept, so that an interrupted build goes on
        source = work / "llama.cpp"
        work.mkdir(parents=True, exist_ok=True)
        llama_source.unpack(llama_source.download(ROOT / "build" / "download"), source)
        configure(source, work / "build", options | dict(each.split("=", 1) for each in toolkit))
        run("cmake", "--build", work / "build", "--target", "ggml-cuda")
        return work / "build" / "bin" / "libggml-cuda.so"

    def fill(folder: Path) -> None:
        (folder / LIB_DIR).mkdir(parents=True)
        run("strip", "-o", folder / LIB_DIR / "libggml-cuda.so", built or compile_backend())

    pin = re.findall(r"sha256:(\w+)", llama_source.PIN.read_text())
    return cached("cuda-backend", [pin, options], "cuda.tar.xz", lambda path: pack(path, fill))


def packages(python: str) -> Path:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [*project["dependencies"], *_TEST_PACKAGES]
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]

    def fill(folder: Path) -> None:
        report = run(*install, "--dry-run", "--ignore-installed", "--report", "-", *needs)
        resolved = [each["metadata"] for each in json.loads(report)["install"]]
        carried = [each for each in resolved if each["name"].lower() not in _NOT_CARRIED]
        pins = [f"{each['name']}=={each['version']}" for each in carried]
        run(*install, "--no-deps", "--no-compile", "--target", folder, *pins)

    key = [run(python, "--version"), needs, sorted(_NOT_CARRIED)]
    return cached("kit-packages", key, "packages.tar.xz", lambda path: pack(path, fill, preset=3))


def install_fitcheck(python: str, folder: Path) -> None:
    build = KIT.with_name("build")
    options = {"Python_EXECUTABLE": python, "pybind11_DIR": pybind11.get_cmake_dir()}
    configure(ROOT, build, {"CMAKE_BUILD_TYPE": "Release", **options, **_CPU_OPTIONS, **_LEFT_OUT})
    run("cmake", "--build", build, "--parallel", str(os.cpu_count()))
    run("cmake", "--install", build, "--component", "fitcheck", "--prefix", folder, "--strip")
    sources = ("fitcheck", "tests/*.py", "scripts/benchmark_tiers.py", "pyproject.toml")
    for name in run("git", "ls-files", *sources).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu-run pack", description=__doc__)
    parser.add_argument("--python", default="python3.12", help="of the other machine's version")
    parser.add_argument("--architecture", default="90", help="the card's; 90 is an H100 or H200")
    parser.add_argument(
        "-D",
        dest="toolkit",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="for CMake, where parts of CUDA lie outside its toolkit",
    )
    parser.add_argument(
        "--cuda-backend", type=Path, help="a libggml-cuda.so that was built with the same options"
    )
    args = parser.parse_args()
    if not (python := shutil.which(args.python)):
        sys.exit(f"There is no {args.python}. Pass --python, such as one that micromamba installs.")

    shutil.rmtree(KIT, ignore_errors=True)
    KIT.mkdir(parents=True)
    shutil.copy(ROOT / "scripts" / "gpu-run", KIT)
    shutil.copy(packages(python), KIT)
    pack(KIT / "fitcheck.tar.xz", lambda folder: install_fitcheck(python, folder), preset=1)
    shutil.copy(cuda_backend(args.architecture, args.toolkit, args.cuda_backend), KIT)
    for file in sorted(KIT.iterdir()):
        print(f"{file.stat().st_size / MIB:6.1f} MiB  {file.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
