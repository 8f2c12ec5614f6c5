"""Finds the starts of llama-server in a script or a command, on every way through it."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise, takewhile
from pathlib import Path

from fitcheck.base.errors import BadInputError
from fitcheck.flags.table import INERT_FLAGS, PRINTING_FLAGS, server_options, spellings_of
from fitcheck.formats import docker, koboldcpp
from fitcheck.formats.cmd import Cmd
from fitcheck.formats.documents import MAX_FILE_BYTES, from_windows, read_beside
from fitcheck.formats.launch import Launch, named, sharing
from fitcheck.formats.powershell import PowerShell
from fitcheck.formats.script import Command, DryRun, Script, Site, until
from fitcheck.formats.sh import Sh
from fitcheck.formats.words import ASSIGNMENT, NAME, Reference, Word, assigned

SHELLS: dict[str, type[Script]] = {
    ".sh": Sh,
    ".bash": Sh,
    ".bat": Cmd,
    ".cmd": Cmd,
    ".ps1": PowerShell,
}

_SERVER = re.compile(r"(?i)(ik[-_])?llama-server([-_][\w-]*)?|.*llama-server[\w-]*\.exe")
_OTHER_TOOL = re.compile(r"llama-(cli|bench|completion)(\.exe)?")
_KOBOLDCPP = re.compile(r"(?i)koboldcpp[\w-]*(\.py|\.exe|\.sh)?")
_OF_THE_SHELL = ("$", "env", "exec", "command", "call", "cmd")
_WRAPPERS = (
    *("sudo", "nohup", "time", "nice", "ionice", "taskset", "numactl", "prime-run", "start"),
    *("setsid", "stdbuf", "chrt", "timeout", "screen", "caffeinate", "systemd-inhibit", "wsl"),
    *("tmux", "systemd-run", "runuser", "doas", "gosu", "tini", "flock", "prlimit"),
    *("toolbox", "distrobox", "distrobox-enter", "conda", "uv", "pixi", "nix"),
)
_INTERPRETERS = re.compile(r"python[\d.]*|(ba|z|da)?sh|pwsh|powershell|env|cmd")
_DETACHING = ("tmux", "screen", "systemd-run", "setsid")
# Not a command that only looks, or that ends another program, or whatever holds some port.
_ENDS_SERVERS = re.compile(
    r"(?i)wait$|(sudo )?(wait|p?kill|killall|taskkill|stop-process|wait-process)(?! -[0n]\b)\b.*"
    r"(\$!| %\d|jobs -p| -id |llama[\w-]*(\.exe|\*)?($| [-/]\w+$))"
)
_RESETS_VARIABLES = re.compile(r"\benv (-i|-)(?!\S)|\bsudo(?!\S)(?!.* (-\w*E|--preserve-env))")
_SYSTEMDS_LIMIT = re.compile(r"Memory(?:Max|High|Limit)=(\S+)")
_NAMES_A_MODEL = ("-m", "--model", "-hf", "--hf-repo", "--models-preset")
_READ_BY_LLAMA_CPP = re.compile("^(LLAMA_ARG|LLAMA_API|GGML|LD)_|_DEVICES$|^HF_TOKEN$")
_PLANS_ITSELF = (
    "it starts `fitcheck serve`, which plans by itself; add --dry-run to that command to see "
    "what it runs, or give its model and flags to this one"
)
_MAX_WRAPPING_WORDS = 64
_MAX_SHELLS = 4  # inside one another
_MAX_WAYS = 64  # that are tried in search of a start, and again behind each unknown condition

Gist = tuple[tuple[str, ...], ...]  # a launch's model, then all else that bears on its memory
Finder = Callable[[DryRun], list[Launch]]


def in_script(text: str, shell: type[Script], path: Path, start: DryRun) -> list[Launch]:
    """As it runs with no arguments. If it then starts nothing, as it runs with some argument."""

    def given(*arguments: Word) -> list[Launch]:
        caller = Command([Word(str(path)), *arguments], folder=str(path.parent))
        return on_every_way(lambda run: in_text(text, shell, caller, run, path), start)

    note = "With no arguments this script starts no server, so it is planned as with one."
    return given() or [
        replace(each, notes=[*each.notes, note])
        for each in given(Word(Reference("1", '"$1"', "sh")))
    ]


def on_every_way(find: Finder, start: DryRun) -> list[Launch]:
    """The launches of the first way that has any. Others may add models, or doubts."""

    def ways(
        choices: Mapping[Site, bool], doubts_presumed: bool
    ) -> Iterator[tuple[DryRun, list[Launch]]]:
        run = DryRun(start.environment, start.budget, start.root, choices)
        yield run, find(run)
        new = [(site, taken) for site, taken in run.decisions.items() if site not in choices]
        for index, (site, taken) in reversed(list(enumerate(new))):
            if doubts_presumed or site not in run.presumed:
                yield from ways({**choices, **dict(new[:index]), site: not taken}, doubts_presumed)

    first = next((way for way in islice(ways({}, True), _MAX_WAYS) if way[1]), None)
    if not first:
        return []
    run, launches = first
    own = {_gist(launch): launch for launch in launches}
    added: dict[Gist, Launch] = {}
    guessed: dict[str, None] = {}
    doubts: dict[Gist, dict[str, str]] = defaultdict(dict)
    for site, taken in run.decisions.items():
        others = () if site in run.presumed else ways({**run.decisions, site: not taken}, False)
        for _, found in islice(others, _MAX_WAYS):
            theirs = {_gist(launch): launch for launch in found}
            for gist in (each for each in theirs if each in own):
                if own[gist].words != theirs[gist].words:
                    guessed[site[0] or "the command"] = None
            for gist in (each for each in theirs if each not in own):
                rivals = [
                    key
                    for key in own.keys() - theirs.keys()
                    if own[key].where == theirs[gist].where or key[0] == gist[0]
                ]
                for key in rivals:
                    doubts[key] |= {words[0]: site[0] for words in {*key[1:]} ^ {*gist[1:]}}
                if not rivals:
                    added[gist] = theirs[gist]
    notes = [
        f"The condition in {site[0] or 'the command'} would stop it here, "
        "and is planned as if it did not."
        for site, presumed in run.presumed.items()
        if run.decisions[site] != presumed
    ]
    notes += [
        f"The condition in {where} cannot be known here. It changes no memory, but check the "
        "flags that it sets in the commands here."
        for where in guessed
    ]
    return [
        replace(each, notes=[*each.notes, *notes], doubts=doubts[_gist(each)])
        for each in (*launches, *added.values())
    ]


def _gist(launch: Launch) -> Gist:
    inert = spellings_of((*INERT_FLAGS, "-t"))
    flags = (tuple(words) for _, words in launch.arguments() if words[0] not in inert)
    variables = (e for e in launch.variables.items() if re.search("^LLAMA_ARG|_DEVICES$", e[0]))
    return (launch.value("-m") or launch.value("-hf") or "",), *flags, *variables


def commands_in(
    text: str, shell: type[Script], caller: Command, run: DryRun, path: Path | None = None
) -> list[Command]:
    script = shell(run, caller, path)
    try:
        with until("exit", "return", "break", "continue"):
            script.follow(text)
    except RecursionError:
        raise BadInputError("its brackets, functions or files nest too deeply") from None
    return script.commands


def in_text(
    text: str,
    shell: type[Script],
    caller: Command,
    run: DryRun,
    path: Path | None = None,
    depth: int = 0,
) -> list[Launch]:
    found: dict[Gist, Launch] = {}
    running: list[Gist] = []
    together: list[set[Gist]] = []
    commands = commands_in(text, shell, caller, run, path) if depth <= _MAX_SHELLS else []
    for command in commands:
        if _ENDS_SERVERS.match(" ".join(command.words)[:256]):
            running = []
        for launch in in_command(command, run, depth):
            # A loop that restarts a server starts one model.
            key = (launch.where, launch.value("--port") or ""), *_gist(launch)
            found[key] = replace(launch, shell=shell) if launch.shell is Sh else launch
            together.append({*running, key})
            running += [key] if launch.is_background else []
    if problem := next((each.problem for each in commands if each.problem and not found), None):
        raise BadInputError(problem)
    if depth or not run.root:
        return list(found.values())
    launches = dict(zip(found, named(found.values()), strict=True))
    return sharing(launches.values(), ({launches[key].name for key in keys} for keys in together))


def in_command(command: Command, run: DryRun, depth: int = 0) -> list[Launch]:
    """Nothing for any other command. A pasted one of llama.cpp's other tools is refused."""
    words = list(_spread(command))
    n_front = len(list(takewhile(lambda w: w in _OF_THE_SHELL or ASSIGNMENT.match(w), words)))
    first = "".join(map(_name, words[n_front:][:1]))
    is_wrapped = (
        first in _WRAPPERS or _INTERPRETERS.fullmatch(first) or {"env", "cmd"} & {*words[:n_front]}
    )
    for index in range(len(words))[n_front:][: _MAX_WRAPPING_WORDS if is_wrapped else 1]:
        inner = _behind(words[:index], replace(command, words=words[index:]), run)
        is_named = index > n_front and not _is_started(words, index)
        if (found := _started_by(inner, run, depth, words[:index], is_named)) is not None:
            is_background = command.is_background or first in _DETACHING
            wrappers = [str(word) for word in words[:index] if _name(word) in _WRAPPERS]
            limit = _SYSTEMDS_LIMIT.search(" ".join(words[:index]))
            return [
                replace(
                    each,
                    ram_limit=each.ram_limit or (Word(limit[1]) if limit else None),
                    is_background=is_background or each.is_background,
                    wrappers=[*wrappers, *each.wrappers],
                    notes=[*command.notes, *each.notes],
                    problem=command.problem or each.problem,
                )
                for each in found
            ]
        if words[index].startswith("--") and words[index] in server_options():
            break
    return []


