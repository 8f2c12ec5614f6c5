"""A command line on a machine, with its files found and checked."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from fitcheck.engine import HOST, Engine, Fit, Header, Inspection
from fitcheck.engine.command_line import CommandLine
from fitcheck.engine.flags import MODEL_FLAGS, PATCHED_FLAGS
from fitcheck.engine.results import Lending, Settings
from fitcheck.errors import BadInputError, FitcheckError
from fitcheck.models.files import builtin_name, check_gguf, check_model, find_model, shards
from fitcheck.models.skeletons import requantized
from fitcheck.planning.rig import Rig


@dataclass(frozen=True)
class Request:
    rig: Rig
    engine: Engine
    line: CommandLine
    settings: Settings
    header: Header
    name: str  # of the model, for people
    is_builtin: bool
    quant: str | None = None  # that it is planned in, if not its own

    @classmethod
    def read(cls, engine: Engine, line: CommandLine, rig: Rig | None = None) -> Self:
        """Without a `rig`, the machine is this one with the engine's simulated cards."""
        rig = (rig or Rig(engine.cards)).named_as_in(line)
        if rig.cards != engine.cards:
            engine.use_cards(rig.cards)
        if rig.stated.threads is not None:
            line = line.with_("--threads", rig.stated.threads)
        if line.value("-sm") == "tensor":
            raise BadInputError("-sm tensor: llama.cpp's --fit cannot plan this split mode")
        typed = line.value("-m") or ""
        for flag in ("-m", "-md"):
            if (model := line.value(flag)) is not None:
                line = line.with_(flag, str(find_model(model)))

        settings = engine.resolve(line.for_engine)
        if settings.hf_repo and not Path(settings.model).is_file():
            raise BadInputError(
                f"-hf {settings.hf_repo}: not in the local cache, and planning downloads nothing; "
                "download it first, or plan with one of `fitcheck models`"
            )
        if not settings.model:
            raise BadInputError("no model given: name a .gguf file or one of `fitcheck models`")
        if not line.has("-m") and not settings.hf_repo:  # it came from the environment
            return cls.read(engine, line.with_("-m", settings.model), rig)

        header = check_model(engine, Path(settings.model))
        if settings.draft:
            check_model(engine, Path(settings.draft))
        elif "draft-mtp" in line.speculation_types and not header.key("nextn_predict_layers"):
            raise BadInputError(f"--spec-type draft-mtp: {settings.model} has no MTP layer")
        for path in filter(None, [settings.projector, *settings.loras]):
            check_gguf(engine, Path(path))
        builtin = None if Path(typed).is_file() else builtin_name(typed)
        name = builtin or Path(settings.model).name
        return cls(rig, engine, line, settings, header, name, builtin is not None)

    def changed(self, line: CommandLine) -> Self:
        """The same model under other flags."""
        return replace(self, line=line, settings=self.engine.resolve(line.for_engine))

    def with_(self, *words: str) -> Self:
        return self.changed(self.line.with_(*words))

    def without(self, *flags: str) -> Self:
        return self.changed(self.line.without(*flags))

    def as_quant(self, quant: str) -> Self:
        """The model as llama-quantize would make it. Its file is a header without weights."""
        path = requantized(self.engine, shards(Path(self.settings.model)), quant)
        request = self.changed(self.line.without(*MODEL_FLAGS).with_("-m", str(path)))
        return replace(request, header=check_model(self.engine, path), quant=quant.strip().upper())

    def published_quants(self) -> dict[str, Self]:
        """For `-hf REPO` with no quant, the repo's other quants, each planned from its header."""
        return {}

    def on(self, rig: Rig) -> Self:
        """The same request on other simulated cards, which its engine has from now on."""
        self.engine.use_cards(rig.cards)
        return replace(self, rig=rig)

    @property
    def asks_to_lend(self) -> bool:
        """Only the flag counts: a command without it may be meant for an unpatched build."""
        return self.line.has("--kv-lend") and self.settings.kv_lend != "off"

    @property
    def speculation(self) -> str | None:
        """The kind of speculation that is switched on, for people."""
        if self.settings.draft:
            return "the draft model"
        if "draft-mtp" in self.line.speculation_types:
            return "MTP"
        return "n-gram speculation" if self.line.speculates else None

    def notes(self) -> Iterator[str]:
        """What to know of the model's file before running a printed command."""
        if self.is_builtin:
            yield "A built-in model is a header without weights: put your own file after -m."

    def fit(self) -> Fit:
        try:
            return self.engine.fit(self.line.for_engine)
        except FitcheckError as error:
            if isinstance(error, BadInputError):
                self.inspect(self.line)  # --fit hides why a load failed, and this names it
            raise type(error)(f"{self.settings.model}: {error}") from error

    def pinned(self, fit: Fit) -> CommandLine:
        """The command line that gives `fit`'s placement on any llama-server, without fitting."""
        if self.settings.user_placed:
            flags = ["-c", str(fit.context)] if fit.context else []
        else:
            flags = fit.flags
        return self.line.without(*PATCHED_FLAGS, "-fitc").with_(*flags, "-fit", "off")

    def inspect(self, line: CommandLine, *, trace: bool = False) -> Inspection:
        try:
            return self.engine.inspect(line.for_engine, trace=trace)
        except FitcheckError as error:
            raise type(error)(f"{self.settings.model}: {error}") from error

    def lending(self, line: CommandLine, depths: Sequence[int]) -> Lending:
        return self.engine.lending(line.for_engine, depths)

    def lora_bytes(self, loaded: Inspection) -> Counter[str]:
        """By device. No test load counts an adapter, whose tensors join those they adapt."""
        devices = {tensor.name: tensor.device for tensor in reversed(loaded.tensors)}
        sizes_bytes: Counter[str] = Counter()
        for path in self.settings.loras:
            for tensor in self.engine.read_header(Path(path)).tensors:
                sizes_bytes[devices.get(tensor.name.rpartition(".lora_")[0], HOST)] += (
                    tensor.size_bytes
                )
        return sizes_bytes


@contextmanager
def open_request(rig: Rig, line: CommandLine, quant: str | None = None) -> Iterator[Request]:
    with rig.engine() as engine:
        request = Request.read(engine, line, rig)
        if not rig.has_card:
            raise BadInputError(
                "this build finds no GPU; pass --llama-bin with a build that does, or --vram "
                "with the card's free memory, such as --vram 15500MiB"
            )
        yield request if quant is None else request.as_quant(quant)
