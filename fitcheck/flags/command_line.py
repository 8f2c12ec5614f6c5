"""A llama-server command line, split by llama.cpp's own table of options."""

import difflib
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import PurePath
from typing import Self

from fitcheck.base.errors import BadInputError
from fitcheck.base.typed import check_value, fault_in
from fitcheck.base.units import is_size_unit
from fitcheck.engine.results import Option
from fitcheck.flags.numbers import UNFILLED, check_read_rightly, spell_out
from fitcheck.flags.table import (
    BACKENDS,
    DEVICE_FLAGS,
    FREE_TEXT_FLAGS,
    INERT_FLAGS,
    LOG_FLAGS,
    MIB_FLAGS,
    MODEL_FLAGS,
    OFF,
    PRINTING_FLAGS,
    RETIRED_LOAD_MODES,
    RETIRED_OPTIONS,
    RETIRED_SWITCHES,
    SCALED_FLAGS,
    SECRET_FLAGS,
    SPECULATION_FLAGS,
    TEXT_FLAGS,
    server_options,
)

_CARD_NAME = re.compile(rf"(?<![^=,])({'|'.join(BACKENDS)}|SIM)(\d\d?)(?=,|$)")
_BACKSLASH = re.compile(r"\s*()\\\s*")
_CONTINUATIONS = ("\\", "^", "`")  # of sh, cmd and PowerShell
_MAX_PATTERN_DEPTH = 64
_LONG_SPELLINGS = {"-dio": "--direct-io", "-ndio": "--no-direct-io"}
# llama.cpp knows these only to refuse them. Each now has a flag for each kind of speculation.
_DRAFT_BOUNDS = {"--draft-max": "n-max", "--draft-min": "n-min"}
# What `spelt_out` knows of llama-server's options where no worker can tell it.
_SIZE_OPTIONS = (
    Option(["-c", "--ctx-size"], [], ["LLAMA_ARG_CTX_SIZE"], n_values=1, is_integer=True),
    Option(["-fitc", "--fit-ctx"], [], ["LLAMA_ARG_FIT_CTX"], n_values=1, is_integer=True),
    Option(["-b", "--batch-size"], [], ["LLAMA_ARG_BATCH"], n_values=1, is_integer=True),
    Option(["-ub", "--ubatch-size"], [], ["LLAMA_ARG_UBATCH"], n_values=1, is_integer=True),
    Option(["-cram", "--cache-ram"], [], ["LLAMA_ARG_CACHE_RAM"], n_values=1, is_integer=True),
    Option(["-fitt", "--fit-target"], [], ["LLAMA_ARG_FIT_TARGET"], n_values=1, is_integer=False),
)


@dataclass(frozen=True)
class Argument:
    option: Option
    flag: str  # as it was spelt
    values: tuple[str, ...]

    def is_any(self, flags: Iterable[str]) -> bool:
        return self.option.is_any(flags)

    @property
    def words(self) -> list[str]:
        return [self.flag, *self.values]


