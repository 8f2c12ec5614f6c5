"""What the extension answers. Sizes are llama.cpp's own accounting, in bytes."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

HOST = "CPU"  # the device name of the CPU and of all system memory


class Device(Struct, frozen=True):
    name: str
    description: str
    free_bytes: int
    total_bytes: int
    is_integrated: bool | None = None  # None where its build does not say


class Option(Struct, frozen=True):
    """One of llama-server's options."""

    flags: list[str]  # every spelling
    negations: list[str]  # those of them that switch it off
    variables: list[str]  # the one that sets it, then any that switches it off
    n_values: int
    is_integer: bool

    def is_any(self, flags: Iterable[str]) -> bool:
        return not set(self.flags).isdisjoint(flags)


class Preset(Struct, frozen=True):
    """A section of an INI file."""

    name: str
    values: dict[str, str]  # by each option's first flag
    args: list[str]  # as a router passes them on


class StoredTensor(Struct, frozen=True):
    name: str
    shape: list[int]
    type: str
    size_bytes: int


class Header(Struct, frozen=True):
    metadata: dict[str, str | int]
    tensors: list[StoredTensor]
    file_bytes: int  # how long the file must be to hold its tensors

    def key(self, name: str, default: int = 0) -> int:
        """A number of the model's own architecture, such as `block_count`."""
        return int(self.metadata.get(f"{self.metadata['general.architecture']}.{name}", default))

    @property
    def has_mtp_layer(self) -> bool:
        return any(".nextn." in tensor.name for tensor in self.tensors)


class Settings(Struct, frozen=True):
    """What a command line comes to, with the environment and llama.cpp's config file applied."""

    model: str
    hf_repo: str
    draft: str
    projector: str
    loras: list[str]
    context: int  # 0 leaves it to --fit
    order: str
    kv_lend: str
    user_placed: bool
    threads: int


class Fit(Struct, frozen=True):
    """What --fit chose. It reports success also where `-ngl 0` still misses the target."""

    succeeded: bool
    context: int
    gpu_layers: int  # negative: all
    tensor_split: list[int]
    overrides: list[str]
    test_loads: int
    projector_in_ram: bool = False

    @property
    def flags(self) -> list[str]:
        """The flags that give this placement without --fit. Only --mmproj-ram needs the patches."""
        flags = ["-c", str(self.context)] if self.context else []
        flags += ["-ngl", str(self.gpu_layers) if self.gpu_layers >= 0 else "all"]
        if self.tensor_split:
            flags += ["-ts", ",".join(map(str, self.tensor_split))]
        if self.overrides:
            flags += ["-ot", ",".join(self.overrides)]
        if self.projector_in_ram:
            flags += ["--mmproj-ram"]
        return flags


class Memory(Struct, frozen=True):
    """What a load puts on one device."""

    name: str
    description: str
    free_bytes: int
    margin_bytes: int
    weights_bytes: int
    cache_bytes: int  # KV cache and recurrent state
    compute_bytes: int
    draft_bytes: int  # the draft model, or the MTP context
    projector_bytes: int

    @property
    def total_bytes(self) -> int:
        main_bytes = self.weights_bytes + self.cache_bytes + self.compute_bytes
        return main_bytes + self.draft_bytes + self.projector_bytes

    @property
    def room_bytes(self) -> int:
        """What is left above the margin; negative where the target is missed."""
        return self.free_bytes - self.margin_bytes - self.total_bytes


class Tensor(Struct, frozen=True):
    """A weight or a cache, and where it landed. Tied embeddings appear as input and as output."""

    name: str
    role: Literal["input", "layer", "output", "kv", "state"]
    layer: int  # -1 for input and output
    type: str
    size_bytes: int
    device: str
    is_matrix: bool = False  # two dimensions, read by a matrix product


def size_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.size_bytes for tensor in tensors)


class Read(Struct, frozen=True):
    """All that one device reads of one kind and type of data, in one batch."""

    device: str
    kind: Literal["weights", "kv", "state"]
    type: str
    cells: int  # tokens that this KV cache holds when full; 0 for other kinds
    size_bytes: int
    flops: float


def host_weights_bytes(reads: list[Read]) -> int:
    return sum(read.size_bytes for read in reads if (read.device, read.kind) == (HOST, "weights"))


class Trace(Struct, frozen=True):
    """The scheduler's account of one batch with the context full."""

    tokens: int
    splits: int
    reads: list[Read]
    bus_bytes: dict[str, int]  # by kind: weights, kv, state, activations
    operations: dict[str, int]  # nodes by ggml operation


class Pinning(Struct, frozen=True):
    """How much of the host's weights a real load pins. The card reads those at the bus's speed."""

    always_bytes: int = 0  # on any build and with any RAM, because --load-mode maps nothing
    wanted_bytes: int = 0  # on a patched build under native Linux, if the RAM allows it
    here_bytes: int = 0  # on a patched build on this machine

    def with_ram(self, ram_bytes: int) -> int:
        """On a patched build under native Linux, to within one matrix."""
        return max(self.always_bytes, min(self.wanted_bytes, ram_bytes // 4))


class Inspection(Struct, frozen=True):
    """A test load of one placement."""

    memory: list[Memory]  # the cards, then the host
    tensors: list[Tensor]
    layer_devices: list[str]  # where -ngl puts each loaded layer
    output_device: str
    main_layers: int  # layers from here on are MTP layers
    experts: int
    context: int
    sequence_context: int
    trained_context: int
    sliding_window: int
    slots: int
    flash_attention: bool
    decode: Trace | None = None
    prefill: Trace | None = None
    checkpoint_bytes: int = 0  # of each context checkpoint that llama-server keeps in RAM
    projector_in_ram: bool = False  # its weights are then in `host.projector_bytes`
    pinning: Pinning = Pinning()

    @property
    def cards(self) -> list[Memory]:
        return self.memory[:-1]

    @property
    def host(self) -> Memory:
        return self.memory[-1]

    @property
    def fits(self) -> bool:
        return all(card.room_bytes >= 0 for card in self.cards)

    @property
    def is_held(self) -> bool:
        """Whether the cards hold it, if need be within their margins."""
        return all(card.total_bytes <= card.free_bytes for card in self.cards)


class LentRoom(Struct, frozen=True):
    """How much of one card's KV cache, and of its idle slots' state, holds the host's matrices."""

    device: str
    cache_bytes: int
    state_bytes: int


class Tier(Struct, frozen=True):
    """While one chat needs at most `cells`, the unused room holds this much of the matrices."""

    cells: int
    matrices: int
    size_bytes: int
    decode: Trace | None = None
    prefill: Trace | None = None
    parts: tuple[LentRoom, ...] = ()


class Lending(Struct, frozen=True):
    obstacle: str  # why there are no tiers, with the flag that would help
    tiers: list[Tier]  # the last is the full cache, beside which idle slots may still lend
    obstacle_kind: str = ""

    def tier_at(self, depth: int) -> Tier:
        """The tier that has room for one more token."""
        return next((tier for tier in self.tiers if tier.cells > depth), self.tiers[-1])


class Run(Struct, frozen=True):
    """A real load, after a full batch and one more token."""

    memory: list[Memory]
    taken_bytes: dict[str, int]  # by how much each card's free memory fell
    logits: list[float | None]  # None where not finite
