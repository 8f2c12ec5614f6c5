"""The user's own build and cards, with scripts in place of llama.cpp's programs."""

import os
import shlex

import pytest

from fitcheck import BadInputError
from fitcheck.base.units import MIB
from fitcheck.evidence.verify.shapes import cut_model, projector_skeleton
from fitcheck.fit.placed import command_notes, place
from fitcheck.fit.request import Request
from fitcheck.fit.rig import Machine, Rig
from fitcheck.fit.rig_notes import rig_notes
from fitcheck.flags.command_line import CommandLine
from fitcheck.speed.machine import hardware_for
from fitcheck.timing.campaign import label_of

# Flags, placeholders and defaults as in the --help of the real builds.
EVERY_BUILD = """
-m,    --model FNAME
--list-devices
-dev,  --device <dev1,dev2,..>
--temp N
-nkvo, --no-kv-offload                  a switch
-ctk,  --cache-type-k TYPE              f32, f16, bf16, q8_0, q4_0,
                                        q4_1, iq4_nl, q5_0, q5_1
--mlock                                 a switch
-md,   --model-draft FNAME
"""
B5649 = f"""{EVERY_BUILD}
-c,    --ctx-size N                     (default: 4096)
-fa,   --flash-attn                     a switch
-np,   --parallel N                     (default: 1)
--no-mmap                               a switch
--override-tensor, -ot <tensor name pattern>=<buffer type>,...
-ngl,  --gpu-layers, --n-gpu-layers N   layers
-ngld, --gpu-layers-draft, --n-gpu-layers-draft N
--draft-max, --draft, --draft-n N       (default: 16)
--lora-scaled FNAME SCALE               an adapter
"""
B9222 = f"""{EVERY_BUILD}
-c,    --ctx-size N                     (default: 0)
-fa,   --flash-attn [on|off|auto]       (default: 'auto')
--mmap, --no-mmap                       a switch
-ot,   --override-tensor <tensor name pattern>=<buffer type>,...
-ncmoe, --n-cpu-moe N
-ngl,  --gpu-layers, --n-gpu-layers N   a number,
                                        'auto', or 'all' (default: auto)
-fit,  --fit [on|off]
--spec-type none,draft-simple,draft-mtp
"""
BENCH_B9222 = """
  -m, --model <filename>
  -ngl, --n-gpu-layers <n>
  -fa, --flash-attn <0|1>
  -mmp, --mmap <0|1>
"""
RTX = "NVIDIA GeForce RTX 3060 (12288 MiB, 1500 MiB free)"
RYZEN = "AMD Ryzen 9 7950X 16-Core Processor (RADV RAPHAEL_MENDOCINO) (32000 MiB, 31000 MiB free)"
NAMELESS = "AMD Radeon Graphics (16384 MiB, 16000 MiB free)"


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def rig_of(tmp_path):
    """A rig whose build has this help, lists these devices and, given a `log`, has llama-bench."""

    def make(help_text=B9222, *devices, log=None, suffix="", **stated):
        listing = "".join(f"  {device}\r\n" for device in devices)
        answers = {"llama-server": (help_text, listing), "llama-bench": (BENCH_B9222, log)}
        for name, (its_help, otherwise) in answers.items():
            if otherwise is not None:
                script(
                    tmp_path / f"{name}{suffix}",
                    f'echo "$1" >> "$0.asked"; [ "$1" = --help ] && echo {shlex.quote(its_help)} '
                    f"|| echo {shlex.quote(otherwise)}",
                )
        return Rig.of(Machine(llama_bin=str(tmp_path), **stated))

    return make


@pytest.fixture
def placed_on(engine):
    def placed(rig, flags):
        line = CommandLine.parse([str(cut_model("llama-3.1-8b-q4_k_m", 8)), *flags.split()])
        return place(Request.read(engine, line, rig))

    return placed


def notes_of(placed):
    return " ".join(note.text for note in command_notes(placed.request, [placed]))


