"""Whether llama.cpp will take a LoRA or a projector with a model. No test load tries that."""

from fitcheck.engine import Header

# Older scripts write CLIP's own width, or 0, as the projection_dim of these.
_LLAVA_TYPES = ("mlp", "mlp_norm", "ldp", "ldpv2", "resampler", "adapter")
_TOWER_BLOCKS = ("v.blk.", "a.blk.")


def lora_fault(lora: Header, model: Header) -> str | None:
    """The conditions of src/llama-adapter.cpp."""
    if (lora.metadata.get("general.type"), lora.metadata.get("adapter.type")) != (
        "adapter",
        "lora",
    ):
        return "it is no LoRA adapter"
    its, ours = (each.metadata.get("general.architecture") for each in (lora, model))
    if its != ours:
        return f"it was made for a {its} model, and this one is {ours}"
    shapes, adapted = _shapes(lora), _shapes(model)
    for name in shapes:
        if name.endswith("_norm.weight"):
            continue
        base, _, half = name.rpartition(".lora_")
        a, b = shapes.get(f"{base}.lora_a"), shapes.get(f"{base}.lora_b")
        if half not in ("a", "b") or not (a and b):
            return f"its tensor {name} is not half of a pair"
        if base not in adapted:
            return f"it was made for another model, as this one has no {base}"
        is_embedding = base.endswith("token_embd.weight")
        if (expected := (b[1], a[1]) if is_embedding else (a[0], b[1])) != adapted[base]:
            its, ours = (f"{rows} x {columns}" for rows, columns in (expected, adapted[base]))
            return f"it was made for another model, whose {base} is {its} and not {ours}"
        if not is_embedding and a[1] != b[0]:
            return f"the two halves of its {base} differ in rank"
    return None


def projector_fault(projector: Header, model: Header) -> str | None:
    """tools/mtmd/mtmd.cpp wants its output as wide as the model's embeddings.

    Which tensor gives that width differs for each kind, so only a sure mismatch is a fault.
    """
    metadata, width = projector.metadata, model.key("embedding_length")
    if metadata.get("general.architecture") != "clip":
        return "it is no projector"
    outside = (t for t in projector.tensors if not t.name.startswith(_TOWER_BLOCKS))
    widths = {size for tensor in outside for size in tensor.shape}
    stated = metadata.get("clip.vision.projection_dim") or metadata.get("clip.audio.projection_dim")
    kind = metadata.get("clip.projector_type") or metadata.get("clip.vision.projector_type")
    is_vision = "clip.vision.projection_dim" in metadata
    is_stated_sure = is_vision and kind and kind not in _LLAVA_TYPES and stated in widths
    if stated == width or not width:
        return None
    if is_stated_sure:
        return f"it was made for a model whose embeddings are {stated} wide, and not {width}"
    if width not in widths:
        return f"it was made for another model, as it gives no embeddings that are {width} wide"
    return None


def _shapes(header: Header) -> dict[str, tuple[int, int]]:
    return {tensor.name: (tensor.shape[0], [*tensor.shape, 1][1]) for tensor in header.tensors}
