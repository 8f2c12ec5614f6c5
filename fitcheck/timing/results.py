"""The saved form of a measurement."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, structs

from fitcheck.base.errors import BadInputError
from fitcheck.base.redaction import note_secrets, redacted
from fitcheck.base.saved import current_format, read_saved, write_saved
from fitcheck.base.turn import AGENT_STEP
from fitcheck.engine.installed import install_dir
from fitcheck.timing.request_words import saved_flags, saved_request

STOCK = "layers"  # the arm that others are compared with
LEND = "lend"
MTP = "mtp"  # as in the arm lend+mtp

Kind = Literal["cost", "depth", "context", "map", "memory", "tune"]
Sweep = Literal["placement", "threads", "ubatch", "confirmation"]
Label = Literal["planned", "measured", "measured, host share"]
HOST_SHARE: Label = "measured, host share"
_Ms = Annotated[float, Meta(gt=0)]


class Platform(Struct, frozen=True):
    """The machine and the build that were timed."""

    cpu: str
    threads: int  # that llama.cpp ran with
    ram_gib: int
    gpu: str
    build: str  # llama-server's version line
    patches: str  # digest of the series that chose the placements
    has_few_kernel: bool = False  # whether the build has our CPU kernel for a few tokens


class Method(Struct, frozen=True):
    """How each arm was timed."""

    passes: int  # how often each arm is timed
    generated_tokens: int  # timed in each sample
    prefill_tokens: int  # the last tokens before each depth, timed apart
    sample_s: float | None = None  # a sample stopped generating after about this long
    one_start: bool = False  # all passes of an arm ran on one server, and arms took no turns
    checks: int = 0  # batches of four tokens that were timed after each sample's generation


class Sample(Struct, frozen=True):
    """One timing of one arm. Without speculation, a round is one generated token."""

    pass_index: int
    depth: int  # tokens in the cache when generation starts
    round_ms: _Ms  # of one token, or of one round of drafts
    prefill_token_ms: _Ms  # to read one token of a prompt
    drafted: int = 0  # tokens, in all rounds together
    accepted: int = 0  # of those
    rounds: int = 0  # that were timed; 0 if not recorded
    check_ms: _Ms | None = None  # of a batch of four tokens, as many as MTP checks at once


class RealMemory(Struct, frozen=True):
    """A placement after a real load and one full batch, beside a simulated card's plan for it."""

    allocated_mib: float  # llama.cpp's own buffers
    taken_mib: float  # the fall in the card's free memory, with what the driver took
    simulated_mib: float
    same_placement: bool  # whether a simulated card of this size gets the same flags


class TunedSetting(Struct, frozen=True):
    """What `fitcheck tune` varies, and the sweep in which an arm tried it."""

    sweep: Sweep
    cpu_layers: int | None  # whose experts or FFN are on the CPU; None: as --fit places them
    threads: int
    ubatch: int


class Tuning(Struct, frozen=True):
    depth: int  # tokens in the cache when the reply begins
    reply_tokens: int  # a turn reads the method's prefill_tokens, then writes these
    has_experts: bool
    second_build: Platform | None  # that the confirmation ran on


class Arm(Struct, dict=True):
    """One placement. Its sizes are planned; `args` are llama-server's, without the model."""

    name: str
    args: list[str]
    context: int
    free_mib: float  # of the cards, before the load
    vram_mib: float  # that it takes of the cards
    fits: bool
    stage: int  # the last stage of the ladder that it reaches; 0 if nothing moved
    cpu_weights_mib: float
    cpu_kv_mib: float
    host_mib: float  # that it takes of the RAM
    layer_map: str  # a character for each layer and the output, as `plan` draws them
    depths: list[int] = []  # at which it is timed
    samples: list[Sample] = []
    real_memory: RealMemory | None = None  # only in the view memory
    failure: str | None = None  # such as running out of memory
    setting: TunedSetting | None = None  # only of `tune`
    lent_mib: float = 0  # of the CPU's weights, with the cache empty
    kernel_off: bool = False  # it ran with GGML_CPU_NO_FEW=1, as an unpatched build would
    slots: int = 1  # of the server; one chat is timed
    cards: int = 1  # that it uses
    has_projector: bool = False  # loaded and idle

    @property
    def base_name(self) -> str:
        """lend, for lend+mtp."""
        return self.name.partition("+")[0]

    @property
    def adds_mtp(self) -> bool:
        return MTP in self.name.split("+")[1:]

    def missing_depths(self, pass_index: int) -> list[int]:
        """Those that this pass has yet to time."""
        timed = {sample.depth for sample in self.samples if sample.pass_index == pass_index}
        return [] if self.failure else [depth for depth in self.depths if depth not in timed]

    def samples_at(self, depth: int) -> list[Sample]:
        """Indexed once, as a table asks for every depth. A turn replaces the list of samples."""
        indexed, count, by_depth = vars(self).get("index", (None, 0, {}))
        if indexed is not self.samples or count != len(self.samples):
            by_depth = {}
            for sample in self.samples:
                by_depth.setdefault(sample.depth, []).append(sample)
            vars(self)["index"] = self.samples, len(self.samples), by_depth
        return list(by_depth.get(depth, ()))


class TimedLever(Struct, frozen=True):
    """A cost: the time that arm `moved` takes over arm `base`, by the memory it frees."""

    name: str
    stage: int
    base: str
    moved: str
    depth: int
    published: str = ""  # µs per token per MiB in llama.cpp PR 29027


class Results(Struct, kw_only=True):
    """A run of `bench`, `cost` or `tune`, as it is saved."""

    format: int = current_format("results")
    kind: Kind  # cost, tune, or the view of bench
    label: Label
    model: str  # a built-in name, or a file's name
    weights: Literal["generated", "real", "none"]  # generated for a built-in model
    date: str
    request: list[str]  # what was asked for; a run resumes only the same request
    machine: Platform
    method: Method
    arms: list[Arm]
    levers: list[TimedLever] = []  # only of `cost`
    tuning: Tuning | None = None  # only of `tune`
    config: list[str] | None = None  # what llama.cpp's config.ini set; None if not recorded

    def __post_init__(self) -> None:
        compared = {name for lever in self.levers for name in (lever.base, lever.moved)}
        if missing := compared - {arm.name for arm in self.arms}:
            raise ValueError(f"a lever needs the arm {min(missing)}, which is missing")

    @property
    def times_step(self) -> bool:
        """Whether each sample read as many tokens as an agent's step does."""
        is_bench = self.kind in ("depth", "context")
        return is_bench and self.method.prefill_tokens == AGENT_STEP.prompt_tokens


def save(results: Results, path: Path) -> None:
    write_saved(path, msgspec.json.format(msgspec.json.encode(results), indent=1))


def find_results(paths: Sequence[Path]) -> list[Path]:
    """These files, and those in these folders. Given none, the project's own."""
    found = []
    for path in paths or [install_dir() / "measured"]:
        files = sorted(path.glob("*.json")) if path.is_dir() else [path]
        if not files:
            raise BadInputError(f"{path}: there are no results (.json) in this folder")
        found += files
    return found


def load(path: Path) -> Results:
    """Version 0.1.0 saved every flag, so its files may hold secrets. They are dropped here."""
    results = read_saved(path, "results", Results)
    for words in (results.request, *(arm.args for arm in results.arms)):
        note_secrets(words)
    for arm in results.arms:
        arm.args = saved_flags(arm.args)
        arm.failure = arm.failure and redacted(arm.failure)
    return structs.replace(results, request=saved_request(results.request))
