"""From a launch to llama-server's flags, and from a plan's flags back to the user's command."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fitcheck.base.errors import BadInputError
from fitcheck.base.redaction import note_secrets
from fitcheck.engine.installed import Variables
from fitcheck.engine.results import Option
from fitcheck.fit.rig import Rig
from fitcheck.flags.command_line import CommandLine, split
from fitcheck.flags.resolve import resolve, variable_arguments
from fitcheck.flags.table import (
    FETCHING_FLAGS,
    INERT_FLAGS,
    LOADED_FILE_FLAGS,
    LOCAL_FILE_FLAGS,
    MEMORY_FLAGS,
    MODEL_FLAGS,
    SECRET_FLAGS,
    SERVING_FLAGS,
    server_options,
    spellings_of,
    variables_of,
)
from fitcheck.formats.documents import from_windows, to_windows
from fitcheck.formats.launch import Launch
from fitcheck.formats.script import Script
from fitcheck.formats.sh import Sh
from fitcheck.formats.words import Reference, Word, set_by_files

_CHOOSES_CARDS = re.compile(r"(?!NVIDIA)\w+_VISIBLE_DEVICES")
_SETS_UP_GGML = re.compile("GGML_(?!BACKEND_PATH)")  # that one would load a library
_SETS_UP_THE_SERVER = re.compile(rf"LLAMA_ARG_|{_SETS_UP_GGML.pattern}|{_CHOOSES_CARDS.pattern}")
# They set up a backend, and are no secret, so a printed command has them in front.
_OF_THE_BACKEND = re.compile(
    r"(GGML|CUDA|HIP|HSA|ROCR|RADV|ZES?|ONEAPI|OMP)_\w+|LD_LIBRARY_PATH|LLAMA_CACHE"
)

Result = TypeVar("Result")


@dataclass(frozen=True)
class Invocation:
    """A command's parts, with the references of one syntax."""

    words: list[Word]
    variables: dict[str, Word]
    left_out: list[str]  # the flags and variables whose values that syntax cannot say


@dataclass(frozen=True)
class Pasted:
    line: CommandLine
    notes: list[str]
    launch: Launch = field(default_factory=Launch)
    variables: Variables = field(default_factory=dict)  # that set up its backend
    carried: Mapping[str, Word] = field(default_factory=dict)  # variables for a printed command
    # What stood for the line's values, by flag and value. For a file or a URL the flag is "".
    references: Mapping[tuple[str, str], Word] = field(default_factory=dict)
    typed_paths: Mapping[str, str] = field(default_factory=dict)  # by the paths here
    login_file: Path | None = None  # has the token that the hub asks for

    @property
    def ram_limit(self) -> str | None:
        limit = self.launch.ram_limit
        return limit.needed("its RAM limit") if limit and limit.value != "" else None

    def command(self, rig: Rig, args: Sequence[str], program: str = "llama-server") -> str:
        """A line for the user's shell, which starts that program of their build."""
        shell = self.shell_for(rig)
        spelt = self.for_shell(rig, args, program, shell)
        return shell.written(spelt.words, spelt.variables)

    def shell_for(self, rig: Rig) -> type[Script]:
        is_posix_build = rig.bin_dir and not rig.program("llama-server").endswith(".exe")
        return Sh if is_posix_build else self.launch.shell

    def for_shell(
        self, rig: Rig, args: Sequence[str], program: str, shell: type[Script]
    ) -> Invocation:
        spelt = self.spelt(split(args), shell.syntax, shell.spelling, shell.is_windows)
        if self.login_file and set(args) & set(FETCHING_FLAGS):
            spelt.variables["HF_TOKEN"] = Word(shell.first_line_of(self.login_file))
        start = self.start(rig, program, shell.syntax, shell.spelling, shell.is_windows)
        return replace(spelt, words=[*start, *spelt.words])

    def start(
        self, rig: Rig, program: str, syntax: str, spelling: str, is_windows: bool
    ) -> list[Word]:
        """What starts a program of the user's build. Its bare name, if its folder is unknown."""
        server, *rest = self.launch.server
        if rig.bin_dir:
            server, rest = Word(rig.program(program)), []
        elif program != "llama-server":
            if (at := server.rfind("llama-server")) < 0:
                return [Word(program)]
            server = Word(server.cut(0, at), program, server.cut(at + len("llama-server")))
            rest = []
        server = Word(*map(_spelt_out_if_lost, server.parts))
        is_lost = any(each.syntax != syntax and not each.is_unset for each in server.missing)
        spelt = server.in_syntax(syntax, spelling)
        if spelt is None or is_lost or ("\\" in server and not is_windows):
            return [Word(program)]
        if is_windows:
            spelt = spelt.with_text(lambda text: to_windows(text).replace("/", "\\"))
        return [spelt, *rest]

    def spelt(
        self,
        arguments: Iterable[tuple[Option | None, list[str]]],
        syntax: str,
        spelling: str,
        is_windows: bool,
    ) -> Invocation:
        spelt = Invocation([], {}, [])
        for option, words in arguments:
            restored = [self.restored(option, word, is_windows) for word in words]
            said = [
                word for each in restored if (word := each.in_syntax(syntax, spelling)) is not None
            ]
            if len(said) == len(words):
                spelt.words.extend(said)
            elif option and option.is_any(FETCHING_FLAGS):
                raise BadInputError(
                    f"{syntax} cannot say {restored[-1].references[0]} in {words[0]}"
                )
            else:
                spelt.left_out.append(words[0])
        for name, value in self.carried.items():
            if (word := value.in_syntax(syntax, spelling)) is None:
                spelt.left_out.append(name)
            else:
                spelt.variables[name] = word
        return spelt

    def restored(self, option: Option | None, text: str, is_windows: bool = False) -> Word:
        if isinstance(text, Word) and text.references:
            return text
        for flag in ("", *(option.flags[:1] if option else ())):
            if (flag, text) in self.references:
                return self.references[flag, text]
        if is_windows and self.launch.mounts is None:
            text = self.typed_paths.get(text, text)
        return Word(to_windows(text) if is_windows else text)

    def concealed(self, result: Result) -> Result:
        """With the references in its commands, in place of the values from outside."""

        def shown(option: Option | None, text: str) -> str:
            word = self.restored(option, text)
            return word.typed if any(r.value and not r.is_unset for r in word.references) else text

        def walked(value: Any, key: str = "") -> Any:
            if key == "args":
                return [shown(option, word) for option, words in split(value) for word in words]
            if isinstance(value, dict):
                return {key: walked(each, key) for key, each in value.items()}
            return list(map(walked, value)) if isinstance(value, list | tuple) else value

        if all(word.typed == text for (_, text), word in self.references.items()):
            return result
        return msgspec.convert(walked(msgspec.to_builtins(result)), type(result))


