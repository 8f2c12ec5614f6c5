"""Files that hold a header and no weights, which is all that --fit reads."""

from collections.abc import Callable, Sequence
from pathlib import Path

from fitcheck.base.cache import cache_path, cached, file_identity
from fitcheck.base.errors import BadInputError
from fitcheck.base.needs import extend_with_hole
from fitcheck.engine import Engine
from fitcheck.models.spec import Spec

_WRITER_VERSION = 1  # raise it when the same spec should give another file

# The short names that llama-quantize accepts too, and the one that files go by.
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}


def file_for(spec: Spec, kind: str, write: Callable[[Path], None]) -> Path:
    return cached(kind, *_key_and_name(spec), write)


def has_file(spec: Spec, kind: str) -> bool:
    return cache_path(kind, *_key_and_name(spec)).exists()


def _key_and_name(spec: Spec) -> tuple[object, str]:
    return [_WRITER_VERSION, spec], f"{spec.name}.gguf"


def skeleton(spec: Spec, *, vocabulary: bool = False) -> Path:
    """The header, then a hole: --fit reads no further. Serving it takes a `vocabulary`."""

    def write(path: Path) -> None:
        from fitcheck.models.writer import write_skeleton  # gguf takes 0.2 s to import

        write_skeleton(spec, path, vocabulary=vocabulary)

    return file_for(spec, "servable" if vocabulary else "skeleton", write)


def requantized(engine: Engine, shards: Sequence[Path], quant: str) -> Path:
    """A skeleton of a model in `quant`, such as Q3_K_M: it plans like the file, without weights."""
    name, file_type = quant_type(quant)

    def write(path: Path) -> None:
        engine.requantize(shards, file_type, path)
        extend_with_hole(path, engine.read_header(path).file_bytes)

    name = f"{shards[0].stem}-as-{name.lower()}.gguf"
    return cached("requantized", file_identity(shards[0]), name, write)


def quant_type(quant: str) -> tuple[str, int]:
    """Its full name, and llama.cpp's number for it."""
    from gguf import LlamaFileType  # gguf takes 0.2 s to import

    known = {
        member.name.removeprefix("MOSTLY_").removeprefix("ALL_"): member.value
        for member in LlamaFileType
        if member is not LlamaFileType.GUESSED
    }
    name = quant.strip().upper()
    name = _ALIASES.get(name, name)
    if name.startswith("UD-") or name.endswith("_XL"):
        raise BadInputError(
            f"{quant!r} is a publisher's own mix, and no type of llama-quantize; "
            f"plan the published file with -hf REPO:{name}"
        )
    if name not in known:
        raise BadInputError(f"{quant!r} is no type of llama-quantize, such as Q4_K_M or IQ2_XXS")
    return name, known[name]
