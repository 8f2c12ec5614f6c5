"""The machine that a command is about: its cards, its llama.cpp and its RAM."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import psutil
from msgspec import structs

from fitcheck.base.errors import BadInputError
from fitcheck.base.typed import check_value
from fitcheck.base.units import MIB, parse_size_bytes
from fitcheck.engine import HOST, Card, Engine, Inspection, parse_cards
from fitcheck.engine.cards import IDLE_CARD, card_choices, kind_of, named, picked, visible_places
from fitcheck.engine.installed import NO_VARIABLES, Variables, overlaid
from fitcheck.engine.results import Device
from fitcheck.fit import spelling
from fitcheck.fit.gpus import Gpu, find_gpu, gpu_names
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import PATCHED_FLAGS
from fitcheck.programs import builds

_SOFTWARE = re.compile("llvmpipe|SwiftShader")  # Vulkan drivers that compute on the CPU


@dataclass(frozen=True, kw_only=True)
class Machine:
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

    def links(self) -> list[str]:
        """Of `4.0x16,3.0x4` or `x16/x4`."""
        return [] if self.pcie is None else re.split("[,/+]", self.pcie)

    def with_cards_at(self, places: Sequence[int]) -> Self:
        entries = {
            "vram": self.vram.split(",") if self.vram else [],
            "gpu": gpu_names(self.gpu) if self.gpu else [],
            "pcie": self.links(),
        }
        kept = {
            option: ",".join(each[place] for place in places)
            for option, each in entries.items()
            if len(each) == len(self.cards())
        }
        return replace(self, **kept)

    def cards(self) -> list[Card]:
        """The simulated cards of --vram, or else of --gpu."""
        if self.vram is not None:
            return parse_cards(self.vram)
        return [Card(gpu.usual_free_bytes) for gpu in self.gpus()]


@dataclass(frozen=True)
class Share:
    """What one model takes of a machine that it shares."""

    cards_bytes: Counter[int]  # by each card's place among the machine's
    ram_bytes: int
    cache_bytes: int  # more of the RAM, once it has been in use


@dataclass(frozen=True)
class Rig:
    """A machine with simulated `cards`, real `devices`, or both.

    With one kind, it serves to plan and to run servers. With both, servers run on the devices of
    the user's own build, and plans are made on cards that simulate those devices.
    """

    cards: tuple[Card, ...] = ()  # simulated
    devices: tuple[Device, ...] = ()  # real
    bin_dir: Path | None = None  # of the user's own build
    cap_bytes: int | None = None  # the free memory that the real card is cut down to
    ram_bytes: int = field(default_factory=lambda: psutil.virtual_memory().total)
    ram_limit_bytes: int | None = None  # of a container or a service
    stated: Machine = field(default_factory=Machine)
    listing: builds.Listing = field(default_factory=builds.Listing)  # of the build that runs
    variables: Variables = field(default_factory=dict)  # the launch's, for its backend
    places: tuple[int, ...] = ()  # of its cards among the machine's, where variables chose them
    hides_cards: bool = False  # the variables leave the server none of the simulated cards

    @classmethod
    def of(cls, stated: Machine, variables: Variables = NO_VARIABLES) -> Self:
        for name, value in vars(stated).items():
            check_value(f"--{name.replace('_', '-')}", str(value or ""))
        if stated.cap is not None and (stated.vram, stated.gpu, stated.llama_bin) != (None,) * 3:
            raise BadInputError(
                "--cap shrinks the card that fitcheck's own build finds, and --vram, --gpu and "
                "--llama-bin each choose another; pass one of them"
            )
        rig = cls(stated=stated, variables=variables)
        if stated.host_ram is not None:
            rig = replace(rig, ram_bytes=parse_size_bytes(stated.host_ram, "--host-ram"))
        if rig.ram_bytes <= 0:
            raise BadInputError("--host-ram must be above zero")
        if stated.llama_bin is not None:
            return rig._with_build(builds.find_bin_dir(Path(stated.llama_bin)))
        if stated.cards():
            return rig._simulated()
        with Engine(variables=variables) as engine:
            listed = tuple(device for device in engine.devices() if device.name != HOST)
        listing = builds.Listing(listed, used=tuple(picked(listed)))
        return replace(rig, listing=listing)._using(listing.used)

    def _simulated(self) -> Self:
        """The stated cards, less those that CUDA_VISIBLE_DEVICES and the like hide."""
        cards = self.stated.cards()
        places = visible_places(cards, overlaid(os.environ, self.variables))
        if not places or places == list(range(len(cards))):
            return replace(self, cards=tuple(cards), hides_cards=not places)
        seen = self.stated.with_cards_at(places)
        return replace(self, cards=tuple(seen.cards()), stated=seen, places=tuple(places))

    def _with_build(self, bin_dir: Path) -> Self:
        listing = builds.list_cards(bin_dir, self.variables)
        rig = replace(self, bin_dir=bin_dir, listing=listing)
        if listing.is_guess:  # a kind that --vram states corrects the guess
            rig = replace(rig, listing=_corrected(listing, self.stated.vram))
        if listing.used:
            return rig._using(rig.listing.used)
        if not self.stated.cards():
            raise BadInputError(
                f"--llama-bin: the llama-server in {bin_dir} finds no GPU; to plan with its "
                "flags all the same, add --vram with a card's free memory"
            )
        return rig._simulated()

    def _using(self, devices: tuple[Device, ...]) -> Self:
        if not self.bin_dir:
            return replace(self, devices=devices, cap_bytes=_cap_bytes(self.stated.cap, devices))
        cards = _stand_ins(self.listing, self.stated.vram)
        return replace(self, cards=tuple(cards[each.name] for each in devices), devices=devices)

    @contextmanager
    def engine(self) -> Iterator[Engine]:
        """An engine that plans for this machine. A cap holds for as long as it is open."""
        with (
            Engine(self.cards, variables=self.variables) as engine,
            Engine(variables=self.variables) as ballast,
        ):
            if self.cap_bytes is not None:
                engine.devices()  # the cap is what is free to a process that has opened the card
                (card,) = (each for each in ballast.devices() if each.name in self.card_names)
                if not 0 < self.cap_bytes <= card.free_bytes:
                    free_mib = card.free_bytes // MIB
                    raise BadInputError(f"--cap must lie within the {free_mib:,} MiB now free")
                ballast.occupy(card.name, card.free_bytes - self.cap_bytes)
            yield engine

    def with_card(self, free_bytes: int) -> Self:
        """One simulated card, under the name that the command has for the first."""
        name = next((card.name for card in self.cards or self.devices), "")
        return replace(self, cards=(Card(free_bytes, name=name),))

    def limited_to(self, limit: str | None) -> Self:
        """As docker and systemd write it: 16g, a number of bytes, or a share of the RAM."""
        if limit in (None, "", "0", "-1", "infinity"):
            return self
        if share := re.fullmatch(r"(\d{1,3}(?:\.\d+)?)%", str(limit)):
            return replace(self, ram_limit_bytes=int(self.ram_bytes * float(share[1]) / 100))
        return replace(self, ram_limit_bytes=parse_size_bytes(str(limit), "its RAM limit", 1))

    def taken_by(self, loaded: Inspection) -> Counter[int]:
        places = dict(zip(self.card_names, self._places, strict=False))
        taken = {
            places[card.name]: card.total_bytes for card in loaded.cards if card.name in places
        }
        return Counter(taken)

    def less(self, groups: Sequence[Sequence[Share]]) -> Self:
        """What is left whichever of these groups of other models is loaded."""
        if not any(groups):
            return self

        def left(card: Card, place: int) -> Card:
            taken_bytes = max(sum(each.cards_bytes[place] for each in group) for group in groups)
            return replace(card, free_bytes=max(1, card.free_bytes - taken_bytes))

        cards = self.cards or [_like(device) for device in self.devices]
        if self.cap_bytes is not None:
            cards = [replace(cards[0], free_bytes=self.cap_bytes)]
        taken_ram_bytes = max(sum(s.ram_bytes + s.cache_bytes for s in group) for group in groups)
        return replace(
            self,
            cards=tuple(map(left, cards, self._places)),
            cap_bytes=None,
            ram_bytes=max(1, self.ram_bytes - taken_ram_bytes),
        )

    @property
    def _places(self) -> Sequence[int]:
        n_cards = len(self._all_cards)
        if not self.devices:
            return self.places or range(n_cards)
        choices = card_choices(overlaid({}, self.variables)).values()
        chosen = (list(map(int, re.findall(r"\b\d+\b", each))) for each in choices)
        return next((places for places in chosen if len(places) == n_cards), range(n_cards))

    def named_as_in(self, line: CommandLine) -> Self:
        """The rig as this command sees it, if its build can run the command.

        Where it says CUDA1, cards that have no names are CUDA0, CUDA1 and so on. With -dev, it
        may take a card that the build would leave unused.
        """
        if lacking := self.lacks(line.without(*PATCHED_FLAGS).words):
            raise BadInputError(
                f"the llama-server in {self.bin_dir} has no {' and no '.join(lacking)}, which "
                "the plan would count on; drop that from the command, or update llama.cpp"
            )
        margins = line.value("-fitt") or ""
        # The card of a rig that nobody stated is only there to read the model with.
        n_cards = len(self.devices or self.stated.cards())
        has_one_card = n_cards == 1 and not line.has("-dev")
        if has_one_card and re.fullmatch(r"\d\d,\d{3}", margins):
            raise BadInputError(
                f"-fitt: llama.cpp reads {margins} as two cards' margins, and there is one card; "
                f"write {margins.replace(',', '')} or {margins[:2]}"
            )
        chosen = (line.value("-dev") or "").split(",")
        if wanted := tuple(device for device in self.listing.unused if device.name in chosen):
            return self._using(self.listing.used + wanted)
        if self.devices or not (self.cards and (last := line.last_card)):
            return self
        backend, number = last
        if number >= len(self.cards) and self.places:
            raise BadInputError(
                f"the command names {backend}{number}, but the cards that CUDA_VISIBLE_DEVICES or "
                f"a container leaves it are numbered anew, from {backend}0"
            )
        if number >= len(self.cards):
            raise BadInputError(
                f"the command names {backend}{number}, so --vram or --gpu needs more cards"
            )
        cards = (replace(c, name=c.name or f"{backend}{n}") for n, c in enumerate(self.cards))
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
        self._require_own_servers()
        return [] if self.devices else [replace(card, idle=True) for card in self.cards]

    @property
    def gpu(self) -> str:
        """What servers run on, for people."""
        self._require_own_servers()
        return " + ".join(device.description for device in self.devices) or IDLE_CARD

    @property
    def is_idle(self) -> bool:
        return self.gpu == IDLE_CARD

    def _require_own_servers(self) -> None:
        """Plans for these builds hold. Timings of them would not be what they claim to be."""
        is_cpu_only = all(_SOFTWARE.search(device.description) for device in self.devices)
        if self.bin_dir and is_cpu_only:
            raise BadInputError(
                f"--llama-bin: the llama-server in {self.bin_dir} finds no GPU, so it would run "
                "every placement on the CPU alone; without --llama-bin, fitcheck's own build "
                "times the host's share on a simulated card"
            )
        if self.bin_dir and builds.is_windows(self.bin_dir):
            raise BadInputError(
                "--llama-bin: a Windows build can be planned for, but not timed from WSL; "
                "build llama.cpp inside WSL to time it"
            )

    @property
    def can_lend(self) -> bool | None:
        """Whether the user's build has --kv-lend. None where no build was named."""
        return builds.can_lend(self.bin_dir) if self.bin_dir else None

    @property
    def counts_output_last(self) -> bool:
        return spelling.counts_output_last(self.help_of())

    def program(self, name: str) -> str:
        """What starts one of llama.cpp's programs."""
        return str(builds.program_in(self.bin_dir, name)) if self.bin_dir else name

    def spelt(self, words: list[str], program: str = "llama-server") -> list[str]:
        """Today's flags, as this build of `program` takes them."""
        if self.bin_dir and builds.is_windows(self.bin_dir):
            words = spelling.with_windows_paths(words)
        return self._spelling(words, program).words

    def lacks(self, words: list[str], program: str = "llama-server") -> list[str]:
        """Those of the flags that this build neither has nor can do without."""
        return self._spelling(words, program).lacking

    def leaves_out(self, words: list[str], program: str = "llama-server") -> list[str]:
        """Those that it lacks and can do without, which `spelt` drops."""
        return self._spelling(words, program).left_out

    def _spelling(self, words: list[str], program: str) -> spelling.Spelt:
        if not (build := self.help_of(program)):
            return spelling.Spelt(words)
        if program == "llama-bench":
            return spelling.for_bench(words, build)
        return spelling.for_server(CommandLine.parse(words), build)

    def help_of(self, program: str = "llama-server") -> builds.Help:
        return builds.help_of(self.bin_dir, program) if self.bin_dir else {}

    @property
    def _all_cards(self) -> list[Card]:
        return named(self.cards or [_like(device) for device in self.devices])


