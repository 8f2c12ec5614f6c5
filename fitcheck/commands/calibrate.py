"""Timing this machine on a made-up model whose layers differ only in the type of their FFN."""

import datetime
import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil
from msgspec import structs
from rich.console import Console

from fitcheck.base.console import Progress, table
from fitcheck.base.errors import FitcheckError
from fitcheck.base.needs import announce
from fitcheck.fit.request import Request
from fitcheck.fit.rig import Rig
from fitcheck.flags.command_line import CommandLine
from fitcheck.models.spec import Spec, TensorGroup, Value
from fitcheck.models.weights import generated, unwritten_bytes
from fitcheck.speed.coefficients import FITTED
from fitcheck.speed.fitting import Observation, calibrate
from fitcheck.speed.hardware import Factor, Hardware, Rate, known_hardware
from fitcheck.speed.machine import real_gpus
from fitcheck.speed.model import RANGE_DEVIATIONS
from fitcheck.speed.profile import Profile
from fitcheck.speed.tensor_types import TENSOR_TYPES
from fitcheck.speed.work import Work
from fitcheck.timing.arms import make_arm
from fitcheck.timing.campaign import label_of, machine_of
from fitcheck.timing.results import Arm, Method
from fitcheck.timing.timer import MIN_PASSES, Timer

CONTEXT = 32768
# Q8_0 waits for the RAM, IQ3_S for the cores, and Q4_K for both. Each outgrows a CPU's cache.
_TYPES = ("q8_0", "q4_K", "iq3_s")
_LAYERS_EACH = 6
_DROPPED_LAYERS = 2
_METHOD = Method(passes=MIN_PASSES, generated_tokens=8, prefill_tokens=512)
_SHALLOW, _CACHED, _DEEP = 512, 3072, CONTEXT - 256

Probes = dict[str, tuple[list[str], list[int]]]  # flags and depths, by name

# The shape of a Llama 3 8B layer, with a narrower FFN.
_WIDTH, _KV_WIDTH, _FFN_WIDTH, _HEAD_WIDTH = 4096, 1024, 8192, 128
_VOCABULARY = 2048
FFN_WEIGHTS = 3 * _WIDTH * _FFN_WIDTH
_NAMES: dict[Rate, str] = {
    "core": "a core, on weights",
    "attention": "a core, on attention",
    "deep_attention": "a core, on attention past the CPU's cache",
    "gpu": "the card, on weights",
    "gpu_attention": "the card, on attention",
    "gpu_compute": "the card, on prefill",
    "bus": "the bus",
    "split": "a graph split",
}


def is_busy() -> bool:
    """Whether other programs take a quarter of the CPU. All threads wait for the slowest."""
    return psutil.cpu_percent(interval=0.5) > 25


def measure_profile(rig: Rig, progress: Progress) -> Profile:
    """Time the host, and the card and the bus if the card is real."""
    layer_types = [name for name in _TYPES for _ in range(_LAYERS_EACH)]
    probes: Probes = {
        f"{name} weights on the CPU": (_ffn_on_cpu(index * _LAYERS_EACH), [_SHALLOW])
        for index, name in enumerate(_TYPES)
    }
    on_card = str(len(layer_types) + 1 - _DROPPED_LAYERS)
    probes["attention on the CPU"] = (["-ngl", on_card], [_SHALLOW, _CACHED, _DEEP])
    if not rig.is_idle:
        probes["all on the card"] = (["-ngl", "all"], [_SHALLOW, _DEEP])

    label = label_of(rig)
    _announce("This takes about 2 minutes.", [layer_types])
    with _probe_request(rig, layer_types) as request:
        machine = machine_of(request)
        observations = list(_observe(request, probes, progress))
    fitted = calibrate(known_hardware(real_gpus(rig), threads=machine.threads), observations)
    return Profile(
        label=label,
        date=datetime.date.today().isoformat(),
        cpu=machine.cpu,
        hardware=_with_ram_as_measured(fitted),
        coefficients=FITTED,
    )


def measure_types(rig: Rig, progress: Progress) -> dict[str, float]:
    """Weights a second on one thread, by type: the source of `TENSOR_TYPES`."""
    _announce(
        f"This times {len(TENSOR_TYPES)} models, which takes several minutes.",
        [[name] * 2 for name in TENSOR_TYPES],
    )
    rates = {}
    for name in TENSOR_TYPES:
        with _probe_request(rig, [name] * 2) as request:
            probes: Probes = {name: (_ffn_on_cpu(0), [_SHALLOW])}
            (seen,) = _observe(request.with_("-t", "1"), probes, progress)
        rates[name] = 2 * FFN_WEIGHTS * seen.tg
    return rates


def _announce(duration: str, models: Sequence[Sequence[str]]) -> None:
    """The models, each given by the types of its FFNs, are on the disk one at a time."""
    size_bytes = max(unwritten_bytes(_spec(ffn_types)) for ffn_types in models)
    announce(duration, {"a generated model (deleted afterwards)": size_bytes})


def _ffn_on_cpu(first_layer: int) -> list[str]:
    layers = "|".join(str(first_layer + offset) for offset in range(_LAYERS_EACH))
    return ["-ngl", "all", "-ot", rf"blk\.({layers})\.ffn_(up|gate|down)=CPU"]