@dataclass(frozen=True)
class CommandLine:
    """Its methods take any spelling of a flag and act on all spellings.

    A printed command has only `arguments`. Questions such as `value` count what it inherits too.
    """

    arguments: tuple[Argument, ...]
    notes: tuple[str, ...] = ()  # on how it was read
    from_config: tuple[Argument, ...] = field(default=(), repr=False)  # either may hold a key
    from_variables: tuple[Argument, ...] = field(default=(), repr=False)

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        """A word that belongs to no flag is the model. Suffixes such as 64k are spelt out."""
        pending = deque(without_continuations(words, _BACKSLASH))
        if pending and PurePath(pending[0]).name in ("llama-server", "llama-server.exe"):
            pending.popleft()
        _check_typed(pending)
        arguments: list[Argument] = []
        retired: list[str] = []
        strays: dict[str, str] = {}  # each with how a message may name it
        notes = []
        while pending:
            word = _with_hyphens(pending[0])
            if word in RETIRED_SWITCHES:
                pending.popleft()
                retired.append(word)
                continue
            if word in RETIRED_OPTIONS and len(pending) > 1 and not _is_flag(pending[1]):
                notes.append(_retirement(f"{pending.popleft()} {pending.popleft()}", []))
                continue
            if word in ("-fa", "--flash-attn") and (len(pending) == 1 or _is_flag(pending[1])):
                pending.insert(1, "on")
                notes.append(_retirement(f"a bare {word}", [word, "on"]))
            if not word.startswith("-"):
                strays[word] = _stray(word, arguments[-1:])
                pending.appendleft("-m")
            arguments.append(_take_argument(server_options(), pending))
            if arguments[-1].is_any(PRINTING_FLAGS):
                raise BadInputError(
                    f"{word} loads no model; try `fitcheck exec llama-server {word}`"
                )
        if retired:
            mode = _load_mode(retired)
            notes.append(_retirement(" ".join(retired), mode))
            arguments += [_take_argument(server_options(), deque(mode))] if mode else []
        for index, argument in enumerate(arguments):
            if flag := _draft_bound(argument, arguments):
                arguments[index] = replace(argument, option=server_options()[flag], flag=flag)
                notes.append(_retirement(argument.flag, [flag]))
        _check_one_model(arguments, strays)
        return cls(tuple(arguments), tuple(dict.fromkeys(notes)))

    @property
    def words(self) -> list[str]:
        return [word for a in self.arguments for word in a.words]

    @property
    def inherited(self) -> tuple[Argument, ...]:
        return self.from_config + self.from_variables

    @property
    def for_engine(self) -> list[str]:
        """The words for a test load, without those that could only stop it or touch a file.

        The engine reads config.ini itself.
        """
        line = CommandLine(self.from_variables + self.arguments).without(*INERT_FLAGS, *LOG_FLAGS)
        return (line.without("-t") if UNFILLED.search(line.value("-t") or "") else line).words

    def has(self, *flags: str) -> bool:
        return bool(self._in_force(flags))

    def includes(self, words: Sequence[str]) -> bool:
        """Whether it has each of these flags, with these values."""
        return all(
            self.has(each.flag) and self.values(each.flag) == list(each.values)
            for each in self.parse(words).arguments
        )

    def values(self, flag: str) -> list[str]:
        return [value for a in self._in_force([flag]) for value in a.values]

    def value(self, flag: str) -> str | None:
        """The value that counts, which is the last."""
        return next(reversed(self.values(flag)), None)

    def is_off(self, flag: str) -> bool:
        """Whether the last word on a switch was a no, as in -nkvo or -fit off."""
        last = self._in_force([flag])[-1:]
        return any(a.flag in a.option.negations or (*a.values, "")[0] in OFF for a in last)

    def is_on(self, flag: str) -> bool:
        return self.has(flag) and not self.is_off(flag)

    def _in_force(self, flags: Sequence[str]) -> list[Argument]:
        return [argument for argument in self.inherited + self.arguments if argument.is_any(flags)]

    @property
    def speculation_types(self) -> set[str]:
        return set(",".join(self.values("--spec-type")).split(",")) - {"", "none"}

    @property
    def speculates(self) -> bool:
        others = [flag for flag in SPECULATION_FLAGS if flag != "--spec-type"]
        return bool(self.speculation_types) or self.has(*others)

    @property
    def writes_text(self) -> bool:
        return not (self.is_on("--embedding") or self.is_on("--rerank"))

    @property
    def last_card(self) -> tuple[str, int] | None:
        """The backend and the number of the last card that a flag names, such as CUDA and 1."""
        values = ",".join(value for flag in DEVICE_FLAGS for value in self.values(flag))
        cards = [(backend, int(number)) for backend, number in _CARD_NAME.findall(values)]
        return max(cards, key=lambda card: card[1], default=None)

    def with_card_names(self, names: Mapping[str, str]) -> Self:
        def renamed(argument: Argument) -> Argument:
            if not argument.is_any(DEVICE_FLAGS):
                return argument
            value = _CARD_NAME.sub(lambda name: names.get(name[0], name[0]), argument.values[0])
            return replace(argument, values=(value,))

        return replace(self, arguments=tuple(map(renamed, self.arguments)))

    def only(self, *flags: str) -> Self:
        return type(self)(tuple(a for a in self.arguments if a.is_any(flags)))

    def without(self, *flags: str) -> Self:
        return replace(self, arguments=tuple(a for a in self.arguments if not a.is_any(flags)))

    def without_inherited(self, *flags: str) -> Self:
        return replace(
            self,
            from_config=CommandLine(self.from_config).without(*flags).arguments,
            from_variables=CommandLine(self.from_variables).without(*flags).arguments,
        )

    def plus(self, *words: str) -> Self:
        """These flags at the end, where they count over any that set the same options."""
        return replace(self, arguments=self.arguments + self.parse(words).arguments)

    def with_(self, *words: str) -> Self:
        """These flags in place of any that set the same options."""
        added = self.parse(words).arguments
        kept = self.without(*(argument.flag for argument in added)).arguments
        # The model reads best in front.
        ordered = sorted(kept + added, key=lambda argument: not argument.is_any(["-m"]))
        return replace(self, arguments=tuple(ordered))


