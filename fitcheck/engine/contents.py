"""What this install's llama.cpp holds and lacks, and what to do about a lack."""

import os

from fitcheck.engine.installed import install_dir, lib_dir
from fitcheck.engine.toolkits import card_maker, what_to_install

_NO_GPU_BACKENDS = ("blas", "cpu", "rpc", "sim")
_NAMES = {"cuda": "CUDA", "hip": "HIP", "vulkan": "Vulkan", "metal": "Metal"}


def gpu_backends() -> list[str]:
    names = {path.stem.split("-")[1] for path in lib_dir().glob("libggml-*.so")}
    return [_NAMES.get(name, name) for name in sorted(names.difference(_NO_GPU_BACKENDS))]


def left_out() -> list[str]:
    """A sentence for each part of llama-server that the build could not make."""
    return (install_dir() / "left-out.txt").read_text(encoding="utf-8").splitlines()


def why_no_card() -> str | None:
    """For when llama.cpp finds no GPU: what keeps it from this machine's card, if there is one."""
    maker = card_maker()
    if maker is None:
        return None
    if backends := gpu_backends():
        return (
            f"This build's {' or '.join(backends)} backend does not find your {maker} card. Check "
            "that the card's driver is installed, and for Vulkan its loader (libvulkan1) too."
        )
    if path := os.environ.get("GGML_BACKEND_PATH"):
        return f"The backend in GGML_BACKEND_PATH, {path}, does not find your {maker} card."
    return f"This build has no backend for your {maker} card. {what_to_install(maker)}"
