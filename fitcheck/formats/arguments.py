"""The launch in our own arguments: pasted in one pair of quotes, or split by the user's shell."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from fitcheck.base.errors import BadInputError, naming
from fitcheck.flags.command_line import without_continuations
from fitcheck.flags.table import LOCAL_FILE_FLAGS, SERVING_FLAGS, server_options
from fitcheck.formats import starts
from fitcheck.formats.cmd import Cmd
from fitcheck.formats.documents import Budget, plain
from fitcheck.formats.launch import Launch
from fitcheck.formats.powershell import PowerShell
from fitcheck.formats.script import Command, DryRun, Script
from fitcheck.formats.sh import Sh
from fitcheck.formats.words import ASSIGNMENT, Reference, Word, assigned

_SERVER = re.compile(r"llama-server\S*\s|\s\S{0,4096}?llama-server|llama(\.exe)? serve\b")
# Prompts, after the name of any Python environment, and Markdown's fences.
_PROMPT = re.compile(
    r"(?m)^(\([\w.-]++\) )?(PS [^>\n]*+> |[A-Z]:\\[^>\n\"]*+>(?=\S| \S*llama)|\S+@\S+[$#] |>> "
    r"|(\S+@\S++ \S++ )?[%$\u276f] |\[\S+@[^\]\n]++\][$#] |```\w*+[ \t]*+$)"
)
_VARIABLE = re.compile(r"\$(\{[A-Z_][A-Z\d_]*\}|[A-Z_][A-Z\d_]*)(?=/|$)")
# A continuation stands alone. Those of cmd and PowerShell also stick to a flag or a number.
_CONTINUED = re.compile(r"(-?[\d.]+|--?[a-z][a-z-]*)?[\^`]|\s*\\\s*")
_LOST_BACKSLASHES = re.compile(r"[^\\/]+llama-server\.exe")

_NOT_CODE = re.compile(r"""'[^']*+'|("[^"]*+")|(?<!\S)#.*""")
_OF_POWERSHELL = re.compile(r"(?im)`[ \t]*+$|\s`\s++-|\s--%\s|^[ \t]*+(?:& |\$\w++[ \t]*+=)")
_OF_CMD = re.compile(
    r"(?im)\^[ \t]*+$|\^\s++-|%[a-z_]\w++%|^[ \t@]*+(?:start\s|set \"?\w++=|echo off)"
)
_WINDOWS_PATH = re.compile(
    r"(?i)\\llama[\w-]*+(?:\.exe)?(?!\S*\.gguf)|\\\w[\w.+-]*\.gguf|\b[a-z]:\\"
    r"|\w\\[a-z\d]"  # sh has no reason to escape a letter
)


def shell_of(text: str) -> type[Script]:
    """The shell that a command was written for, by what stands outside its quotes."""
    unquoted = _NOT_CODE.sub("''", text)
    expanding = _NOT_CODE.sub(lambda found: found[1] or "''", text)
    if _OF_POWERSHELL.search(unquoted) or re.search(r"(?i)\$\{?env:", expanding):
        return PowerShell
    if _OF_CMD.search(unquoted) or re.search(r'(?im)^[ \t]*+set "\w++=', expanding):
        return Cmd
    # Under sh, a program of Windows has a path in front.
    is_escaped_exe = re.match(r"\s*+[\w-]++\.exe\s", text) and re.search(r"\\\S", unquoted)
    if _WINDOWS_PATH.search(unquoted) or is_escaped_exe or re.match(r'\s*+"[^"]*\\llama', text):
        has_its_quotes = re.search(r"\s'|\s\$\w", re.sub(r'"[^"]*+"', '""', expanding))
        has_its_path = text.lstrip().startswith(".\\") and '"{\\"' not in text  # cmd's JSON
        return PowerShell if has_its_quotes or has_its_path else Cmd
    return Sh


def launch_in(words: Sequence[str], environment: Mapping[str, str]) -> Launch:
    """A whole command may come in one pair of quotes. So may a file whose name has spaces."""
    if any("\0" in word for word in words):
        raise BadInputError("an argument holds a NUL character")
    first, rest, run = "".join(words[:1]), list(map(Word, words[1:])), DryRun(environment, Budget())
    has_flags = re.search(r"\s--?[a-z]", first) and not (ASSIGNMENT.match(first) and rest)
    if _is_file(first) or not (has_flags or _SERVER.search(first)):
        return _from_words([*map(Word, without_continuations(words, _CONTINUED))], run)
    with naming("the pasted command"):
        launch, *others = _from_text(_PROMPT.sub("", plain(first)), run)
    notes = ["Only the first of these commands is read; `plan --from` takes a whole script."]
    notes = [*launch.notes, *(notes if others else ())]
    return replace(launch, words=[*launch.words, *rest], notes=notes)


