"""Flags, variables and config.ini come to one line, which every part of a plan then reads."""

import pytest

from fitcheck import BadInputError, Machine, export, forecast
from fitcheck.evidence.verify.shapes import cut_model
from fitcheck.flags.resolve import read_preset, resolve


def test_a_flag_beats_a_variable_and_that_beats_the_file(users_file, engine):
    users_file.write_text("c = 1000\nfit-ctx = 100\nb = 64k\nkv-unified = true\n")
    variables = {"LLAMA_ARG_CTX_SIZE": "2000", "LLAMA_ARG_FIT_CTX": "200"}
    for words, context in (([], 2000), (["-c", "3000"], 3000)):
        line = resolve(words, variables)
        assert int(line.value("-c")) == engine.resolve(line.for_engine).context == context
    assert (line.value("-fitc"), line.value("-b"), line.is_on("-kvu")) == ("200", "64", True)
    assert line.words == ["-c", "2000", "-c", "3000"]


def test_a_switch_without_a_negation_is_on_for_any_value_in_the_file(users_file):
    assert not resolve([], {"LLAMA_ARG_OFFLINE": "false"}).is_on("--offline")
    users_file.write_text("offline = false\n")
    assert resolve([], {}).is_on("--offline")


def test_every_part_sees_the_files_cache_type(users_file):
    model, machine = cut_model("tinyllama-1.1b-q4_k_m", 2), Machine(vram="2GB")
    users_file.write_text("ctk = q8_0\nctv = q8_0\n")
    assert "--quantkv q8_0" in export(model, "-c 1k", to="koboldcpp", machine=machine).text
    users_file.write_text("ctk = iq4_nl\nctv = iq4_nl\n")
    assert any("cache of iq4_nl" in n for n in forecast(model, "-c 1k", machine=machine).notes)


def test_a_model_from_a_variable_is_named_unless_one_was_typed():
    variables = {"LLAMA_ARG_HF_REPO": "a/b", "HF_TOKEN": "secret"}
    assert resolve([], variables).words == ["-hf", "a/b"]
    typed = resolve(["a.gguf"], variables)
    assert (typed.words, typed.has("-hf"), typed.value("-hft")) == (
        ["-m", "a.gguf"],
        False,
        "secret",
    )
    assert "secret" not in repr(typed) + " ".join(typed.for_engine)


@pytest.mark.parametrize(
    "name", ["N_CPU_MOE", "N_GPU_LAYERS", "FLASH_ATTN", "CACHE_TYPE_K", "PORT"]
)
def test_an_empty_variable_that_stops_the_server_is_named(name):
    with pytest.raises(BadInputError, match=f"LLAMA_ARG_{name} is empty"):
        resolve(["-ncmoe", "1", "-ngl", "1"], {f"LLAMA_ARG_{name}": ""})


def test_an_empty_path_is_none():
    assert not resolve([], {"LLAMA_ARG_MMPROJ": "", "HF_TOKEN": ""}).has("--mmproj", "-hft")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("\u200bc = 1", "zero width space"),
        ("c\xa0= 1", "no-break space"),
        ("  c = 1", "it is indented"),
        ("c 1", "neither"),
        ("nonesuch = 1", "'nonesuch' not recog"),
    ],
)
def test_a_presets_bad_line_is_named(line, cause):
    with pytest.raises(BadInputError, match=f"line 3: .*{cause}"):
        read_preset(f"[a]\nb = 1\n{line}\n[b]\n")


def test_a_preset_is_read_as_the_router_passes_it_on():
    sections = read_preset("[*]\nc = 8 ; short\n[a]\nno-kv-offload = true\nswa-full = false\n")
    words = {name: [w for each in found for w in each.words] for name, found in sections.items()}
    assert words == {"*": ["--ctx-size", "8"], "a": ["--no-kv-offload"]}
