"""The machine that a command is about: its cards, its llama.cpp and its RAM."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import psutil

from fitcheck.engine import HOST, Card, Engine, parse_cards
from fitcheck.engine.builds import can_lend, find_bin_dir, list_cards
from fitcheck.engine.cards import IDLE_CARD, kind_of, named
from fitcheck.engine.command_line import CommandLine
from fitcheck.engine.results import Device
from fitcheck.errors import BadInputError
from fitcheck.planning.gpus import Gpu, find_gpu, gpu_names
from fitcheck.units import MIB, parse_size_bytes


@dataclass(frozen=True)
class Stated:
    """What the user says of the machine. Each field is the text of the option of its name."""

    vram: str | None = None
    gpu: str | None = None
    llama_bin: str | None = None
    cap: str | None = None
    threads: str | None = None
    host_ram: str | None = None
    ram: str | None = None
    pcie: str | None = None
    gpu_bandwidth: str | None = None
    ram_bandwidth: str | None = None

    def gpus(self) -> tuple[Gpu, ...]:
        return () if self.gpu is None else tuple(map(find_gpu, gpu_names(self.gpu)))

    def cards(self) -> list[Card]:
        """The simulated cards of --vram, or else of --gpu."""
        if self.vram is not None:
            return parse_cards(self.vram)
        return [Card(gpu.usual_free_bytes) for gpu in self.gpus()]


@dataclass(frozen=True)
class Rig:
    """Plans are made on `cards`, and servers run on `devices`. Either may do for both.

    With both, the devices are those of the user's own build, and the cards stand in for them.
    """

    cards: tuple[Card, ...] = ()  # simulated
    devices: tuple[Device, ...] = ()  # real
    bin_dir: Path | None = None  # of the user's own build
    cap_bytes: int | None = None  # the free memory that the real card is cut down to
    ram_bytes: int = field(default_factory=lambda: psutil.virtual_memory().total)
    stated: Stated = field(default_factory=Stated)

    @classmethod
    def of(cls, stated: Stated) -> Self:
        if stated.cap is not None and (stated.vram, stated.gpu, stated.llama_bin) != (None,) * 3:
            raise BadInputError(
                "--cap shrinks the card that fitcheck's own build finds, and --vram, --gpu and "
                "--llama-bin each choose another; pass one of them"
            )
        rig = cls(stated=stated)
        if stated.host_ram is not None:
            rig = replace(rig, ram_bytes=parse_size_bytes(stated.host_ram, "--host-ram"))
        if rig.ram_bytes <= 0:
            raise BadInputError("--host-ram must be above zero")
        if stated.llama_bin is not None:
            bin_dir = find_bin_dir(Path(stated.llama_bin))
            if not (devices := tuple(list_cards(bin_dir))):
                raise BadInputError(f"--llama-bin: the llama-server in {bin_dir} finds no GPU")
            return replace(rig, cards=_like(devices, stated.vram), devices=devices, bin_dir=bin_dir)
        if cards := stated.cards():
            return replace(rig, cards=tuple(cards))
        with Engine() as engine:
            devices = tuple(device for device in engine.devices() if device.name != HOST)
        return replace(rig, devices=devices, cap_bytes=_cap_bytes(stated.cap, devices))

    @contextmanager
    def engine(self) -> Iterator[Engine]:
        """An engine that plans for this machine. A cap holds for as long as it is open."""
        with Engine(self.cards) as engine, Engine() as ballast:
            if self.cap_bytes is not None:
                engine.devices()  # the cap is what is free to a process that has opened the card
                (card,) = (device for device in ballast.devices() if device.name != HOST)
                if not 0 < self.cap_bytes <= card.free_bytes:
                    free_mib = card.free_bytes // MIB
                    raise BadInputError(f"--cap must lie within the {free_mib:,} MiB now free")
                ballast.occupy(card.name, card.free_bytes - self.cap_bytes)
            yield engine

    def with_card(self, free_bytes: int) -> Self:
        return replace(self, cards=(Card(free_bytes),))

    def named_as_in(self, line: CommandLine) -> Self:
        """Where a command says CUDA1, cards that have no names are CUDA0, CUDA1 and so on."""
        if self.devices or not (self.cards and (last := line.last_card)):
            return self
        backend, number = last
        if number >= len(self.cards):
            raise BadInputError(
                f"the command names {backend}{number}, so --vram or --gpu needs more cards"
            )
        cards = (replace(card, name=f"{backend}{n}") for n, card in enumerate(self.cards))
        return replace(self, cards=tuple(cards))

    @property
    def has_card(self) -> bool:
        return bool(self.cards or self.devices)

    @property
    def card_names(self) -> list[str]:
        return [card.name for card in self._all_cards]

    @property
    def integrated(self) -> set[str]:
        """The names of the cards whose memory is the host's RAM."""
        return {card.name for card in self._all_cards if card.kind in ("igpu", "metal")}

    @property
    def serving_cards(self) -> list[Card]:
        """The simulated cards that servers run on: idle, so that only the host takes time."""
        return [] if self.devices else [replace(card, idle=True) for card in self.cards]

    @property
    def gpu(self) -> str:
        """What servers run on, for people."""
        return " + ".join(device.description for device in self.devices) or IDLE_CARD

    @property
    def is_idle(self) -> bool:
        return self.gpu == IDLE_CARD

    @property
    def can_lend(self) -> bool | None:
        """Whether the user's build has --kv-lend. None where no build was named."""
        return can_lend(self.bin_dir) if self.bin_dir else None

    def program(self, name: str) -> str:
        """What starts one of llama.cpp's programs."""
        return str(self.bin_dir / name) if self.bin_dir else name

    def spelt(self, words: list[str], program: str = "llama-server") -> list[str]:
        """Today's flags, as this build of `program` takes them."""
        return words

    def notes(self) -> Iterator[str]:
        """What may make a plan far worse than the card can do, with no other sign."""
        vram = self.stated.vram
        if not self.bin_dir:
            if self.stated.gpu and vram is None:
                yield (
                    "--gpu plans with what such a card usually has free; "
                    "pass --vram with what yours has."
                )
            return
        yield (
            "The cards are those that your build lists. The buffers are those of fitcheck's "
            "llama.cpp on a card like CUDA's; `fitcheck headroom` tests yours."
        )
        for device in self.devices:
            if vram is None and 2 * device.free_bytes < device.total_bytes:
                yield (
                    f"Only {device.free_bytes // MIB:,} of {device.name}'s "
                    f"{device.total_bytes // MIB:,} MiB are free. Stop the server that holds "
                    "the rest, or pass --vram with what is free without it."
                )
        if ":" not in (vram or "") and {card.kind for card in self.cards} == {"igpu"}:
            sizes = ",".join(f"{card.free_bytes // MIB}MiB:discrete" for card in self.cards)
            yield (
                f"By its name, {self.devices[0].name} counts as an integrated GPU. "
                f"If it is a card, add --vram {sizes}."
            )

    @property
    def _all_cards(self) -> list[Card]:
        return named(self.cards or _like(self.devices))


def _like(devices: tuple[Device, ...], vram: str | None = None) -> tuple[Card, ...]:
    """Simulated cards that stand in for real ones, with the sizes and kinds that `vram` gives."""
    cards = [
        Card(max(1, d.free_bytes), kind=kind_of(d), name=d.name, description=d.description)
        for d in devices
    ]
    if vram is None:
        return tuple(cards)
    if len(stated := parse_cards(vram)) != len(cards):
        names = ", ".join(card.name for card in cards)
        raise BadInputError(f"--vram: give one size for each card of --llama-bin: {names}")
    return tuple(
        replace(card, free_bytes=its.free_bytes, kind=its.kind if ":" in entry else card.kind)
        for card, its, entry in zip(cards, stated, vram.split(","), strict=True)
    )


def _cap_bytes(cap: str | None, devices: tuple[Device, ...]) -> int | None:
    if cap is None:
        return None
    if not devices:
        raise BadInputError("--cap is for a real card, and this build finds none; use --vram")
    if len(devices) > 1:
        raise BadInputError("--cap is for one card; hide the others, as with CUDA_VISIBLE_DEVICES")
    return parse_size_bytes(cap, "--cap")
