"""The command lines whose answers are frozen, and how an answer is read."""

import json
import re
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np

FIXTURES = Path(__file__).with_name("fixtures")
SAVED_RESULTS = ("results", "cost", "orders", "memory", "tune")

_MACHINE = "--gpu 'RTX 4060' --ram DDR5-5600 --pcie 4.0x8 --threads 8 --host-ram 32GB"
_BUILTIN = f"tinyllama-1.1b-q4_k_m -c 2k {_MACHINE}"
_TINY = "tiny.gguf -c 1024 -fitt 0 -t 1"
_CARD = "--vram 21MiB"


@dataclass(frozen=True)
class Sample:
    line: str
    env: dict[str, str] = field(default_factory=dict)
    exit_code: int = 0
    is_slow: bool = False  # the command has no smaller input


# Each name is a fixture's, and the sample runs in a folder that `furnish` has filled.
JSON_SAMPLES = {
    "plan": Sample(f"plan {_BUILTIN} --vram 1500MiB"),
    "plan_by_depth": Sample(f"plan {_TINY} {_MACHINE} {_CARD} --depth 1k"),
    "plan_corrected": Sample(f"plan {_TINY} {_MACHINE} {_CARD} -ngl 99", exit_code=1),
    "plan_two_cards": Sample(
        f"plan {_TINY} --vram 18MiB,14MiB --host-ram 32GB --gpu-bandwidth 400 --ram-bandwidth 50"
    ),
    "plan_with_profile": Sample(
        f"plan {_TINY} {_CARD} --host-ram 32GB",
        {"FITCHECK_PROFILE": "profile_format_1.json", "LLAMA_ARG_FIT_ORDER": "layers"},
    ),
    "advice_format_1": Sample(f"advise {_BUILTIN} --vram 1500MiB --min-tps 15"),
    "verdict_format_1": Sample(f"matrix tiny.gguf --flags '-c 1024 -fitt 0' {_CARD}"),
    "verify": Sample("verify sleep", is_slow=True),
    "validation_format_1": Sample("validate table.json results_format_1.json"),
    "headroom_format_1": Sample(f"headroom {_TINY} {_CARD} --unplanned 2MiB --step 2MiB"),
    "models": Sample("models"),
    "bench": Sample(f"bench {_TINY} {_CARD} --quick --arm ffn,layers --at 64 --tokens 2"),
    "cost": Sample(f"cost {_TINY} --vram 100MiB --quick --tokens 2"),
    "tune": Sample(f"tune {_TINY} {_CARD} -ub 512 --turn 64,8 --tokens 2"),
    "study": Sample(
        "study --from study_format_1.json --out study"
        " --results cost_format_1.json --results orders_format_1.json"
    ),
    "report": Sample("report --out review --results results_format_1.json", is_slow=True),
    "profile_format_1": Sample(
        "calibrate --host-only -t 2", {"FITCHECK_PROFILE": "new.json"}, is_slow=True
    ),
}

EXIT_SAMPLES = (
    "--version",
    f"exec {_CARD} --idle llama-fit-params -m tiny.gguf -c 1024 -fitt 0",
    f"advise {_TINY} {_MACHINE} {_CARD} --min-tps 100000000",
    f"headroom {_TINY} {_CARD} --unplanned 1GB --step 1GB",
    "patch conflicting",
    "plan missing.gguf --vram 8GB",
    "exec no-such-program",
    "matrix missing.gguf",
    "models --no-such-flag",
    "patch missing",
    "validate missing.json",
    "verify no-such-suite",
)


def furnish(folder):
    """Write the files that the samples name."""
    _write_tiny_model(folder / "tiny.gguf")
    for name in (*SAVED_RESULTS, "profile", "study"):
        shutil.copy(FIXTURES / f"{name}_format_1.json", folder)
    shutil.copy(FIXTURES / "table.json", folder)
    (folder / "conflicting" / "include").mkdir(parents=True)
    (folder / "conflicting" / "include" / "llama.h").touch()
    return folder


def _write_tiny_model(path):
    """Four layers that a server can load. It is written here so that it never changes."""
    layers, width, ffn_width = 4, 256, 1024
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [f"t{number}" for number in range(len(tokens), 2048)]
    kinds = [gguf.TokenType.UNKNOWN] + [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.BYTE] * 256
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(4096)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(ffn_width)
    writer.add_head_count(4)
    writer.add_head_count_kv(4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (len(tokens) - len(kinds)))

    layer = dict.fromkeys(("attn_norm", "ffn_norm"), (width,))
    layer |= dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (width, width))
    layer |= dict.fromkeys(("ffn_gate", "ffn_up"), (ffn_width, width))
    layer["ffn_down"] = (width, ffn_width)
    shapes = dict.fromkeys(("token_embd", "output"), (len(tokens), width))
    shapes["output_norm"] = (width,)
    shapes |= {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        dtype = np.float16 if len(shape) == 2 else np.float32
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.02, shape).astype(dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def answer(cli, sample, folder):
    """The sample's exit code, and its JSON."""
    done = cli(*shlex.split(sample.line), "--json", env=sample.env, cwd=folder)
    assert done.stdout, done.stderr
    return done.returncode, portable(json.loads(done.stdout))


def portable(value):
    """Without what tells of the machine: its folders, its CPU and RAM, its compiler, the date."""
    if isinstance(value, dict):
        blanks = {"cpu": "a CPU", "ram_gib": 1, "build": "a build", "date": "2000-01-01"}
        if value.get("name") == "CPU":
            blanks["description"] = "a CPU"
        return {
            key: blanks[key] if type(blanks.get(key, ...)) is type(each) else portable(each)
            for key, each in value.items()
        }
    if isinstance(value, list):
        return [portable(each) for each in value]
    if isinstance(value, str):
        return re.sub(r"^/.*/", "", value)
    return value


def commands_in(help_text):
    return re.findall(r"^  ([a-z-]+)  ", help_text.partition("\nCommands:")[2], re.MULTILINE)


def flags_in(help_text):
    """Each flag of a command's help, and whether it takes a value."""
    options = help_text.partition("\nOptions:")[2]
    lines = re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)( \S)?", options, re.MULTILINE)
    return {flag: bool(value) for flags, value in lines for flag in flags.split(", ")}
