"""From what is known of a machine to the hardware that the speed model prices."""

from collections.abc import Sequence
from typing import TypeVar

from msgspec import structs

from fitcheck.base.errors import BadInputError
from fitcheck.fit.gpus import Gpu, gpu_names, gpu_of_bandwidth, match_device, match_gpu
from fitcheck.fit.request import Request
from fitcheck.fit.rig import Machine, Rig
from fitcheck.flags.table import MAX_THREADS
from fitcheck.speed.hardware import RATES_OF, Hardware, Part, known_hardware
from fitcheck.speed.parts import parse_bandwidth_gb_s, parse_pcie_gb_s, parse_ram_gb_s
from fitcheck.speed.profile import load_profile, profile_path

_TYPICAL_PCIE_GENERATION = "4.0"

Each = TypeVar("Each")


def hardware_for(request: Request) -> Hardware:
    """What was stated; then what this machine or its profile tells; then a typical desktop."""
    rig, stated = request.rig, request.rig.stated
    profile = load_profile(profile_path())
    measured = profile.hardware if profile else None
    gpus = _stated_gpus(stated) or real_gpus(rig)
    ram_gb_s = None if stated.ram is None else parse_ram_gb_s(stated.ram)
    if stated.ram_bandwidth is not None:
        ram_gb_s = parse_bandwidth_gb_s(stated.ram_bandwidth, "--ram-bandwidth")
    links_gb_s = _of_used_cards(request, _stated_links_gb_s(rig))
    pcie_gb_s = min(links_gb_s, default=None)
    threads = request.settings.threads if request.line.has("-t") else None
    if (threads or 0) > MAX_THREADS:
        raise BadInputError(f"--threads: llama.cpp runs at most {MAX_THREADS}")

    from_profile: list[Part] = []
    if measured and ram_gb_s is None:  # stated RAM describes another machine
        ram_gb_s, threads = measured.ram_gb_s, threads or measured.threads
        from_profile = ["ram", "threads"]
        if "gpu" in measured.calibration and _unlinked(gpus) in ([], _unlinked(measured.gpus)):
            gpus = measured.gpus
            from_profile += ["gpu"] if pcie_gb_s else ["gpu", "pcie"]
            pcie_gb_s = pcie_gb_s or measured.pcie_gb_s
    threads = threads or (request.settings.threads if rig.devices else None)

    gpus = tuple(_of_used_cards(request, gpus))
    hardware = known_hardware(gpus, ram_gb_s, threads, pcie_gb_s)
    if pcie_gb_s is None and (links := [gpu.pcie for gpu in gpus if gpu.pcie]):
        # The slot is still unknown, so the link stays among the assumed parts.
        links_gb_s = list(map(_in_typical_slot_gb_s, links))
        hardware = structs.replace(hardware, pcie_gb_s=min(links_gb_s))
    if links_gb_s and links_gb_s[0] > hardware.pcie_gb_s:
        hardware = structs.replace(hardware, first_pcie_gb_s=links_gb_s[0])
    if not gpus and {card.kind for card in rig.cards} == {"igpu"}:
        hardware = structs.replace(hardware, gpus=(gpu_of_bandwidth(hardware.ram_gb_s),))
    rates = [rate for part in from_profile for rate in RATES_OF[part]]
    factors = measured.calibration if measured else {}
    return hardware.calibrated({rate: factors[rate] for rate in rates if rate in factors})


def _of_used_cards(request: Request, of_all: Sequence[Each]) -> list[Each]:
    """Those of the cards that -dev and `-sm none` choose, in llama.cpp's order."""
    line, names = request.line, request.rig.card_names
    if len(of_all) != len(names):
        return list(of_all)
    by_name = dict(zip(map(str.lower, names), of_all, strict=True))
    chosen = (line.value("-dev") or "").lower().split(",")
    used = [by_name[name] for name in chosen if name in by_name] or list(of_all)
    main = int(line.value("-mg") or 0)
    return [used[main]] if line.value("-sm") == "none" and 0 <= main < len(used) else used


def _stated_links_gb_s(rig: Rig) -> list[float]:
    """A single link holds for every card."""
    links_gb_s = list(map(parse_pcie_gb_s, rig.stated.links()))
    n_cards = len(rig.devices or rig.stated.cards() or rig.cards)
    if len(links_gb_s) not in (0, 1, n_cards):
        raise BadInputError(
            f"--pcie: give one link for all cards or one for each, which is {n_cards} and not "
            f"{len(links_gb_s)}"
        )
    return links_gb_s


def _in_typical_slot_gb_s(link: str) -> float:
    """A card keeps its number of lanes in a slot of an older generation."""
    lanes = link.partition("x")[2]
    return min(parse_pcie_gb_s(link), parse_pcie_gb_s(f"{_TYPICAL_PCIE_GENERATION}x{lanes}"))


def _unlinked(gpus: tuple[Gpu, ...]) -> list[Gpu]:
    """An older profile has its cards without their links."""
    return [structs.replace(gpu, pcie="") for gpu in gpus]


def _stated_gpus(stated: Machine) -> tuple[Gpu, ...]:
    if stated.gpu_bandwidth is None:
        return stated.gpus()
    gb_s = parse_bandwidth_gb_s(stated.gpu_bandwidth, "--gpu-bandwidth")
    known = [match_gpu(name) or gpu_of_bandwidth(gb_s) for name in gpu_names(stated.gpu or "")]
    return tuple(structs.replace(gpu, bandwidth_gb_s=gb_s) for gpu in known)


def real_gpus(rig: Rig) -> tuple[Gpu, ...]:
    known = tuple(filter(None, (match_device(c.description, c.total_bytes) for c in rig.devices)))
    return known if len(known) == len(rig.devices) else ()