def read_launch(
    launch: Launch,
    outer: Mapping[str, str],
    replacing: Sequence[str] = (),
    *,
    may_route: bool = False,
) -> Pasted:
    """The flags in `replacing` take the place of the launch's own."""
    if launch.problem:
        raise BadInputError(launch.problem)
    own = launch.variables
    # A file's key would be lost with the file, unless its entry is written back.
    keys = ["LLAMA_API_KEY"] if launch.name and not launch.entry.format else []
    flagged = [name for name in own if becomes_a_flag(name) or name in keys]
    added = CommandLine.parse(replacing)
    replaced = {flag for argument in added.arguments for flag in argument.option.flags}
    replaced |= set(MODEL_FLAGS) if added.has(*MODEL_FLAGS) else set()
    for doubted, where in launch.doubts.items():
        if doubted not in spellings_of(replaced):
            raise BadInputError(
                f"{where or 'it'} has a condition that cannot be known here, and llama-server's "
                "memory depends on it; write the outcome out"
                + (f", or pass {doubted} yourself" if doubted in server_options() else "")
            )
    launch = replace(
        launch, words=[*_as_flags({name: own[name] for name in flagged}), *launch.words]
    )
    if launch.own_text is not None:  # a pasted command is only mended, but a file is run again
        launch = replace(launch, notes=[*launch.notes, *_spelling_notes(launch, replaced)])
    note_secrets([*launch.words, *map("=".join, own.items())])

    words, references, typed_paths = [], {}, {}
    for option, given in launch.arguments():
        flag, *values = given if option else (Word("-m"), *given)
        names = set(server_options()[flag].flags) if flag in server_options() else set()
        if option and names & replaced:
            continue
        if not option:
            _check_stray(given[0], launch)
        words += [str(flag)] if option else []
        for word in values:
            is_inert, is_url = bool(names & {*INERT_FLAGS, "-t"}), "://" in word
            text = str(word) if is_inert else word.needed(flag if option else "the command")
            if names & set(LOADED_FILE_FLAGS) and not is_url:
                text = _file_here(launch, flag, text)
                typed_paths[str(Path(text).absolute())] = str(word)
            elif names & set(LOCAL_FILE_FLAGS) and launch.mounts and not word.references:
                text = launch.path_here(text)
                typed_paths[text] = str(word)
            elif (is_inert or is_url) and (word := _referring(word, flag, launch)).references:
                # No server of ours gets these, so a key stays unread.
                text = word.typed if names & set(SERVING_FLAGS) else text
                references[server_options()[flag].flags[0] if is_inert else "", text] = word
            words.append(text)

    settings = (name for name in outer if _SETS_UP_THE_SERVER.match(name))
    gone = [n for n in settings if n not in own and (n in launch.unset or not launch.inherits)]
    inherited = {n: v for n, v in outer.items() if n not in (*own, *gone, *launch.unset)}
    rest = {name: value for name, value in own.items() if name not in flagged}
    line = resolve(
        [*words, *replacing], inherited | {n: str(v) for n, v in rest.items() if not v.missing}
    )
    if line.has("--models-dir") and not (may_route or line.has(*MODEL_FLAGS)):
        raise BadInputError("--models-dir names no one model, and no folder that has any")

    cards = {
        name: value.needed(name) for name, value in rest.items() if _CHOOSES_CARDS.fullmatch(name)
    }
    backend = {n: str(v) for n, v in rest.items() if _SETS_UP_GGML.match(n) and not v.missing}
    secret = variables_of(SECRET_FLAGS)
    carried = {
        name: Word(cards[name]) if name in cards else value
        for name, value in rest.items()
        if _OF_THE_BACKEND.fullmatch(name)
        or name in cards
        or (name in secret and value.references and value)
    }
    variables = dict.fromkeys(gone) | backend | cards
    pasted = Pasted(line, [], launch, variables, carried, references, typed_paths)
    return replace(pasted, notes=[*launch.notes, *line.notes, *_notes(pasted, inherited, rest)])