def without_a_shell(command: Command, run: DryRun) -> list[Launch]:
    """As llama-swap and systemd start a program."""
    found = on_every_way(partial(in_command, command), run)
    if found and (variable := ASSIGNMENT.match(command.words[0])):
        raise BadInputError(
            f"no shell runs its command, so {variable[0]} is taken for the program; "
            "move it to the entry's variables"
        )
    return found


def _behind(front: list[Word], command: Command, run: DryRun) -> Command:
    """With the variables that the words in front of it pass on, set and take away."""
    text, variables = " ".join(front), command.variables
    gone = set(re.findall(rf"(?<!\S)(?:-u ?|--unset[= ])({NAME})", text.partition("env ")[2]))
    if reset := _RESETS_VARIABLES.search(text):
        gone |= {*run.environment, *variables}
        front = front[text.count(" ", 0, reset.start()) :]
    own = {n: value for n, value in assigned(front).items() if not n.startswith("Memory")}
    kept = {name: value for name, value in variables.items() if name not in gone}
    return replace(command, variables=kept | own, unset=command.unset | gone)


def _started_by(
    command: Command, run: DryRun, depth: int, front: list[Word], is_named: bool
) -> list[Launch] | None:
    """None if its first word is no program that we know."""
    (word, *rest), name = command.words, _name(command.words[0])
    if inner := _inner_script(word, rest, front):
        shell, text, *_ = inner
        caller = replace(command, words=rest[2:])
        return in_text(run.stencil.text(text), shell, caller, run, None, depth + 1)
    if name in ("docker", "podman"):
        return _in_docker(command, run, depth)
    if _KOBOLDCPP.fullmatch(name):
        return [_launch(command, koboldcpp.from_flags(rest, command.folder), run)]
    path = Path(command.folder or "", from_windows(word))
    if its_shell := _shell_of_file(path, is_named_by_path="/" in word and not is_server(word)):
        script = read_beside(path)
        if not re.search("(?i)llama|kobold|fitcheck", script):
            return []
        return in_text(script, its_shell, command, run, path.absolute(), depth + 1)
    if _OTHER_TOOL.fullmatch(name) and not run.root:
        raise BadInputError(f"{name}: fitcheck reads only llama-server's command lines")
    if name == "fitcheck" and rest[:1] == ["serve"] and run.root:
        return [_launch(command, Launch(rest[1:], (word, rest[0]), problem=_PLANS_ITSELF), run)]
    if name == "llama" and rest[:1] in (["serve"], ["server"]):
        return [_launch(command, Launch(rest[1:], (word, rest[0])), run)]
    if (is_server(word) and not is_named) or _is_unnamed_server(word, rest):
        only_prints = run.root and set(rest) & spellings_of(PRINTING_FLAGS)
        return [] if only_prints else [_launch(command, Launch(rest, (word,)), run)]
    return None