def _from_text(text: str, run: DryRun) -> list[Launch]:
    shell = shell_of(text)
    text = _mended(re.sub(r"\A\s*(?=-)", "llama-server ", text), shell)
    if found := starts.on_every_way(lambda way: starts.in_text(text, shell, Command([]), way), run):
        return found
    words = [*starts.commands_in(text, shell, Command([]), run), Command([])][0].words
    if words and re.fullmatch(r"[a-z]+:?", words[0]) and any(map(starts.is_server, words[1:])):
        raise BadInputError(f"{words[0]} is not followed; paste it from llama-server on")
    return [replace(_bare(words), shell=shell)]


def _mended(text: str, shell: type[Script]) -> str:
    """On its way from a page, a command loses continuations, or gains spaces after them."""
    sign = re.escape(shell.continuation)
    quoted = r'"[^"\n]*+"' if shell is Cmd else rf"""'[^']*+'|"(?:{sign}.|[^"])*+\""""
    comment = r"(?<![^\n])[ \t@]*+(?i:rem\b|::).*" if shell is Cmd else r"(?<!\S)#.*"
    joint = rf"(?:{sign}(?=\s)|{comment}|\s)++"
    pieces = re.compile(
        rf"(?P<quoted>{quoted}|{sign}\S)|(?P<joint>{joint})(?P<flag>(?=--?[a-zA-Z]|\Z))?"
        r"""|(?P<pattern>(?<!\S)[^\s'"$]*?[|(][^\s'"$]*?=(?:CPU|CUDA\d)(?!\S))"""
    )

    def mend(found: re.Match[str]) -> str:
        if found["pattern"]:  # of -ot, without its quotes
            return re.sub(rf"(?<!{sign})[|()]", lambda bare: shell.continuation + bare[0], found[0])
        if (found["joint"] and "\n" in found[0]) or found["flag"] is not None:
            option = server_options().get("".join(text[: found.start()][-99:].split()[-1:]))
            goes_on = found["flag"] is not None or (
                option
                and option.n_values
                and "llama" in text[: found.start()].rpartition("\n\n")[2]
            )
            return " " if goes_on or re.match(rf"[ \t]*{sign}", found[0]) else "\n"
        return found[0]

    return pieces.sub(mend, text)


def _from_words(words: list[Word], run: DryRun) -> Launch:
    found = starts.on_every_way(lambda way: starts.in_command(Command(words), way), run)
    launch = found[0] if found else _bare(words)
    model = launch.value("-m") or ""
    is_lost = model.endswith(".gguf") and not _is_file(model)
    if is_lost and _LOST_BACKSLASHES.fullmatch(launch.server[0]):
        raise BadInputError(
            f"{model}: your shell seems to have taken the backslashes out of the paths; "
            "put the whole command in single quotes"
        )
    launch = replace(launch, words=list(_with_variables(launch, run.environment)))
    return replace(launch, shell=Cmd) if "\\" in launch.server[0] else launch


def _bare(words: Sequence[Word]) -> Launch:
    """Flags without their program, after any variables."""
    front = list(takewhile(lambda w: w in ("$", "env") or re.match(r"[A-Z_][A-Z\d_]*=", w), words))
    return Launch(words[len(front) :], variables=assigned(front))


def _with_variables(launch: Launch, environment: Mapping[str, str]) -> Iterator[Word]:
    """A port, a key or a path that was quoted to keep it from the shell is a variable still."""
    for option, words in launch.arguments():
        is_served = option and option.is_any([*SERVING_FLAGS, *LOCAL_FILE_FLAGS, "-hft"])
        if is_served and not words[-1].references and (found := _VARIABLE.match(words[-1])):
            value = environment.get(name := found[1].strip("{}"))
            reference = Reference(name, found[0], "sh", value, is_unset=value is None)
            words[-1] = Word(reference, words[-1][found.end() :])
        yield from words


def _is_file(word: str) -> bool:
    return os.path.isfile(os.path.expanduser(word))  # noqa: PTH111, PTH113