def split(
    words: Sequence[str], options: Mapping[str, Option] | None = None
) -> Iterator[tuple[Option | None, list[str]]]:
    """Each flag with its values, and each other word alone. It refuses nothing."""
    pending = deque(words)
    while pending:
        word = pending.popleft()
        flag, equals, attached = word.partition("=")
        flag = _with_hyphens(flag)
        option = (options or server_options()).get(flag)
        if not (option and option.n_values):
            yield option, [word]
            continue
        if equals:
            pending.appendleft(attached)
        yield option, [flag, *(pending.popleft() for _ in range(option.n_values) if pending)]


def without_continuations(words: Sequence[str], continued: re.Pattern[str]) -> list[str]:
    """Pasted lines keep theirs. Of a word that is `continued`, only the first group stays."""
    kept: list[str] = []
    for index, word in enumerate(words):
        found = continued.fullmatch(word)
        if not found or _is_text_value(kept, word, words[index + 1 :]):
            kept.append(word)
        elif found[1]:
            kept.append(found[1])
    return kept


def _is_text_value(before: Sequence[str], word: str, after: Sequence[str]) -> bool:
    """Text may be any sign. A lone one is a continuation only if the real value follows it."""
    *_, (option, given) = (None, []), *split(before)
    if not (option and option.is_any([*FREE_TEXT_FLAGS, *SECRET_FLAGS]) and len(given) == 1):
        return False
    after = [each for each in after if each.strip() not in _CONTINUATIONS]
    if word.strip() not in _CONTINUATIONS or not after or _is_flag(after[0]):
        return True
    # The next word belongs to no flag then, so it has to be the model.
    return not any(
        other.is_any(MODEL_FLAGS) if other else not _is_flag(its[0])
        for other, its in split([*before, word, *after[1:]])
    )


def spelt_out(words: Sequence[str]) -> list[str]:
    """Words that `parse` may refuse, for llama-server to judge, with -m and 64k written out."""
    options = _known_options()
    pending, spelt, is_in_step = deque(words), list[str](), True
    while pending:
        is_model = is_in_step and not pending[0].startswith("-") and "-m" not in spelt
        rest = deque(pending)
        try:
            spelt += ["-m", rest.popleft()] if is_model else _take_argument(options, rest).words
            pending, is_in_step = rest, True
        except BadInputError:
            spelt.append(pending.popleft())
            is_in_step = False  # the next word may be this one's value
    return spelt


def spelt_out_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Those of llama-server's that hold a size such as 64k, written out."""
    spelt = {}
    for option, name in _options_set_by(variables):
        with suppress(BadInputError):
            spelt[name] = spell_out(option, name, variables[name])
    return {name: value for name, value in spelt.items() if value != variables[name]}


def check_numbers(words: Sequence[str], variables: Mapping[str, str]) -> None:
    """Refuse a start in which llama-server would take a number's first digits for all of it."""
    for option, (flag, *values) in split(words, _known_options()):
        for value in values:
            assert option
            check_read_rightly(option, flag, value)
    for option, name in _options_set_by(variables):
        check_read_rightly(option, name, variables[name])


def _options_set_by(variables: Mapping[str, str]) -> list[tuple[Option, str]]:
    options = {name: each for each in _known_options().values() for name in each.variables}
    return [(options[name], name) for name in variables if name in options]


def _known_options() -> dict[str, Option]:
    if server_options.cache_info().currsize:  # a worker that has crashed or hung would do so again
        return server_options()
    return {flag: option for option in _SIZE_OPTIONS for flag in option.flags}


def _with_hyphens(flag: str) -> str:
    return flag.replace("_", "-") if flag.startswith("--") else flag


def _retirement(old: str, new: list[str]) -> str:
    result = f"say {' '.join(new)}" if new else "leave it out"
    return f"Today's llama.cpp no longer takes {old}, so commands for it {result}."


def _load_mode(switches: list[str]) -> list[str]:
    """Today's spelling of the switches that --load-mode replaced. Of opposites, the last counts."""
    given: set[str] = set()
    for switch in switches:
        given = given - {RETIRED_SWITCHES[switch]} | {_LONG_SPELLINGS.get(switch, switch)}
    modes = [mode for retired, mode in RETIRED_LOAD_MODES.items() if set(retired) <= given]
    return ["--load-mode", modes[-1]] if modes else []


def _draft_bound(argument: Argument, arguments: list[Argument]) -> str | None:
    """Today's flag for --draft-max or --draft-min."""
    for old, bound in _DRAFT_BOUNDS.items():
        if argument.is_any([old]):
            is_ngram = CommandLine(tuple(arguments)).speculation_types == {"ngram-mod"}
            return f"--spec-{'ngram-mod' if is_ngram else 'draft'}-{bound}"
    return None