@pytest.mark.parametrize(
    ("help_text", "today", "then"),
    [
        (B9222, "-lm none -ngl all -fit off", "--no-mmap -ngl all -fit off"),
        (B9222, "-lm mlock --temperature 1", "--no-mmap --mlock --temp 1"),
        (B9222, "-ncmoe 2 --kv-lend off --fit-order ffn", "-ncmoe 2"),
        (B9222, "-c 9 --no-mmproj-ram", "-c 9"),
        (B9222, "-ncffn 2", r"-ot blk\.(0|1)\.ffn_(up|down|gate)\.=CPU"),
        (B9222, "-nkvo -kvo", ""),
        (B9222, "-kvo -nkvo", "-nkvo"),
        (B5649, "-c 9 -ngl all -fa on -fit off -fitt 9 -np -1 -cram 0", "-c 9 -ngl 999 -fa"),
        (B5649, "-c 9 -ngl 3 -fa on -fa off", "-c 9 -ngl 3"),
        (B5649, "", "-c 0 -fa -ngl 999"),
        (B5649, "--lora-scaled a:1,b:2", "--lora-scaled a 1 --lora-scaled b 2 -c 0 -fa -ngl 999"),
        (
            B5649,
            "-md d --spec-type draft-simple --spec-draft-n-max 4",
            "-md d --draft-max 4 -c 0 -fa -ngl 999 -ngld 999",
        ),
    ],
    ids=lambda value: {B9222: "b9222", B5649: "b5649"}.get(value, value),
)
def test_flags_are_spelt_as_the_build_takes_them(rig_of, help_text, today, then):
    rig = rig_of(help_text, vram="8GB")
    assert rig.spelt(today.split()) == then.split()
    assert rig.lacks(today.split()) == rig.leaves_out(today.split()) == []


@pytest.mark.parametrize(
    ("today", "then"),
    [("-fa on -lm none", "-fa 1 -mmp 0"), ("-fa off", "-fa 0"), ("-ngl 9", "-ngl 9 -fa 1")],
)
def test_llama_bench_gets_digits_where_it_would_read_on_as_off(rig_of, today, then):
    rig = rig_of(vram="8GB", log="")
    assert rig.spelt(today.split(), "llama-bench") == then.split()
    assert rig.spelt(["bench", *today.split()], "llama-bench") == ["bench", *then.split()]


@pytest.mark.parametrize("flags", ["--moe-cache-mib 99", "-ctk f8_e4m3", "--spec-type ngram-mod"])
def test_a_missing_flag_that_bears_on_memory_never_vanishes(rig_of, placed_on, flags):
    rig = rig_of(vram="8GB")
    assert rig.spelt(flags.split()) == flags.split()
    with pytest.raises(BadInputError, match=f"has no {flags.split()[0]}.*update llama.cpp"):
        placed_on(rig, flags)


def test_another_missing_flag_is_dropped_with_a_note(rig_of, placed_on, tmp_path):
    placed = placed_on(rig_of(vram="8GB"), "-c 1k --reasoning-effort low")
    assert "--reasoning-effort" not in placed.placement.args
    assert "Your build has no --reasoning-effort" in notes_of(placed)
    assert (tmp_path / "llama-server.asked").read_text().split().count("--help") == 1


@pytest.mark.parametrize("log", ["unknown model architecture: 'llama'", "key not found in model"])
def test_a_build_that_is_older_than_the_model_is_named(rig_of, placed_on, log):
    notes = notes_of(placed_on(rig_of(vram="8GB", log=log), "-c 1k"))
    assert ("older than the architecture llama" in notes) == log.startswith("unknown")


def test_an_old_builds_ngl_leaves_out_the_output_layer(rig_of, placed_on):
    rig = rig_of(B5649, vram="2200MiB")
    fitted = placed_on(rig, "-c 1k --fit-order layers")
    on_card = sum(layer.device != "CPU" for layer in fitted.placement.layers)
    assert 0 < on_card < 8
    assert CommandLine.parse(fitted.placement.args).value("-ngl") == str(on_card)
    assert "-ngl is one less" in notes_of(fitted)
    for count in ("3", "9"):
        own = placed_on(rig, f"-c 1k -ngl {count}")
        assert CommandLine.parse(own.placement.args).value("-ngl") == count
        assert ("one layer more" in notes_of(own)) == (count == "3")


@pytest.mark.parametrize(("more", "can_lend"), [("", False), ("--kv-lend [on|off]", True)])
def test_the_notes_say_whether_the_build_can_lend(rig_of, more, can_lend):
    rig = rig_of(B9222 + more, f"CUDA0: {RTX}")
    assert (rig.can_lend, Rig().can_lend) == (can_lend, None)
    assert ("fitcheck patch" in " ".join(rig_notes(rig))) != can_lend


