"""Writes a spec as a GGUF file."""

import itertools
import math
import string
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from fitcheck.base.needs import extend_with_hole
from fitcheck.models.spec import Spec, TensorGroup

_VALUE_TYPES = {
    "u32": gguf.GGUFValueType.UINT32,
    "i32": gguf.GGUFValueType.INT32,
    "f32": gguf.GGUFValueType.FLOAT32,
    "bool": gguf.GGUFValueType.BOOL,
    "str": gguf.GGUFValueType.STRING,
}


class Extent(NamedTuple):
    """Where one tensor's data belongs in the file."""

    name: str
    type: gguf.GGMLQuantizationType
    shape: list[int]
    offset_bytes: int
    size_bytes: int


def tensor_bytes(tensor: TensorGroup) -> int:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor.type]]
    return math.prod(tensor.shape) // block_size * block_bytes


def write_skeleton(spec: Spec, path: Path, *, vocabulary: bool = False) -> list[Extent]:
    """Write the header and leave a sparse hole for the weights."""
    writer = gguf.GGUFWriter(path, spec.architecture)
    writer.add_name(spec.name)
    writer.add_vocab_size(spec.vocab_size)
    for key, entry in spec.metadata.items():
        value_type = _VALUE_TYPES[entry.type.removesuffix("[]")]
        if entry.type.endswith("[]"):
            writer.add_key_value(key, entry.value, gguf.GGUFValueType.ARRAY, value_type)
        else:
            writer.add_key_value(key, entry.value, value_type)
    if vocabulary:
        _add_vocabulary(writer, spec.vocab_size)
    else:
        writer.add_tokenizer_model("none")

    extents = []
    data_bytes = 0
    for tensor in spec.each_tensor():
        tensor_type = gguf.GGMLQuantizationType[tensor.type]
        size_bytes = tensor_bytes(tensor)
        shape = tensor.shape[::-1]
        writer.add_tensor_info(tensor.name, shape, np.dtype("f4"), size_bytes, tensor_type)
        extents.append(Extent(tensor.name, tensor_type, tensor.shape, data_bytes, size_bytes))
        data_bytes += writer.ggml_pad(size_bytes, writer.data_alignment)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header_bytes = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    extend_with_hole(path, header_bytes + data_bytes)
    return [e._replace(offset_bytes=header_bytes + e.offset_bytes) for e in extents]


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """A made-up byte-level BPE vocabulary. With a merge a token, it loads as a real one does."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    byte_tokens = [chr(code) for code in [*printable, *range(256, 512 - len(printable))]]
    spellings = itertools.chain.from_iterable(
        itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(2)
    )
    words = ["".join(letters) for letters in itertools.islice(spellings, size - 257)]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*byte_tokens, *words, "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (size - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(size - 1)
    writer.add_eos_token_id(size - 1)
