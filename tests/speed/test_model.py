import csv
import itertools
import math
from pathlib import Path

import gguf
import pytest
from msgspec.structs import replace

from fitcheck import BadInputError, Card, find_model
from fitcheck.base.turn import Turn, overtaking_depth
from fitcheck.engine.results import Read
from fitcheck.models.skeletons import requantized
from fitcheck.speed.coefficients import GUESSED
from fitcheck.speed.fitting import Observation, calibrate
from fitcheck.speed.hardware import Factor, Hardware, known_hardware
from fitcheck.speed.model import (
    crossover_depth,
    generation_tps,
    host_seconds,
    predict,
    seconds,
    step_seconds,
)
from fitcheck.speed.tensor_types import TENSOR_TYPES, batch_time
from fitcheck.speed.work import Work

LLAMA = "llama-3.1-8b-q4_k_m"
FFNS = "-c 32768 -ngl all -ncffn 24"
LAYERS = "-c 32768 -ngl 22"
DESKTOP = Hardware()
HOST_RATES = {"ram", "core", "attention", "deep_attention"}


def parts(loaded, depth, hardware=DESKTOP):
    work = Work.of(loaded)
    return seconds(work, work.decode, hardware, depth)


def test_a_read_on_the_host_worked_by_hand():
    # 16e9 weights: 9 GB at 80% of 60 GB/s, and six cores at 30e9 weights a second.
    read = Read("CPU", "weights", "q4_K", 0, 9 * 10**9, 32e9)
    hardware = Hardware(ram_gb_s=60, threads=6)
    assert host_seconds(read, hardware, k=GUESSED) == pytest.approx(math.hypot(9 / 48, 16 / 180))


@pytest.mark.parametrize("has_few_kernel", [False, True])
def test_further_tokens_read_nothing_more_and_take_their_kernels_time(has_few_kernel):
    read = Read("CPU", "weights", "q4_K", 0, 9 * 10**9, 4 * 32e9)
    hardware = Hardware(ram_gb_s=60, threads=6)
    times = batch_time("q4_K", 4, has_few_kernel=has_few_kernel)
    assert (times < 2) == has_few_kernel
    four_s = host_seconds(read, hardware, 0, 4, GUESSED, has_few_kernel=has_few_kernel)
    assert four_s == pytest.approx(math.hypot(9 / 48, times * 16 / 180))


def test_experts_that_serve_one_token_each_gain_nothing_from_the_batch():
    four_experts = Read("CPU", "weights", "q4_K", 0, 4 * 9 * 10**9, 4 * 32e9)
    as_batch_s, apart_s = (
        host_seconds(four_experts, Hardware(), 0, tokens, has_few_kernel=True) for tokens in (4, 1)
    )
    assert as_batch_s == apart_s


def test_a_count_of_tokens_that_was_not_timed_lies_between_its_neighbours():
    two, three, four = (batch_time("q5_K", n, has_few_kernel=True) for n in (2, 3, 4))
    assert two < three < four
    assert batch_time("q5_K", 1, has_few_kernel=False) == 1


def test_a_step_uploads_the_weights_for_its_last_few_tokens_too(traced):
    work = Work.of(traced(LLAMA, FFNS))
    upload_s = seconds(work, work.prefill, DESKTOP, 0).bus
    even, over, longer = (
        step_seconds(work, DESKTOP, 8000, Turn(*counts))
        for counts in ((512, 1), (560, 1), (512, 101))
    )
    assert over - even == pytest.approx(upload_s, rel=0.1)
    assert longer - even == pytest.approx(100 / generation_tps(work, DESKTOP, 8000))


def test_attention_on_the_host_worked_by_hand():
    # 20 GFLOP on six cores at 10 GFLOP/s, half of them waiting at 4 GFLOP/s too.
    read = Read("CPU", "kv", "f16", 1000, 24 * 10**8, 20e9)
    hardware = Hardware(ram_gb_s=60, threads=6)
    expected_s = math.hypot(2.4 / 48, (2 + 2.5) / 6)
    assert host_seconds(read, hardware, 0.5, k=GUESSED) == pytest.approx(expected_s)


