import json
import shlex
from collections import Counter

import pytest

from fitcheck import Card, Engine
from fitcheck.base.units import MIB
from fitcheck.engine.cards import kind_of
from fitcheck.engine.installed import environment, program_path
from fitcheck.engine.results import Device
from fitcheck.evidence.verify.shapes import cut_model
from fitcheck.fit.rig import Machine, Rig, Share
from fitcheck.flags.command_line import CommandLine

RTX_3060 = "NVIDIA GeForce RTX 3060 (12288 MiB, {} MiB free)"


@pytest.fixture
def build(tmp_path):
    """A folder whose llama-server runs a line of shell."""

    def make(script):
        program = tmp_path / "my build" / "bin" / "llama-server"
        program.parent.mkdir(parents=True)
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        return program.parent

    return make


def listing(*devices):
    return "printf '%s\\n' " + shlex.join(["Available devices:", *(f"  {d}" for d in devices)])


def planned(cli, *words):
    done = cli("plan", *words, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_real_programs_listing_gives_the_plan_of_its_cards(cli, build):
    cards = [Card(3000 * MIB)]
    setting = [f"{n}={v}" for n, v in environment(cards).items() if n.startswith("FITCHECK_")]
    folder = build(
        shlex.join(["env", *setting, str(program_path("llama-server", cards))]) + ' "$@"'
    )
    words = (cut_model("llama-3.1-8b-q4_k_m", 12), "-c", "16k")
    theirs = planned(cli, *words, "--llama-bin", folder.parent)
    assert theirs["args"] == planned(cli, *words, "--vram", "3000MiB")["args"]
    assert theirs["cpu_weights_mib"] > 0


def test_commands_name_the_users_cards_and_program(cli, build):
    folder = build(listing(*(f"ROCm{n}: {RTX_3060.format(1800)}" for n in (0, 1))))
    words = (cut_model("olmoe-1b-7b-q4_k_m", 6), "-c", "1k", "--llama-bin", folder)
    plan = planned(cli, *words, "-dev", "ROCm1,ROCm0")
    assert [card["name"] for card in plan["devices"]] == ["ROCm1", "ROCm0"]
    assert plan["prediction"]["hardware"]["gpus"][0]["name"] == "RTX 3060"
    assert "SIM" not in json.dumps(plan)

    program, *args = shlex.split(cli("plan", *words, "--to", "llama-server").stdout)
    assert program == str(folder / "llama-server")
    assert "=ROCm1" in args[args.index("-ot") + 1]


def test_an_igpu_beside_a_card_is_left_unused_as_llama_cpp_does(cli, build):
    igpu = "Intel(R) Iris(R) Xe Graphics (RPL-P) (23000 MiB, 20000 MiB free)"
    folder = build(listing(f"Vulkan0: {igpu}", f"Vulkan1: {RTX_3060.format(3000)}"))
    done = cli(
        "advise", cut_model("llama-3.1-8b-q4_k_m", 8), "-c", "32k", "--llama-bin", folder, "--json"
    )
    advice = json.loads(done.stdout)
    (card,) = advice["given"]["plan"]["devices"]
    assert (card["name"], card["free_mib"]) == ("Vulkan1", 3000)
    (second,) = (option for option in advice["options"] if option["name"] == "second-card")
    assert [card["name"] for card in second["plan"]["devices"]] == ["Vulkan1", "Vulkan2"]


def test_vram_replaces_the_free_memory_of_a_busy_card(cli, build):
    words = ("phi-2-q4_k_m", "--llama-bin", build(listing(f"CUDA0: {RTX_3060.format(0)}")))
    (card,) = planned(cli, *words, "--vram", "11GB")["devices"]
    assert (card["name"], card["free_mib"]) == ("CUDA0", 11264)
    assert "one size for each card" in cli("plan", *words, "--vram", "8GB,8GB").stderr
    assert "Only 0 of CUDA0's 12,288 MiB are free" in cli("plan", *words).stdout


def test_a_card_that_is_named_like_an_igpu_can_be_put_right(cli, build):
    folder = build(listing("ROCm0: AMD Radeon Graphics (3072 MiB, 3000 MiB free)"))
    words = (cut_model("llama-3.1-8b-q4_k_m", 12), "-c", "16k", "--llama-bin", folder)
    guessed = planned(cli, *words)
    *others, no_lending = guessed["notes"]
    (guess,) = (note for note in others if note.endswith("add --vram 3000MiB:discrete."))
    others.remove(guess)
    assert no_lending.startswith("No lending") and "use --fit-order ffn" in no_lending
    stated = planned(cli, *words, "--vram", "3000MiB:discrete")
    assert stated["cpu_kv_mib"] == 0 < guessed["cpu_kv_mib"]
    assert stated["notes"] == others


@pytest.mark.parametrize(
    ("script", "cause"),
    [(listing("BLAS: OpenBLAS (0 MiB, 0 MiB free)"), "finds no GPU"), ("exit 3", "exit status 3")],
)
def test_a_build_without_cards(cli, build, script, cause):
    done = cli("plan", "phi-2-q4_k_m", "--llama-bin", build(script))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("name", "description", "kind"),
    [
        ("MTL0", "Apple M4 Max", "metal"),
        ("Vulkan0", "AMD Radeon Graphics (RADV GFX1151)", "igpu"),
        ("Vulkan0", "AMD Radeon 780M Graphics", "igpu"),
        ("ROCm0", "Radeon 8060S Graphics", "igpu"),
        ("Vulkan0", "Intel(R) UHD Graphics 770 (ADL-S GT1)", "igpu"),
        ("Vulkan0", "Intel(R) Arc(TM) A770 Graphics (DG2)", "discrete"),
        ("Vulkan0", "AMD Radeon RX 7600M XT (RADV NAVI33)", "discrete"),
        ("CUDA0", "NVIDIA GeForce RTX 4060 Laptop GPU", "discrete"),
        ("Vulkan1", "AMD Ryzen 9 7950X 16-Core Processor (RADV RAPHAEL_MENDOCINO)", "igpu"),
        ("ROCm1", "AMD Ryzen 7 9800X3D 8-Core Processor", "igpu"),
        ("Vulkan0", "AMD Radeon Graphics (RADV RENOIR)", "igpu"),
        ("Vulkan0", "AMD Radeon Graphics (RADV GFX1201)", "discrete"),
        ("Vulkan0", "AMD Radeon Graphics (RADV NAVI31)", "discrete"),
        ("Vulkan0", "Intel(R) Graphics (BMG G21)", "discrete"),
        ("SYCL0", "Intel(R) Graphics [0xe20b]", "discrete"),
        ("Vulkan0", "Intel(R) Graphics (ARL)", "igpu"),
    ],
)
def test_kinds_by_name(name, description, kind):
    assert kind_of(Device(name, description, 1, 1)) == kind