def _shell_of_file(path: Path, *, is_named_by_path: bool) -> type[Script] | None:
    if not os.path.isfile(path):  # noqa: PTH113 - pathlib can raise
        return None
    with suppress(OSError):
        if is_named_by_path and not path.suffix and path.stat().st_size <= MAX_FILE_BYTES:
            is_sh = re.match(rb"#!.*\b(ba|da|z)?sh\b", content := path.read_bytes())
            return Sh if is_sh and b"llama" in content else None
    return SHELLS.get(path.suffix.lower())


def _launch(command: Command, launch: Launch, run: DryRun) -> Launch:
    # A variable that the script reads is its own, unless llama.cpp reads it too.
    variables = {
        name: value
        for name, value in command.variables.items()
        if name not in command.used or _READ_BY_LLAMA_CPP.search(name)
    }
    launch = replace(launch, variables=variables, unset=command.unset)
    launch = replace(launch, folder=command.folder, where=command.where)

    def is_empty(word: Word) -> bool:
        """In a pasted command, it may be a variable that the user's shell does not export."""
        is_dropped = bool(word.references) and word.value == "" and not word.is_quoted
        return is_dropped and bool(run.root or not word.missing)

    empty = {id(word) for option, (word, *_) in launch.arguments() if not option and is_empty(word)}
    return replace(launch, words=[word for word in launch.words if id(word) not in empty])