def test_only_flash_attention_slows_past_the_cpus_cache(traced):
    def growth(flags):
        loaded = traced(LLAMA, f"{LAYERS} {flags}")
        return parts(loaded, 31999).host_cache / parts(loaded, 999).host_cache

    assert growth("-fa off") == pytest.approx(32)
    assert growth("-fa on") > 2 * 28


def test_a_cache_whose_keys_lie_close_never_waits(traced):
    work = Work.of(traced("gemma-4-12b-q4_k_m", "-c 65536 -np 1 -ngl 34"))  # one head of keys
    assert work.cached_depth == work.context


def test_a_quantized_cache_on_the_host_crosses_the_bus(traced):
    loaded = traced(LLAMA, f"{LAYERS} -ctk q8_0 -ctv q8_0")
    empty, full = parts(loaded, 0), parts(loaded, 32768)
    assert full.host_cache == 0
    assert full.bus > 100 * empty.bus


def test_moved_ffns_stay_flat_and_cross_dropped_layers(traced):
    ffns, layers = Work.of(traced(LLAMA, FFNS)), Work.of(traced(LLAMA, LAYERS))
    assert generation_tps(ffns, DESKTOP, 32768) > 0.8 * generation_tps(ffns, DESKTOP, 0)
    assert generation_tps(layers, DESKTOP, 32768) < 0.3 * generation_tps(layers, DESKTOP, 0)
    depth = crossover_depth(ffns, layers, DESKTOP)
    assert 0 < depth < 32768
    at_crossover = [generation_tps(work, DESKTOP, depth) for work in (ffns, layers)]
    assert at_crossover[0] == pytest.approx(at_crossover[1], rel=1e-3)


def test_a_narrow_bus_slows_prefill_and_spares_generation(traced):
    loaded = traced(LLAMA, FFNS)
    wide, narrow = (predict(loaded, Hardware(pcie_gb_s=gb_s), 0) for gb_s in (32, 4))
    assert narrow.pp < 0.5 * wide.pp
    assert narrow.tg > 0.98 * wide.tg


def test_the_host_does_not_matter_when_all_is_on_the_card(traced):
    loaded = traced(LLAMA, "-c 4096 -ngl all")
    slow = Hardware(ram_gb_s=20, threads=1)
    assert predict(loaded, slow, 2048).tg == pytest.approx(predict(loaded, DESKTOP, 2048).tg, 1e-3)


@pytest.mark.parametrize("model", [LLAMA, "olmoe-1b-7b-q4_k_m"])
def test_a_chat_costs_the_same_whatever_the_context_and_the_other_slots(traced, model):
    flags = ["-c 2048 -np 1", "-c 4096 -np 1", "-c 16384 -np 4"]
    alone, *others = (parts(traced(model, f"{each} -ngl 8"), 1000).host for each in flags)
    assert others == pytest.approx([alone, alone], rel=0.01)


def test_only_the_active_experts_are_read(traced):
    loaded = traced("olmoe-1b-7b-q4_k_m", "-c 2048 -ngl all -cmoe")
    stored = sum(t.size_bytes for t in loaded.tensors if t.name.endswith("_exps.weight"))
    read = sum(r.size_bytes for r in Work.of(loaded).decode.reads if r.device == "CPU")
    assert read == pytest.approx(stored * 8 / 64, rel=0.01)


def test_a_sliding_window_stops_growing(traced):
    loaded = traced("gemma-3-4b-q4_k_m", "-c 8192 -ngl 30")  # its first five layers slide
    half, full, far = (parts(loaded, depth).host_cache for depth in (511, 1023, 8000))
    assert (full, far) == pytest.approx((2 * half, 2 * half))