CUDA_CARD = Device("CUDA0", "NVIDIA GeForce RTX 3060", 11_000 * MIB, 12_288 * MIB, False)
ALSO_LISTED = [
    Device("Vulkan0", "NVIDIA GeForce RTX 3060", 11_000 * MIB, 12_288 * MIB, False),
    Device("Vulkan0", "Intel(R) UHD Graphics 770", 9_000 * MIB, 16_000 * MIB, True),
]


@pytest.mark.parametrize("other", ALSO_LISTED, ids=["the same card", "an integrated GPU"])
def test_our_own_build_counts_only_the_cards_that_it_uses(monkeypatch, other):
    monkeypatch.setattr(Engine, "devices", lambda _: [CUDA_CARD, other])
    rig = Rig.of(Machine())
    assert rig.gpu == CUDA_CARD.description
    left = rig.less([[Share(Counter({0: 4000 * MIB}), 0, 0)]])
    assert [card.free_bytes for card in left.cards] == [7000 * MIB]
    assert Rig.of(Machine(cap="8GiB")).cap_bytes == 8192 * MIB

    chosen = rig.named_as_in(CommandLine.parse(["-dev", "Vulkan0"]))
    assert (chosen.card_names, chosen.cards) == (["CUDA0", "Vulkan0"], ())