@pytest.mark.parametrize("help_text", [B9222, B5649.replace("--list-devices", "")], ids=["", "old"])
def test_a_build_without_a_gpu_is_planned_for_and_never_timed(rig_of, help_text):
    with pytest.raises(BadInputError, match=r"finds no GPU.*add --vram"):
        rig_of(help_text)
    rig = rig_of(help_text, vram="3GB")
    assert [card.free_bytes for card in rig.cards] == [3072 * MIB]
    with pytest.raises(BadInputError, match="on the CPU alone"):
        label_of(rig)


def test_a_vulkan_driver_that_computes_on_the_cpu_is_not_timed_as_a_card(rig_of):
    rig = rig_of(B9222, "Vulkan0: llvmpipe (LLVM 15.0.6, 256 bits) (2048 MiB, 2048 MiB free)")
    assert [card.kind for card in rig.cards] == ["vulkan"]
    with pytest.raises(BadInputError, match="on the CPU alone"):
        label_of(rig)


def test_a_windows_build_gets_windows_paths(rig_of, tmp_path, monkeypatch):
    """The stand-in for wslpath knows one path each way."""
    script(
        tmp_path / "wslpath", rf"""[ "$1" = -u ] && echo {tmp_path} || printf '%s\n' 'C:\a.gguf'"""
    )
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    rig = rig_of(B9222, f"CUDA0: {RTX}", suffix=".exe")
    assert Rig.of(Machine(llama_bin=r"C:\llama")).devices == rig.devices != ()
    assert rig.program("llama-bench") == str(tmp_path / "llama-bench.exe")
    assert rig.spelt(["-m", "/mnt/c/a.gguf", "-md", "b.gguf"])[1::2] == [r"C:\a.gguf", "b.gguf"]
    with pytest.raises(BadInputError, match="not timed from WSL"):
        label_of(rig)


def test_a_server_under_another_name_is_not_taken_for_its_neighbour(rig_of, tmp_path):
    rig_of(vram="8GB")
    script(tmp_path / "llama-server-cuda", "")
    with pytest.raises(BadInputError, match="must be called llama-server"):
        Rig.of(Machine(llama_bin=str(tmp_path / "llama-server-cuda"), vram="8GB"))


def test_a_windows_build_outside_wsl_is_refused(tmp_path):
    (tmp_path / "llama-server.exe").write_bytes(b"MZ")
    with pytest.raises(BadInputError, match="runs only from WSL"):
        Rig.of(Machine(llama_bin=str(tmp_path)))


@pytest.mark.parametrize(
    ("devices", "used"),
    [
        ([f"Vulkan0: {RYZEN}", f"Vulkan1: {RTX}"], "Vulkan1"),
        ([f"CUDA0: {RTX}", f"Vulkan0: {RTX}", f"Vulkan1: {RYZEN}"], "CUDA0"),
        ([f"{b}{n}: {RTX}" for b in ("CUDA", "Vulkan") for n in (0, 1)], "CUDA0 CUDA1"),
        ([f"CUDA0: {RTX}", f"Vulkan0: {RTX}", f"Vulkan1: {RTX}"], "CUDA0 Vulkan1"),
        ([f"CUDA0: {RTX}", "Vulkan0: Radeon RX 6700 XT (12272 MiB, 9 MiB free)"], "CUDA0 Vulkan0"),
        ([f"ROCm0: {NAMELESS}", f"Vulkan0: {RYZEN}"], "ROCm0"),
    ],
)
def test_cards_are_counted_as_llama_cpp_does(rig_of, devices, used):
    assert rig_of(B9222, *devices).card_names == used.split()


def test_a_card_that_two_backends_list_holds_its_memory_once(rig_of, placed_on):
    rig = rig_of(B9222, f"CUDA0: {RTX}", f"Vulkan0: {RTX}")
    placed = placed_on(rig, "-c 1k")
    assert [card.name for card in placed.loaded.cards] == ["CUDA0"]
    assert not placed.is_on_card
    assert "leaves Vulkan0 (NVIDIA GeForce RTX 3060) unused" in notes_of(placed)
    assert [card.name for card in placed_on(rig, "-c 1k -dev Vulkan0").loaded.cards] == ["Vulkan0"]


@pytest.mark.parametrize(
    ("backend", "log", "integrated"),
    [
        ("Vulkan", "ggml_vulkan: 0 = AMD Radeon Graphics (radv) | uma: 0 | fp16: 1", set()),
        ("Vulkan", "ggml_vulkan: 0 = AMD Radeon Graphics (radv) | uma: 1 | fp16: 1", {"Vulkan0"}),
        ("ROCm", "  Device 0: AMD Radeon Graphics, gfx1201 (0x1201), VMM: no", set()),
        ("ROCm", "  Device 0: AMD Radeon Graphics, gfx1151 (0x1151), VMM: no", {"ROCm0"}),
    ],
)
def test_what_the_build_says_of_a_card_beats_its_name(rig_of, backend, log, integrated):
    rig = rig_of(B9222, f"{backend}0: {NAMELESS}", log=log)
    assert rig.integrated == integrated
    assert "By its name" not in " ".join(rig_notes(rig))