def becomes_a_flag(name: str) -> bool:
    """Another build's variables stay variables."""
    return name.startswith("LLAMA_ARG_") and name in variables_of(server_options())


def _spelling_notes(launch: Launch, replaced: Collection[str]) -> Iterator[str]:
    """fitcheck takes these spellings, which llama-server misreads or refuses."""
    for option, (flag, *values) in launch.arguments():
        if not (option and values) or flag in replaced:
            continue
        where = f"{launch.where}: " if launch.where else ""
        if f"{flag}={values[0]}" in launch.words:
            raise BadInputError(f"{where}llama-server refuses {flag}=; write a space for the =")
        is_count = option.is_integer or "-fitt" in option.flags
        if is_count and (short := re.fullmatch(r"(?i)(\d+)(\.\d+)?[kg]i?b?", values[0])):
            yield (
                f"llama-server reads your {flag} {values[0]} as {short[1]}. This plan is for what "
                "you meant, and its commands write the number out."
            )


def _check_stray(word: Word, launch: Launch) -> None:
    """Two slips make a shell pass a word that llama-server refuses."""
    if word.value == "" and not word.missing:
        raise BadInputError(
            f"{launch.where or 'the command'} passes an empty argument, which llama-server "
            "refuses; take the quotes off the variable that is empty"
        )
    if word == "\\" and (slip := re.match(r"(?s).*?\\[ \t]+[#\n]", launch.own_text or "")):
        line = len(slip[0].splitlines())
        raise BadInputError(
            f"line {line} has a space after its \\, so llama-server gets a stray word"
        )


def _spelt_out_if_lost(part: str | Reference) -> str | Reference:
    """Of a program's path. Where a printed command runs, no file has set its variables."""
    if isinstance(part, Reference) and part.value and (part.file or not part.typed):
        return part.value
    return part


def _notes(
    pasted: Pasted, outer: Mapping[str, str], variables: Mapping[str, Word]
) -> Iterator[str]:
    if inherited := [n for n, a in variable_arguments(outer).items() if a.is_any(MEMORY_FLAGS)]:
        yield (
            f"The commands here spell out {', '.join(inherited)} as flags. "
            "Run them with that unset."
        )
    if gone := [name for name, value in pasted.variables.items() if value is None]:
        yield f"Your server does not get {', '.join(gone)}. Run the commands here with that unset."
    uncarried = [name for name in variables if name not in pasted.carried]
    if kept := [*uncarried, *pasted.launch.wrappers]:
        yield f"Keep your {', '.join(kept)} in front of the commands here."
    if names := set_by_files([*pasted.references.values(), *pasted.carried.values()]):
        yield f"The commands here refer to {names}, so set that where they run."


def _as_flags(variables: Mapping[str, Word]) -> Iterator[Word]:
    """They are not there when a printed command runs."""
    for name, argument in variable_arguments({n: str(v) for n, v in variables.items()}).items():
        yield from (Word(argument.flag), *(variables[name] for _ in argument.values))


def _referring(word: Word, flag: str, launch: Launch) -> Word:
    """A value from outside may have no name, as in a list of flags.

    It then gets one, if it is a secret or cannot be known.
    """
    is_named = all(each.name or each.typed for each in word.references)
    own = word if launch.own_text is None else launch.own_text
    if is_named and (word.references or all(each in own for each in re.findall(r"\w+", word))):
        return word
    if word.missing or flag in spellings_of(SECRET_FLAGS) or re.search("://.*[@?]", word):
        option = server_options()[flag]
        name = [*option.variables, option.flags[-1].lstrip("-").upper().replace("-", "_")][0]
        return Word(Reference(name, f'"${name}"', "sh", word.value, file=f"the value of {flag}"))
    return Word(str(word))


def _file_here(launch: Launch, flag: str, typed: str) -> str:
    if typed.startswith("-"):
        return typed
    if flag in ("--lora", "--control-vector") and "," in typed:
        return ",".join(_file_here(launch, flag, each) for each in typed.split(","))
    path = launch.path_here(typed)
    if path != typed or os.path.exists(path):  # noqa: PTH110 - pathlib can raise
        return path
    if launch.mounts is not None and typed.startswith("/"):
        raise BadInputError(f"{flag} {typed}: no folder of this machine is mounted there")
    if "\\" in typed and typed.lower().endswith(".gguf"):
        raise BadInputError(
            f"{flag} {typed}: no such file, which would be {from_windows(typed)} here"
        )
    return path
