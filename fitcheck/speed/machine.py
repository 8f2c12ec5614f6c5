"""From what is known of a machine to the hardware that the speed model prices."""

from msgspec import structs

from fitcheck.engine.cards import kind_of
from fitcheck.engine.flags import MAX_THREADS
from fitcheck.errors import BadInputError
from fitcheck.planning.gpus import Gpu, gpu_names, gpu_of_bandwidth, match_gpu
from fitcheck.planning.request import Request
from fitcheck.planning.rig import Rig, Stated
from fitcheck.speed.hardware import RATES_OF, Hardware, Part, known_hardware
from fitcheck.speed.parts import parse_bandwidth_gb_s, parse_pcie_gb_s, parse_ram_gb_s
from fitcheck.speed.profile import load_profile, profile_path


def hardware_for(request: Request) -> Hardware:
    """What was stated; then what this machine or its profile tells; then a typical desktop."""
    rig, stated = request.rig, request.rig.stated
    profile = load_profile(profile_path())
    measured = profile.hardware if profile else None
    gpus = _stated_gpus(stated) or _real_gpus(rig)
    ram_gb_s = None if stated.ram is None else parse_ram_gb_s(stated.ram)
    if stated.ram_bandwidth is not None:
        ram_gb_s = parse_bandwidth_gb_s(stated.ram_bandwidth, "--ram-bandwidth")
    pcie_gb_s = None if stated.pcie is None else parse_pcie_gb_s(stated.pcie)
    threads = request.settings.threads if request.line.has("-t") else None
    if (threads or 0) > MAX_THREADS:
        raise BadInputError(f"--threads: llama.cpp runs at most {MAX_THREADS}")

    from_profile: list[Part] = []
    if measured and ram_gb_s is None:  # stated RAM describes another machine
        ram_gb_s, threads = measured.ram_gb_s, threads or measured.threads
        from_profile = ["ram", "threads"]
        if "gpu" in measured.calibration and gpus in ((), measured.gpus):
            gpus = measured.gpus
            from_profile += ["gpu"] if pcie_gb_s else ["gpu", "pcie"]
            pcie_gb_s = pcie_gb_s or measured.pcie_gb_s
    threads = threads or (request.settings.threads if rig.devices else None)

    hardware = known_hardware(gpus, ram_gb_s, threads, pcie_gb_s)
    if not gpus and {card.kind for card in rig.cards} == {"igpu"}:
        hardware = structs.replace(hardware, gpus=(gpu_of_bandwidth(hardware.ram_gb_s),))
    rates = [rate for part in from_profile for rate in RATES_OF[part]]
    factors = measured.calibration if measured else {}
    return hardware.calibrated({rate: factors[rate] for rate in rates if rate in factors})


def _stated_gpus(stated: Stated) -> tuple[Gpu, ...]:
    if stated.gpu_bandwidth is None:
        return stated.gpus()
    gb_s = parse_bandwidth_gb_s(stated.gpu_bandwidth, "--gpu-bandwidth")
    known = [match_gpu(name) or gpu_of_bandwidth(gb_s) for name in gpu_names(stated.gpu or "")]
    return tuple(structs.replace(gpu, bandwidth_gb_s=gb_s) for gpu in known)


def _real_gpus(rig: Rig) -> tuple[Gpu, ...]:
    # llama.cpp uses an integrated GPU only where there is no other.
    cards = [card for card in rig.devices if kind_of(card) != "igpu"] or list(rig.devices)
    known = tuple(filter(None, (match_gpu(card.description) for card in cards)))
    return known if len(known) == len(cards) else ()