def _observe(request: Request, probes: Probes, progress: Progress) -> Iterator[Observation]:
    arms, works = [], []
    for name, (placing, depths) in probes.items():
        # The rates are those of an unpatched build. The model knows what the patches add to them.
        placed = request.with_(*placing, "--load-mode", "mmap")
        arms.append(structs.replace(make_arm(name, placed, depths)[0], kernel_off=True))
        works.append(Work.of(placed.inspect(placed.line, trace=True)))

    def report(arm: Arm) -> None:
        done = sum(len({sample.pass_index for sample in each.samples}) for each in arms)
        progress(f"timed {arm.name}", done, len(arms) * _METHOD.passes)

    Timer(request, Path(request.settings.model), _METHOD).run(arms, report)
    is_idle = request.rig.is_idle
    for arm, work in zip(arms, works, strict=True):
        if arm.failure:
            raise FitcheckError(f"{arm.failure}; free the card, or pass --host-only")
        for depth in arm.depths:
            samples = arm.samples_at(depth)
            tg = 1000 / statistics.median(sample.round_ms for sample in samples)
            pp = 1000 / statistics.median(sample.prefill_token_ms for sample in samples)
            yield Observation(work, depth, tg, None if is_idle else pp, is_host_share=is_idle)


def _with_ram_as_measured(hardware: Hardware) -> Hardware:
    """State the RAM as the peak bandwidth that explains the timings."""
    ram = hardware.factor("ram")
    return structs.replace(
        hardware.calibrated({"ram": Factor(1.0, ram.spread)}),
        ram_gb_s=round(hardware.ram_gb_s * ram.value, 1),
        assumed=tuple(part for part in hardware.assumed if part != "ram"),
    )


@contextmanager
def _probe_request(rig: Rig, ffn_types: Sequence[str]) -> Iterator[Request]:
    """Its model has generated weights and a layer for each of `ffn_types`, and is not kept."""
    with rig.engine() as engine:
        path = generated(engine, _spec(ffn_types))
        try:
            line = CommandLine.parse([str(path), "-c", str(CONTEXT), "-np", "1"])
            yield Request.read(engine, line, rig)
        finally:
            path.unlink(missing_ok=True)


def _spec(ffn_types: Sequence[str]) -> Spec:
    counts = {
        "block_count": len(ffn_types),
        "context_length": CONTEXT,
        "embedding_length": _WIDTH,
        "feed_forward_length": _FFN_WIDTH,
        "attention.head_count": _WIDTH // _HEAD_WIDTH,
        "attention.head_count_kv": _KV_WIDTH // _HEAD_WIDTH,
    }
    metadata = {f"llama.{key}": Value("u32", count) for key, count in counts.items()}
    metadata["llama.attention.layer_norm_rms_epsilon"] = Value("f32", 1e-5)
    tensors = [
        TensorGroup("token_embd.weight", [_WIDTH, _VOCABULARY], "Q8_0"),
        TensorGroup("output_norm.weight", [_WIDTH], "F32"),
    ]
    for layer, ffn_type in enumerate(ffn_types):
        parts = {
            "attn_norm": ([_WIDTH], "F32"),
            "attn_q": ([_WIDTH, _WIDTH], "Q4_K"),
            "attn_k": ([_WIDTH, _KV_WIDTH], "Q4_K"),
            "attn_v": ([_WIDTH, _KV_WIDTH], "Q4_K"),
            "attn_output": ([_WIDTH, _WIDTH], "Q4_K"),
            "ffn_norm": ([_WIDTH], "F32"),
            "ffn_gate": ([_WIDTH, _FFN_WIDTH], ffn_type.upper()),
            "ffn_up": ([_WIDTH, _FFN_WIDTH], ffn_type.upper()),
            "ffn_down": ([_FFN_WIDTH, _WIDTH], ffn_type.upper()),
        }
        tensors += [
            TensorGroup(f"blk.{layer}.{name}.weight", *part) for name, part in parts.items()
        ]
    return Spec("probe", "llama", "mixed", _VOCABULARY, metadata, tensors)


def print_profile(profile: Profile, path: Path, out: Console) -> None:
    hardware = profile.hardware
    out.print(f"{profile.cpu}, {hardware.describe()['threads']}", style="bold", soft_wrap=True)
    rates = table(f"Speed, {profile.label}", "Fitted", "Known within")

    def add(heading: str, rate: Rate, value: str) -> None:
        doubt = math.expm1(RANGE_DEVIATIONS * hardware.factor(rate).spread)
        rates.add_row(heading, value, f"{doubt:.0%}")

    add("the RAM, as peak bandwidth", "ram", f"{hardware.ram_gb_s:,.0f} GB/s")
    for rate, name in _NAMES.items():
        if rate in hardware.calibration:
            add(name, rate, f"{hardware.scale(rate):.2f} x nominal")
    out.print(rates)
    out.print(f"\nSaved to {path}.", soft_wrap=True)
    out.print("Predictions use it unless --ram or --ram-bandwidth describes another machine.")


def print_types(weights_per_s: dict[str, float], out: Console) -> None:
    types = table("Type", "10^9 weights/s, measured, host share", "Against q4_K", "Built in")
    for name, rate in weights_per_s.items():
        relative, built_in = rate / weights_per_s["q4_K"], TENSOR_TYPES[name].core_speed
        types.add_row(name, f"{rate / 1e9:.1f}", f"{relative:.2f}", f"{built_in:.2f}")
    out.print(types)