def _inner_script(
    word: Word, rest: list[Word], front: list[Word]
) -> tuple[type[Script], Word] | None:
    """What `sh -c`, `cmd /c` or tmux runs."""
    is_sh = _name(word) in ("sh", "bash", "zsh", "dash")
    if is_sh and rest[1:] and re.fullmatch(r"-\w*c", rest[0]):
        return Sh, rest[1]
    if word.lower() in ("/c", "/k", "-command") and len(rest) == 1:
        return PowerShell if word.startswith("-") else Cmd, rest[0]
    return (Sh, word) if "tmux" in front and re.search(r"\s--?[a-z]", word) else None


def _in_docker(command: Command, run: DryRun, depth: int) -> list[Launch]:
    words = list(command.words)
    if "run" not in words[1:3]:
        return []
    container = docker.read_run(words[words.index(Word("run")) + 1 :], command, run.environment)
    if not (container.runs_server or run.root):
        raise BadInputError(
            "docker: this image is not llama.cpp's by its name. Paste llama-server's own flags, "
            "which follow the image's name, with the files' paths outside the container"
        )
    return in_container(container, command, run, depth)


def in_container(
    container: docker.Container, caller: Command, run: DryRun, depth: int = 0
) -> list[Launch]:
    if not container.runs_server:
        return []
    words = list(_spread(Command(container.words)))
    command = Command(words, container.variables, caller.folder, caller.where)
    outside = container.around(Launch(folder=caller.folder))
    if words and not words[0].startswith("-") and words[0].value:
        command.words = [
            Word(outside.path_here(w)) if w.endswith(".sh") and " " not in w else w for w in words
        ]
        if found := in_command(command, replace(run, environment={}), depth + 1):
            container.check_program()
    else:  # the image that holds every tool takes --server first
        is_named = re.match(r"--server|-s -", " ".join(words[:2]))
        found = [_launch(command, Launch(words[1:] if is_named else words), run)]
    return [replace(container.around(each), folder=caller.folder) for each in found]


def _spread(command: Command) -> Iterator[Word]:
    """An unquoted variable from outside may hold several flags."""
    for word in command.words:
        is_lone = len(word.parts) == len(word.references) == 1
        pieces = []
        if is_lone and not (word.missing or word.is_quoted) and re.search(r"(^|\s)--?[a-z]", word):
            with suppress(ValueError):
                pieces = command.split(word)
        yield from [Word(Reference(value=piece)) for piece in pieces] if pieces[1:] else [word]


def _name(word: str) -> str:
    return re.split(r"[\\/]|[%}](?=llama)", word)[-1].lower().removesuffix(".exe")


def is_server(word: Word) -> bool:
    name = _name(word) + (".exe" if word.lower().endswith(".exe") else "")
    return bool(_SERVER.fullmatch(name)) and not ASSIGNMENT.match(word)


def _is_started(words: list[Word], index: int) -> bool:
    """Not only named, as in `sudo pkill llama-server` or the title that `start` takes."""
    if following := words[index + 1 : index + 2]:
        return bool(re.match(r"-|.*\.gguf$", following[0]) or following[0].missing)
    return words[index - 1] in _WRAPPERS or bool(ASSIGNMENT.match(words[index - 1]))


def _is_unnamed_server(word: Word, rest: list[Word]) -> bool:
    """A program in a variable that is not set here, or an old build's `server`."""
    is_variable = word.missing and isinstance(word.parts[-1], Reference)
    if not ((is_variable or _name(word) == "server") and rest and rest[0] in server_options()):
        return False
    return any(
        flag in _NAMES_A_MODEL and not re.fullmatch(r"[\w.]+(?<!gguf)", value)  # python -m pip
        for flag, value in pairwise(rest)
    )