def _like(device: Device) -> Card:
    kind = kind_of(device)
    if kind == "discrete" and device.name.startswith("Vulkan"):
        kind = "vulkan"  # it pads no rows, and splits its buffers
    free_bytes = max(1, device.free_bytes)
    return Card(free_bytes, kind=kind, name=device.name, description=device.description)


def _stand_ins(listing: builds.Listing, vram: str | None) -> dict[str, Card]:
    """A simulated card by the name of each real one, with the size and kind that `vram` gives."""
    cards = {device.name: _like(device) for device in listing.listed}
    if any(kind_of(device) == "discrete" for device in listing.used):
        # An older build uses an integrated GPU beside a card, and ours would pass over it.
        igpus = (cards[each.name] for each in listing.used if kind_of(each) == "igpu")
        cards |= {card.name: replace(card, kind="discrete") for card in igpus}
    if vram is not None:
        sizes = parse_cards(vram)
        sized = listing.listed if len(sizes) == len(listing.listed) else listing.used
        if len(sizes) != len(sized):
            names = ", ".join(device.name for device in listing.used)
            raise BadInputError(f"--vram: give one size for each card of --llama-bin: {names}")
        for device, its, entry in zip(sized, sizes, vram.split(","), strict=True):
            card = cards[device.name]
            kind = its.kind if ":" in entry else card.kind
            cards[device.name] = replace(card, free_bytes=its.free_bytes, kind=kind)
    return cards


def _corrected(listing: builds.Listing, vram: str | None) -> builds.Listing:
    entries = (vram or "").split(",")
    if vram is None or len(entries) != len(listing.listed):
        return listing
    listed = tuple(
        structs.replace(device, is_integrated=its.kind == "igpu") if ":" in entry else device
        for device, its, entry in zip(listing.listed, parse_cards(vram), entries, strict=True)
    )
    return replace(listing, listed=listed, used=tuple(picked(listed)))


def _cap_bytes(cap: str | None, devices: tuple[Device, ...]) -> int | None:
    if cap is None:
        return None
    if not devices:
        raise BadInputError("--cap is for a real card, and this build finds none; use --vram")
    if len(devices) > 1:
        raise BadInputError("--cap is for one card; hide the others, as with CUDA_VISIBLE_DEVICES")
    return parse_size_bytes(cap, "--cap")