def using(*names):
    return "".join(f"load: using device {name} (a card) - 1 MiB free\n" for name in names)


def test_the_cards_that_the_build_picks_beat_the_guess(rig_of, placed_on):
    devices = (f"Vulkan0: {RTX}", f"Vulkan1: {RYZEN}")
    rig = rig_of(B5649, *devices, log=using("Vulkan0", "Vulkan1"))
    placed = placed_on(rig, "-c 1k")
    assert [card.name for card in placed.loaded.cards] == ["Vulkan0", "Vulkan1"]
    assert "-dev Vulkan0 leaves it out" in notes_of(placed)
    unknown = "Vulkan1: Some New APU (32000 MiB, 31000 MiB free)"
    assert rig_of(B9222, devices[0], unknown, log=using("Vulkan0")).card_names == ["Vulkan0"]


@pytest.mark.parametrize(
    ("vram", "sizes_mib"),
    [("2GB", [2048]), ("1GB,2GB", [2048]), ("1GB:discrete,2GB", [1024, 2048])],
)
def test_vram_is_for_the_used_cards_or_for_all_listed(rig_of, vram, sizes_mib):
    rig = rig_of(B9222, f"ROCm0: {NAMELESS}", f"ROCm1: {RTX}", vram=vram)
    assert [card.free_bytes // MIB for card in rig.cards] == sizes_mib


@pytest.mark.parametrize(
    ("backend", "flags", "said"),
    [
        ("CUDA", "-ctk iq4_nl", "CUDA has no flash-attention kernel for a cache of iq4_nl"),
        ("CUDA", "-ctk q8_0", "for -ctk q8_0 -ctv f16, and takes a slow way round"),
        ("CUDA", "-ctk q8_0", "or build with -DGGML_CUDA_FA_QUANTS=all."),
        ("Vulkan", "-ctk bf16", "of bf16 beside f16"),
        ("Vulkan", "-ctk iq4_nl", None),
        ("CUDA", "-ctk iq4_nl -fa off", None),
        ("CUDA", "", None),
    ],
)
def test_a_cache_type_without_a_kernel_gets_a_warning(rig_of, placed_on, backend, flags, said):
    notes = notes_of(placed_on(rig_of(B9222, f"{backend}0: {RTX}"), f"-c 1k {flags}"))
    assert said in notes if said else "kernel" not in notes


def test_a_real_card_is_priced_as_the_size_that_it_has(rig_of, placed_on):
    rig = rig_of(B9222, "CUDA0: NVIDIA GeForce RTX 3060 (8050 MiB, 7000 MiB free)")
    assert hardware_for(placed_on(rig, "-c 1k").request).gpus[0].bandwidth_gb_s == 240


@pytest.mark.parametrize("typed", ["RTX 3090 x2", "RTX 3090 (x2)"])
def test_a_count_after_a_cards_name(typed):
    assert [gpu.name for gpu in Machine(gpu=typed).gpus()] == ["RTX 3090"] * 2


def test_a_name_of_two_sizes_says_which_it_took():
    def notes(gpu):
        return " ".join(rig_notes(Rig.of(Machine(gpu=gpu))))

    assert 'with 16 GB. For the one with 8 GB, write "RTX 4060 Ti 8GB"' in notes("RTX 4060 Ti")
    assert "took" not in notes("4060 ti 16gb") + notes("RTX 4090")


@pytest.mark.parametrize("flags", ["", "--kv-lend on"])
@pytest.mark.parametrize("has_flag", [False, True], ids=["earlier patches", "today's"])
def test_a_projector_gives_way_only_where_a_patched_build_can(rig_of, placed_on, has_flag, flags):
    patched = f"{B9222}\n--mmproj FILE\n--kv-lend MODE\n{'--mmproj-ram' if has_flag else ''}"
    rig = rig_of(patched, vram="2500MiB")
    placed = placed_on(rig, f"-c 4096 --mmproj {projector_skeleton(4096)} {flags}").patched
    assert placed.loaded.fits
    assert placed.line.has("--mmproj-ram") == placed.loaded.projector_in_ram == has_flag
