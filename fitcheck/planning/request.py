"""A command line whose files have been found and checked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from fitcheck.engine import Engine, Fit, Header, Inspection
from fitcheck.engine.results import Lending, Settings
from fitcheck.errors import BadInputError, FitcheckError
from fitcheck.models.files import builtin_name, check_gguf, check_model, find_model
from fitcheck.planning.command_line import CommandLine


@dataclass(frozen=True)
class Request:
    engine: Engine
    line: CommandLine
    settings: Settings
    header: Header
    name: str  # of the model, for people
    is_builtin: bool

    @classmethod
    def read(cls, engine: Engine, words: Sequence[str]) -> Self:
        line = CommandLine.parse(engine.server_options(), words)
        if line.value("-sm") == "tensor":
            raise BadInputError("-sm tensor: llama.cpp's --fit cannot plan this split mode")
        typed = line.value("-m") or ""
        for flag in ("-m", "-md"):
            if (model := line.value(flag)) is not None:
                line = line.with_(flag, str(find_model(model)))

        settings = engine.resolve(_for_engine(line))
        if settings.hf_repo and not Path(settings.model).is_file():
            raise BadInputError(
                f"-hf {settings.hf_repo}: not in the local cache, and planning downloads nothing; "
                "download it first, or plan with one of `fitcheck models`"
            )
        if not settings.model:
            raise BadInputError("no model given: name a .gguf file or one of `fitcheck models`")
        if not line.has("-m") and not settings.hf_repo:  # it came from the environment
            return cls.read(engine, [*words, "-m", settings.model])

        header = check_model(engine, Path(settings.model))
        if settings.draft:
            check_model(engine, Path(settings.draft))
        elif "draft-mtp" in ",".join(line.values("--spec-type")) and not _has_mtp(header):
            raise BadInputError(f"--spec-type draft-mtp: {settings.model} has no MTP layer")
        for path in filter(None, [settings.projector, *settings.loras]):
            check_gguf(engine, Path(path))
        builtin = None if Path(typed).is_file() else builtin_name(typed)
        name = builtin or Path(settings.model).name
        return cls(engine, line, settings, header, name, builtin is not None)

    def changed(self, line: CommandLine) -> Self:
        """The same model under other flags."""
        return replace(self, line=line, settings=self.engine.resolve(_for_engine(line)))

    def with_(self, *words: str) -> Self:
        return self.changed(self.line.with_(*words))

    def fit(self) -> Fit:
        try:
            return self.engine.fit(_for_engine(self.line))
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
        return self.line.without("--fit-order", "-fitc", "--kv-lend").with_(*flags, "-fit", "off")

    def inspect(self, line: CommandLine, *, trace: bool = False) -> Inspection:
        try:
            return self.engine.inspect(_for_engine(line), trace=trace)
        except FitcheckError as error:
            raise type(error)(f"{self.settings.model}: {error}") from error

    def lending(self, line: CommandLine, depths: Sequence[int]) -> Lending:
        return self.engine.lending(_for_engine(line), depths)


def _has_mtp(header: Header) -> bool:
    return header.key("nextn_predict_layers") > 0


def _for_engine(line: CommandLine) -> list[str]:
    # The parser empties the log file as soon as it reads the flag.
    return line.without("--log-file").words