def _is_flag(word: str) -> bool:
    return bool(re.match(r"-\D", word))


def _stray(word: str, before: list[Argument]) -> str:
    """It may be a secret: a second key, half of one, or a variable in the wrong place."""
    if before and before[0].is_any(SECRET_FLAGS):
        return f"the word after the value of {before[0].flag}"
    return repr(_shown(word))


def _shown(word: str) -> str:
    return re.sub(r"(?s)([=\s]).+", r"\1...", word)[:200]


def _check_typed(words: Sequence[str]) -> None:
    before = ""
    for option, (word, *values) in split(words):
        if not option and (fault := fault_in(word)):
            may_be_secret = before in SECRET_FLAGS or any(flag in word for flag in SECRET_FLAGS)
            raise BadInputError(f"{'a word' if may_be_secret else _shown(word)} {fault}")
        before = word
        is_free_text = option is not None and option.is_any(FREE_TEXT_FLAGS)
        for value in values:
            check_value(word, value, is_free_text=is_free_text)


def _check_one_model(arguments: list[Argument], strays: Mapping[str, str]) -> None:
    models = list(dict.fromkeys(a.values[0] for a in arguments if a.is_any(["-m"])))
    has_repo = any(a.is_any(MODEL_FLAGS[1:]) for a in arguments)
    extra = [m for m in models if m in strays and not m.endswith(".gguf")] if has_repo else []
    if len(models) > 1:
        extra = [model for model in models if model in strays][-1:] or models[1:]
    if extra:
        shown = strays.get(extra[0]) or repr(_shown(extra[0]))
        raise BadInputError(f"{shown} belongs to no flag, or is a second model")


def _take_argument(options: dict[str, Option], pending: deque[str]) -> Argument:
    flag, equals, attached = pending.popleft().partition("=")
    if re.search(r"\s", flag):
        raise BadInputError(f"{_shown(flag)}: a flag and its value must be two words")
    flag = _with_hyphens(flag)
    if flag not in options:
        flag = next((f"{each}..." for each in SECRET_FLAGS if flag.startswith(each)), flag[:200])
        typed = flag.lower() if flag.startswith("--") else flag
        nearest = difflib.get_close_matches(typed, options, n=1, cutoff=0.8)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        raise BadInputError(f"{flag}: neither fitcheck nor llama-server has this flag{hint}")
    option = options[flag]
    if equals and not option.n_values:
        raise BadInputError(f"{flag} takes no value")
    if equals:
        pending.appendleft(attached)
    if len(pending) < option.n_values:
        raise BadInputError(f"{flag} needs a value")
    values = [pending.popleft() for _ in range(option.n_values)]
    following = "".join(values[:1]).partition("=")[0]
    if following in options and not option.is_any(TEXT_FLAGS):
        raise BadInputError(
            f"{flag} needs a value before {following}; if your shell filled in an empty variable, "
            "put the whole command in single quotes"
        )
    if option.is_any(MIB_FLAGS) and pending and is_size_unit(pending[0]):
        values[0] += pending.popleft()
    if flag in SCALED_FLAGS and pending and re.fullmatch(r"-?[\d.]+", pending[0]):
        values[0] += f":{pending.popleft()}"  # older builds take the scale as a second word
    if "-ot" in option.flags:
        _check_overrides(values[0])
    return Argument(option, flag, tuple(spell_out(option, flag, value) for value in values))


def _depth(pattern: str) -> int:
    return max(accumulate({"(": 1, ")": -1}.get(sign, 0) for sign in pattern), default=0)


def _check_overrides(value: str) -> None:
    """Of all these, llama.cpp says only "invalid value" or "unknown buffer type"."""
    for entry in value.split(","):
        _, equals, device = entry.partition("=")
        if not equals:
            cause = "write PATTERN=CPU, and no comma inside the pattern: a comma starts the next"
        elif ";" in device:
            cause = "llama-server parts its entries by commas; the semicolon is llama-bench's"
        elif not re.fullmatch(r"CPU|OpenCL|[A-Z][A-Za-z]*\d\S*", device):
            cause = f"{device!r} is no device; write CPU, or a card's name such as CUDA0"
        elif re.search(r"\{\d{4}", entry) or _depth(entry) > _MAX_PATTERN_DEPTH:
            cause = f"a pattern may repeat 999 times, and nest {_MAX_PATTERN_DEPTH} deep"
        else:
            continue
        raise BadInputError(f"-ot {entry!r}: {cause}")
