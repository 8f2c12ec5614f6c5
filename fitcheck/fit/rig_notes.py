"""What a user should know of the machine that a plan was made for."""

from collections.abc import Iterator

from fitcheck.base.units import MIB
from fitcheck.engine.cards import kind_of
from fitcheck.fit.gpus import find_gpu, gpu_names, other_sizes
from fitcheck.fit.rig import Rig


def rig_notes(rig: Rig) -> Iterator[str]:
    """What may make a plan far worse than the card can do, with no other sign."""
    if rig.stated.gpu and rig.stated.vram is None and not rig.devices:
        yield (
            "--gpu plans with what such a card usually has free; pass --vram with what yours has."
        )
        yield from dict.fromkeys(_notes_on_sizes(rig.stated.gpu))
    if not rig.bin_dir:
        return
    if rig.devices:
        yield from _notes_on_devices(rig)
    else:
        yield (
            "Your build lists no GPU, so the cards are simulated. The commands have its "
            "flags; without a GPU it runs them on the CPU alone."
        )
    if not rig.help_of():
        yield "Your build's --help lists no flags, so the commands have today's."
    if rig.can_lend:
        yield "Your build has --kv-lend, so it can lend."
    else:
        yield (
            "Your build cannot lend, as it has no --kv-lend. For one that can, run "
            "`fitcheck patch DIR` on a checkout of llama.cpp, and build that."
        )


def _notes_on_devices(rig: Rig) -> Iterator[str]:
    vram = rig.stated.vram
    like = "Vulkan" if {card.kind for card in rig.cards} == {"vulkan"} else "CUDA"
    yield (
        "The cards are those that your build lists. The buffers are those of fitcheck's "
        f"llama.cpp on a card like {like}'s; `fitcheck headroom` tests yours."
    )
    for device in rig.devices:
        if vram is None and 2 * device.free_bytes < device.total_bytes:
            yield (
                f"Only {device.free_bytes // MIB:,} of {device.name}'s "
                f"{device.total_bytes // MIB:,} MiB are free. Stop the server that holds "
                "the rest, or pass --vram with what is free without it."
            )
    if unused := [device for device in rig.listing.unused if device not in rig.devices]:
        names = " and ".join(f"{device.name} ({device.description})" for device in unused)
        who = "Going by the names, llama.cpp" if rig.listing.is_guess else "Your build"
        yield (
            f"{who} leaves {names} unused, as it does an integrated GPU beside a card, and a "
            "card that two backends list. -dev chooses otherwise."
        )
    igpus = [device.name for device in rig.devices if kind_of(device) == "igpu"]
    cards = [device.name for device in rig.devices if device.name not in igpus]
    if igpus and cards and rig.devices == rig.listing.used:
        yield (
            f"Your build also uses {igpus[0]}, which seems to be an integrated GPU and is "
            f"slow. -dev {','.join(cards)} leaves it out."
        )
    is_by_name = any(device.is_integrated is None for device in rig.devices)
    if is_by_name and ":" not in (vram or "") and {c.kind for c in rig.cards} == {"igpu"}:
        sizes = ",".join(f"{card.free_bytes // MIB}MiB:discrete" for card in rig.cards)
        yield (
            f"By its name, {rig.devices[0].name} counts as an integrated GPU. "
            f"If it is a card, add --vram {sizes}."
        )


def _notes_on_sizes(typed: str) -> Iterator[str]:
    for name in gpu_names(typed):
        if others := other_sizes(name):
            gpu = find_gpu(name)
            yield (
                f"--gpu took the {gpu.name} with {gpu.memory_gib} GB. "
                f'For the one with {others[0].memory_gib} GB, write "{others[0].name}".'
            )