def test_calibration_recovers_a_machine_and_narrows_the_range(traced):
    loads = [traced(LLAMA, flags) for flags in (FFNS, LAYERS)]
    nominal = known_hardware()
    real = nominal.calibrated({"ram": Factor(0.5, 0), "attention": Factor(0.6, 0)})
    works = list(map(Work.of, loads))
    seen = [Observation(w, d, generation_tps(w, real, d)) for w in works for d in (0, 6000, 30000)]
    fitted = calibrate(nominal, seen)
    before, after, truth = (predict(loads[1], each, 12000) for each in (nominal, fitted, real))
    assert after.tg == pytest.approx(truth.tg, rel=0.02)
    assert before.tg != pytest.approx(truth.tg, rel=0.1)
    widths = [speed.tg_range[1] / speed.tg_range[0] for speed in (before, after)]
    assert 1 < widths[1] < 0.7 * widths[0]


def test_timings_of_the_host_say_nothing_of_the_card(traced):
    seen = Observation(Work.of(traced(LLAMA, FFNS)), 0, 5.0, is_host_share=True)
    assert set(calibrate(DESKTOP, [seen]).calibration) == HOST_RATES


def test_a_second_card_reads_at_its_own_bandwidth(engine, traced):
    engine.use_cards([Card(2**34)] * 2)
    loaded = traced(LLAMA, "-c 4096 -ngl all")
    (fast,) = DESKTOP.gpus
    slow = replace(fast, bandwidth_gb_s=100)
    pairs = [(fast, fast), (fast, slow), (slow, slow)]
    speeds = [predict(loaded, Hardware(pair), 0).tg for pair in pairs]
    assert speeds[0] > speeds[1] > speeds[2]


@pytest.mark.parametrize(
    ("leads", "depth"), [([1, 1, 1], 0), ([-1, -1, 3], 125), ([-1, 1, -1], None), ([0, 0, 0], None)]
)
def test_overtaking_depth(leads, depth):
    by_depth = dict(zip([0, 100, 200], leads, strict=True))
    assert overtaking_depth(by_depth.get, list(by_depth)) == depth


def test_the_sizes_of_types_are_ggmls():
    for name, known in TENSOR_TYPES.items():
        weights, size_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
        assert known.bits == pytest.approx(8 * size_bytes / weights, abs=0.001)


def test_requantizing_there_and_back_gives_the_models_own_types(engine):
    model = find_model(LLAMA)
    wide = requantized(engine, [model], "q8_0")
    assert {tensor.type for tensor in engine.read_header(wide).tensors} == {"q8_0", "f32"}
    back = requantized(engine, [wide], "Q4_K")
    assert engine.read_header(back).tensors == engine.read_header(model).tensors


def test_an_unknown_quant_is_refused(engine):
    with pytest.raises(BadInputError, match="Q9_K"):
        requantized(engine, [find_model(LLAMA)], "Q9_K")


@pytest.mark.parametrize(("path", "has_few_kernel"), [("avx2-off", False), ("avx2-ours", True)])
def test_the_times_of_batches_are_those_of_the_saved_benchmark(path, has_few_kernel):
    with (Path(__file__).parents[2] / "charts" / "kernel" / "zen3.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["threads"] == "1"]
    ms = {(r["type"].lower(), int(r["tokens"]), r["path"]): float(r["median_ms"]) for r in rows}
    timed = [name for name in TENSOR_TYPES if batch_time(name, 1, has_few_kernel=has_few_kernel)]
    assert {name.lower() for name in timed} == {name for name, _, _ in ms}
    for name, tokens in itertools.product(timed, (1, 2, 4, 8, 16, 31)):
        expected = ms[name.lower(), tokens, path] / ms[name.lower(), 1, "avx2-off"]
        found = batch_time(name, tokens, has_few_kernel=has_few_kernel)
        assert found == pytest.approx(expected, rel=0.007), (name, tokens)  # both have 3 digits
