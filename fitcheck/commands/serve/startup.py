"""From a launch to the command that `serve` becomes, whether or not it can be planned."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from fitcheck.base.errors import BadInputError, FitcheckError
from fitcheck.base.files import read_text
from fitcheck.base.units import parse_depth
from fitcheck.commands.serve.remembered import (
    Decision,
    downloads_bytes,
    entry_path,
    recall,
    remember,
)
from fitcheck.engine import Card
from fitcheck.engine.contents import why_no_card
from fitcheck.engine.installed import Variables, overlaid, program_path, simulating
from fitcheck.fit.rig import Machine, Rig
from fitcheck.flags.command_line import (
    CommandLine,
    check_numbers,
    spelt_out,
    spelt_out_variables,
    split,
)
from fitcheck.flags.numbers import MisreadError
from fitcheck.flags.resolve import check_configured_numbers
from fitcheck.flags.table import (
    MEMORY_FLAGS,
    MODEL_FLAGS,
    MODEL_SOURCE_FLAGS,
    PATH_FLAGS,
    PRINTING_FLAGS,
    server_options,
    variables_of,
)
from fitcheck.formats import Launch, Pasted, read_launch
from fitcheck.formats.arguments import launch_in
from fitcheck.formats.pasted import becomes_a_flag
from fitcheck.formats.sh import Sh
from fitcheck.formats.words import Word, set_by_files
from fitcheck.models.files import builtin_name, find_model, shard_names
from fitcheck.models.sources import with_addresses
from fitcheck.programs import builds
from fitcheck.programs.handover import within

PATIENCE_S = 30  # for all of planning, the hub's answers included
_KEY_VARIABLE = "LLAMA_API_KEY"
_CHOOSE_LIBRARIES = ("LD_LIBRARY_PATH", "GGML_BACKEND_PATH")
_CGROUPS = Path("/sys/fs/cgroup")


@dataclass
class Startup:
    """Each step of `prepare` leaves it fit to run, so a failure loses only the later steps."""

    machine: Machine
    say: Callable[[str], None]
    words: list[Word] = field(default_factory=list)
    variables: dict[str, Word | None] = field(default_factory=dict)  # None unsets one
    cards: Sequence[Card] = ()  # simulated
    bin_dir: Path | None = None
    _is_read: bool = False

    def __post_init__(self) -> None:
        """A mistake in these leaves it open where to serve, so it is no failure of planning."""
        if self.machine.llama_bin is not None:
            self.bin_dir = builds.find_bin_dir(Path(self.machine.llama_bin))
        elif self.machine.vram is not None:
            self.cards = self.machine.cards()

    def prepare(self, typed: Sequence[str], launch: Launch | None, depth: str | None) -> None:
        """Beside the `launch` of a file, the `typed` flags replace its own."""
        typed = [*typed, *(("--threads", self.machine.threads) if self.machine.threads else ())]
        self.words = list(map(Word, typed))
        replacing, is_typed = typed if launch else (), launch is None
        try:
            with within(PATIENCE_S):
                server_options()  # for all that follows, whatever else fails
                launch = launch or launch_in(typed, os.environ)
                is_typed = is_typed and launch.mounts is None
                self.words = list(launch.words)
                self.variables = self._variables_of(launch)
                if is_typed and _only_prints(self.words):
                    self.words = list(map(Word, spelt_out(self.words)))
                    return
                check_configured_numbers()
                outer = {**os.environ, **spelt_out_variables(os.environ)}
                pasted = read_launch(launch, outer, replacing, may_route=is_typed)
                if is_typed and not pasted.line.has(*MODEL_FLAGS):
                    self._settle_numbers()
                    self.say("No model is named, so there is nothing to plan.")
                else:
                    self._plan(pasted, self._read(pasted, replacing), depth)
        except Exception as error:  # even a bug of ours must not keep a model from being served
            if isinstance(error, MisreadError) or not (is_typed or self._is_read):
                raise  # there is no telling what was meant, or what the launcher would have run
            self._settle_numbers()
            cause = str(error) if isinstance(error, FitcheckError | OSError) else repr(error)
            self.say(f"Planning failed, so the model is served as given: {cause}")
        if self.cards:
            self.say(
                "The card is simulated: the CPU does its work, far more slowly than is predicted."
            )

    @property
    def program(self) -> Path:
        if self.bin_dir:
            return builds.program_in(self.bin_dir)
        return program_path("llama-server", self.cards)

    @property
    def all_variables(self) -> Variables:
        return {**self.variables, **simulating(self.cards)}

    def as_text(self) -> str:
        """For sh. What a launcher took from the environment or from a file stays a reference."""
        variables = self.all_variables
        gone = [name for name, value in variables.items() if value is None and name in os.environ]
        values = {name: _for_sh(Word(v)) for name, v in variables.items() if v is not None}
        words = [Word(str(self.program)), *map(_for_sh, self.words)]
        if names := set_by_files([*words, *values.values()]):
            self.say(f"The command refers to {names}, so set that where it runs.")
        unsetting = "".join(f"-u {name} " for name in gone)
        return (unsetting and f"env {unsetting}") + Sh.written(words, values)

    def _settle_numbers(self) -> None:
        """Write out sizes such as 60k, and refuse any number that the server would misread."""
        if not self._is_read:
            self.words = list(map(Word, spelt_out(self.words)))
        spelt = spelt_out_variables(overlaid(os.environ, self.variables))
        self.variables |= {name: Word(value) for name, value in spelt.items()}
        check_numbers(self.words, overlaid(os.environ, self.variables))

    def _variables_of(self, launch: Launch) -> dict[str, Word | None]:
        """The libraries that a launcher names are those of its own build."""
        variables: dict[str, Word | None] = {}
        for name, value in launch.variables.items():
            if launch.name and name == _KEY_VARIABLE:
                value.needed(name)
            if self.bin_dir or name not in _CHOOSE_LIBRARIES:
                variables[name] = value
        return variables

    def _plan(self, pasted: Pasted, line: CommandLine, depth_text: str | None) -> None:
        rig = self._rig(pasted).named_as_in(line)
        self.cards = () if self.bin_dir or rig.hides_cards else rig.cards
        self._take(pasted, line, rig)
        for note in dict.fromkeys([*pasted.launch.notes, *line.notes]):
            self.say(note)
        if not (rig.has_card or self.bin_dir) and (why := why_no_card()):
            self.say(why)
        if left_out := rig.leaves_out(line.words):
            self.say(f"Your build has no {', '.join(left_out)}, so it starts without.")
        decision = self._decision(rig, line, parse_depth(depth_text))
        self._take(pasted, line.without(*decision.replaced).plus(*decision.added), rig)
        if decision.login_file and not line.has("-hft"):
            login = Path(decision.login_file)
            token = replace(Sh.first_line_of(login), value=read_text(login).strip())
            self.variables["HF_TOKEN"] = Word(token)
        for each in decision.lines:
            self.say(each)

    def _read(self, pasted: Pasted, replacing: Sequence[str]) -> CommandLine:
        """The line, with its files named as llama-server takes them."""
        launch, line = pasted.launch, with_addresses(pasted.line)
        for flag in ("-m", "-md") if not line.has("-hf", "-hfd", "-mu") else ():
            # A path that the server can open stays as typed, since it is the model's ID in the API.
            if (text := line.value(flag)) and not _is_first_file(text):
                with suppress(BadInputError):  # planning says why
                    line = line.with_(flag, str(find_model(text, vocabulary=True)))
        if builtin_name(pasted.line.value("-m") or "") and line != pasted.line:
            self.say("Warning: a built-in model has no weights, so its replies mean nothing.")
        if launch.mounts is not None and not CommandLine.parse(replacing).has("--host"):
            line = line.without("--host")  # only the container's published ports let it out
            self.say("It runs outside its container, and so without the container's --host.")
        self._take(pasted, line, Rig())
        # These are flags now. The server would add some up, and misread 60k.
        restated = variables_of((*MEMORY_FLAGS, *MODEL_SOURCE_FLAGS))
        restated |= set(filter(becomes_a_flag, launch.variables))
        withheld = {name for name, value in pasted.variables.items() if value is None}
        self.variables |= dict.fromkeys(sorted(restated | withheld))
        self._is_read = True
        self._settle_numbers()
        return line

    def _take(self, pasted: Pasted, line: CommandLine, rig: Rig) -> None:
        """Make `line` the command."""
        launch, words = pasted.launch, []
        key = launch.variables.get(_KEY_VARIABLE)
        for option, (flag, *values) in split(rig.spelt(line.words)):
            restored = [pasted.restored(option, value) for value in values]
            if option and option.is_any(["--api-key"]) and restored == [key]:
                continue  # it stays a variable, which no other user can see
            if launch.name:
                for value in restored:
                    value.needed(flag)
            if launch.folder and option and option.is_any(PATH_FLAGS):
                restored = [w if w.references else Word(launch.path_here(w)) for w in restored]
            words += [Word(flag), *restored]
        self.words = words

    def _rig(self, pasted: Pasted) -> Rig:
        """Where there is a real card, --gpu only says which it is."""
        machine = self.machine
        rig = Rig.of(machine if machine.vram else replace(machine, gpu=None), pasted.variables)
        if machine.gpu and not machine.vram:
            rig = replace(rig, stated=machine) if rig.devices else Rig.of(machine, pasted.variables)
        return rig.limited_to(str(min(_ram_limits_bytes(), default="")))

    def _decision(self, rig: Rig, line: CommandLine, depth: int | None) -> Decision:
        path = entry_path(rig, line, depth)
        if decision := recall(path, rig, downloads_bytes(rig, line)):
            return decision
        from fitcheck.commands.serve.decider import decide  # a remembered start does without

        decision = decide(rig, line, depth)
        try:
            remember(path, rig, decision)
        except OSError as error:
            self.say(f"The next start will plan again, as {path.parent}: {error.strerror}.")
        return decision


def _only_prints(words: Sequence[str]) -> bool:
    return any(option and option.is_any(PRINTING_FLAGS) for option, _ in split(words))


def _is_first_file(text: str) -> bool:
    return os.path.isfile(text) and shard_names(text)[0] == text  # noqa: PTH113 - pathlib can raise


def _ram_limits_bytes() -> Iterator[int]:
    """Of the service or the container that this process is in, and of those around it."""
    with suppress(OSError):
        group = Path(read_text(Path("/proc/self/cgroup")).rpartition("::/")[2].strip())
        for each in (group, *group.parents):
            with suppress(OSError, ValueError):  # it says `max` where there is none
                yield int(read_text(_CGROUPS / each / "memory.max"))


def _for_sh(word: Word) -> Word:
    spelt = word.in_syntax(Sh.syntax, Sh.spelling)
    return Word(str(word)) if spelt is None or word.missing else spelt
