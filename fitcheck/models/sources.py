"""The files that a test load reads in place of those that a command names.

The command keeps what the user gave: a repo, a URL, or a file that is not whole yet.
"""

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

from fitcheck.base.cache import digest
from fitcheck.base.errors import BadInputError, FitcheckError, naming
from fitcheck.engine import Engine
from fitcheck.engine.results import Settings
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import FETCHING_FLAGS, MODEL_SOURCE_FLAGS
from fitcheck.models import hub
from fitcheck.models.files import find_model, is_url, public_url, shard_names, shards
from fitcheck.models.partial import unfinished_blob, unfinished_download
from fitcheck.models.remote import DeniedError, Fetcher, UnreachableError

MAX_QUANTS = 64
_PARALLEL_FETCHES = 4
_PARTIAL = "is only partly downloaded"

_FILE_FLAGS = ("-m", "--mmproj", "-md")
_CHOOSING_FLAGS = (*_FILE_FLAGS, *FETCHING_FLAGS, "-hff", "--mmproj-auto", "--spec-type")
_CHOOSES_REPO = re.compile(r"--(?!spec-).+-(default|spec)")  # such as --fim-qwen-7b-default


@dataclass(frozen=True)
class Source:
    path: Path  # that a test load reads
    label: str  # for people, and so without a URL's secrets
    lack: str | None = None  # why it has no weights, to follow the label


@dataclass(frozen=True)
class Located:
    files: Mapping[str, Source] = field(default_factory=dict)  # by the flag that takes the path
    implied: tuple[str, ...] = ()  # flags that llama.cpp would infer from a repo

    def words(self, line: CommandLine) -> list[str]:
        """For a test load."""
        if not self.files:
            return line.for_engine
        own = line.without(*self.files, *FETCHING_FLAGS, "-hff", "-hft").for_engine
        paths = [word for flag, file in self.files.items() for word in (flag, str(file.path))]
        blanks = [word for flag in FETCHING_FLAGS for word in (flag, "")]  # against their variables
        return [*own, *paths, *blanks, *self.implied]

    def in_users_terms(self, message: str) -> str:
        """Name what the user gave, and no file of the cache."""
        for file in self.files.values():
            message = message.replace(str(file.path), file.label)
        return message

    def about(self, path: str, error: FitcheckError) -> FitcheckError:
        return error.about(path).reworded(self.in_users_terms)


class Sources:
    """Shared by a request and those made from it, so that each server is asked once."""

    def __init__(self) -> None:
        self._stand_ins: dict[str, Source] = {}  # by the name in the command
        self._located: dict[tuple[str, ...], Located] = {}
        self._repos: dict[str, hub.Repo] = {}
        self._fetcher: Fetcher | None = None
        self._notes: list[str] = []
        self.login_file: Path | None = None  # holds the token that a command needs as HF_TOKEN

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(self._notes + (self._fetcher.notes if self._fetcher else [])))

    def stand_in(self, name: str, source: Source) -> str:
        self._stand_ins[name] = source
        return name

    def lacking(self, line: CommandLine) -> list[Source]:
        """The files that it names, which are not whole, and which no server will fetch."""
        named = (self._stand_ins.get(line.value(flag) or "") for flag in _FILE_FLAGS)
        return [source for source in named if source and source.lack]

    def adopt(self, engine: Engine, line: CommandLine) -> CommandLine:
        """The line with its files found, and each address behind the flag that takes it."""
        line = with_addresses(line)
        overridden = {"-m": ("-hf", "-mu"), "--mmproj": ("-mmu",), "-md": ("-hfd",)}
        for flag in _FILE_FLAGS:
            if (text := line.value(flag)) is None or line.has(*overridden[flag]):
                continue
            if found := self._partial_blob(line, text) or _partial(engine, text):
                line = line.with_(flag, self.stand_in(*found))
            elif flag != "--mmproj":
                line = line.with_(flag, str(find_model(text)))
        for flag in filter(_CHOOSES_REPO.fullmatch, (each.flag for each in line.arguments)):
            _check_chosen_repo(line, flag, engine.resolve(line.for_engine))
        # Only beside -hf does llama-server send a token, or fetch a draft.
        return self._with_draft_as_file(engine, self._with_closed_url_as_repo(line))

    def locate(self, engine: Engine, line: CommandLine) -> Located:
        named = {flag: self._stand_ins.get(line.value(flag) or "") for flag in _FILE_FLAGS}
        files = {flag: source for flag, source in named.items() if source}
        if not line.has(*FETCHING_FLAGS):
            return Located(files)
        if (key := tuple(line.only(*_CHOOSING_FLAGS).words)) not in self._located:
            remote = self._remote(line, engine.resolve(line.for_engine))
            self._located[key] = Located(files | dict(remote.files), remote.implied)
        return self._located[key]

    def other_quants(self, line: CommandLine, own: Path) -> list[str]:
        """The names of the quants of -hf's repo but `own`. Their headers are fetched together."""
        name = (line.value("-hf") or "").partition(":")[0]
        try:
            repo, fetcher = self._repo(line, name), self._fetcher_for(line)
        except BadInputError as error:
            self._notes.append(f"The other quants of {name} are left out: {error}.")
            return []
        others = {q: path for q, path in repo.quants().items() if Path(path).name != own.name}
        if len(others) > MAX_QUANTS:
            self._notes.append(f"Of {name}'s {len(others)} other files, {MAX_QUANTS} are tried.")
        quants = list(others)[:MAX_QUANTS]

        def fetch(quant: str) -> None:
            with suppress(BadInputError):  # planning it says why
                fetcher.header(repo.shards(others[quant]))

        with ThreadPoolExecutor(_PARALLEL_FETCHES) as pool:
            list(pool.map(fetch, quants))
        return quants

    def leave_out(self, quants: list[str], cause: str) -> None:
        self._notes.append(f"Left out of the repo's quants: {', '.join(quants)} ({cause}).")

    def _with_closed_url_as_repo(self, line: CommandLine) -> CommandLine:
        url = line.value("-mu") or ""
        if line.has("-m", "-hf") or not (words := hub.flags_for_file(url)):
            return line
        if not (self._token_for(line, url) and self._fetcher_for(line).is_closed(url)):
            return line
        if words[-1] not in self._repo(line, words[1]).tree.paths:  # llama.cpp sees one page
            return line
        self._notes.append("-mu becomes -hf, since llama-server sends a token only with that.")
        no_projector = [] if line.has("--mmproj", "-mmu") else ["--no-mmproj"]
        return line.without("-mu").with_(*words, *no_projector)

    def _with_draft_as_file(self, engine: Engine, line: CommandLine) -> CommandLine:
        if line.has("-hf") or not line.has("-hfd"):
            return line
        located = self.locate(engine, line)
        draft = located.files["-md"]
        self._notes.append(
            "-hfd becomes -md, since llama-server fetches a draft only beside -hf, and otherwise "
            f"fails to start.{' Download the draft first.' if draft.lack else ''}"
        )
        name = self.stand_in(Path(draft.label).name if draft.lack else draft.label, draft)
        return line.without("-hfd").with_("-md", name, *located.implied)

    def _partial_blob(self, line: CommandLine, text: str) -> tuple[str, Source] | None:
        """The header comes from the hub, as the other shards may not have started."""
        if blob := unfinished_blob(text):
            with suppress(BadInputError):  # then it is planned without its name
                repo = self._repo(line, blob.repo)
                if path := next((p for p, h in repo.tree.hashes.items() if h == blob.sha256), None):
                    name = str(blob.folder / "snapshots" / repo.tree.commit / shard_names(path)[0])
                    header = self._fetcher_for(line).header(repo.shards(path))
                    return name, Source(header, name, _PARTIAL)
        return None

    def _remote(self, line: CommandLine, local: Settings) -> Located:
        """`local` is what llama.cpp finds among its downloads."""
        files: dict[str, Source] = {}
        implied: tuple[str, ...] = ()
        if repo := line.value("-hf"):
            with naming(f"-hf {repo}"):
                files |= self._from_repo(line, repo, local)
        elif url := line.value("-mu"):
            files["-m"] = self._from_url(line, url, local.model)
        if url := line.value("-mmu"):
            files["--mmproj"] = self._from_url(line, url, local.projector)
        if repo := line.value("-hfd"):
            with naming(f"-hfd {repo}"):
                files["-md"] = self._draft_from_repo(line, repo, local.draft)
            implied = _implied_by(line, files["-md"].path.name)
        return Located(files, implied)

    def _from_repo(self, line: CommandLine, text: str, local: Settings) -> dict[str, Source]:
        name, _, quant = text.partition(":")
        paths = {"-m": local.model, "--mmproj": local.projector, "-md": local.draft}
        downloaded = {
            flag: Source(Path(path), path)
            for flag, path in paths.items()
            if path != line.value(flag) and _is_downloaded(path)
        }
        # Online, llama.cpp chooses among the repo's files, and not among those that it has.
        if "-m" in downloaded and line.is_on("--offline"):
            return downloaded
        try:
            repo = self._repo(line, name)
            chosen = {"-m": (model := repo.model(quant, line.value("-hff") or ""))}
            if not line.has("-md", "-hfd"):
                chosen["-md"] = _draft_beside(repo, model, _draft_kinds(line), quant) or ""
            has_own = line.value("--mmproj") or line.has("-mmu")
            if not has_own and not line.is_off("--mmproj-auto"):
                chosen["--mmproj"] = repo.beside(model, "mmproj") or ""
            return {
                flag: self._file(line, repo, path, local.model)
                for flag, path in chosen.items()
                if path
            }
        except (DeniedError, UnreachableError):
            if "-m" in downloaded:  # as llama.cpp does where the hub fails
                return downloaded
            raise

    def _draft_from_repo(self, line: CommandLine, text: str, local: str) -> Source:
        name, _, quant = text.partition(":")
        file = line.value("-md") or ""
        kinds = _draft_kinds(line) if line.speculation_types else list(hub.DRAFT_KINDS)
        if _is_downloaded(local) and line.is_on("--offline"):
            return Source(Path(local), local)
        try:
            repo, model = self._repo(line, name), ""
            with suppress(BadInputError):  # a repo may hold nothing but drafts
                model = repo.model(quant)
            path = None if file else _draft_beside(repo, model, kinds, quant)
            return self._file(line, repo, path or repo.model(quant, file), local)
        except (DeniedError, UnreachableError):
            if _is_downloaded(local):
                return Source(Path(local), local)
            raise

    def _from_url(self, line: CommandLine, url: str, local: str) -> Source:
        label, parts = public_url(url), urlsplit(url)
        urls = [parts._replace(path=path).geturl() for path in shard_names(parts.path)]
        fetcher = self._fetcher_for(line)
        token = self._token_for(line, urls[0]) if hub.is_on_hub(url) else None
        own = shards(Path(local)) if _is_downloaded(local) else []
        with naming(label):
            if len(urls) > 1 and parts.query:
                raise BadInputError("llama.cpp finds the other shards only of a URL with no query")
            try:
                files = [fetcher.file_at(each, token) for each in urls]
                # llama.cpp keeps a download under its name alone, which another model may have.
                if [path.stat().st_size for path in own] != [f.version.size_bytes for f in files]:
                    if token and not line.has("-hf") and fetcher.is_closed(urls[0]):
                        raise BadInputError(
                            "it needs a token, and llama-server sends one only beside -hf; "
                            "download the file first"
                        )
                    self._note_login(line, token, label)
                    return Source(fetcher.header(files), label, "is not downloaded")
            except BadInputError:
                if not own:
                    raise
        return Source(own[0], str(own[0]))

    def _file(self, line: CommandLine, repo: hub.Repo, path: str, local: str) -> Source:
        """Its download, if that lies in the same snapshot of the repo as `local`, or its header."""
        self._note_login(line, repo.token, repo.name)
        lack = "is not downloaded"
        if snapshot := re.match(r".*/snapshots/\w+/", local):
            own = snapshot[0] + path
            if all(repo.is_same(shard, Path(snapshot[0], shard)) for shard in shard_names(path)):
                return Source(Path(own), own)
            lack += " in today's version (--offline takes what you have)"
        header = self._fetcher_for(line).header(repo.shards(path))
        return Source(header, f"{repo.name}/{path}", lack)

    def _repo(self, line: CommandLine, name: str) -> hub.Repo:
        if name not in self._repos:
            fetcher = self._fetcher_for(line)
            try:
                repo = hub.Repo.read(name, _given_token(line), fetcher)
            except DeniedError:
                if _given_token(line) or not (login := hub.login_file()):
                    raise
                repo = hub.Repo.read(name, hub.saved_token(login, fetcher), fetcher)
            # A gated repo lists its files to anyone.
            if path := next((path for path in repo.tree.paths if path.endswith(".gguf")), None):
                repo = replace(repo, token=self._token_for(line, repo.url_of(path)))
            self._repos[name] = repo
        return self._repos[name]

    def _token_for(self, line: CommandLine, url: str) -> str | None:
        """A saved login is used only where it is needed, since the command then needs it too."""
        fetcher = self._fetcher_for(line)
        if not _given_token(line) and (login := hub.login_file()) and fetcher.is_closed(url):
            return hub.saved_token(login, fetcher)
        return _given_token(line)

    def _note_login(self, line: CommandLine, token: str | None, label: str) -> None:
        if token and line.has("-hf") and not _given_token(line):
            self.login_file = hub.login_file()
            self._notes.append(
                f"{label} needs your login. llama.cpp does not look for one, so it has to start "
                f"with HF_TOKEN set to the text of {self.login_file}."
            )

    def _fetcher_for(self, line: CommandLine) -> Fetcher:
        if self._fetcher is None:
            by_hub = "HF_HUB_OFFLINE" if hub.is_offline() else None
            switch = "--offline" if line.is_on("--offline") else by_hub
            self._fetcher = Fetcher(
                switch and f"it is not in the cache, and {switch} forbids fetching"
            )
        return self._fetcher


def with_addresses(line: CommandLine) -> CommandLine:
    for flag in MODEL_SOURCE_FLAGS:
        if (words := hub.flags_for(line.value(flag) or "")) and words != [flag, line.value(flag)]:
            line = line.without(flag).with_(*words)
    for flag in ("--mmproj", "-mmu"):
        if (words := hub.flags_for(line.value(flag) or "")) and words[0] == "-mu":
            line = line.without(flag).with_("-mmu", words[1])
    for flag in ("-hf", "-hfd"):
        if (text := line.value(flag)) is not None and not hub.is_repo(text.strip()):
            shown = public_url(text) if is_url(text) else text
            raise BadInputError(f"{flag} {shown}: write USER/REPO or USER/REPO:QUANT")
        if text and text != text.strip():
            line = line.with_(flag, text.strip())
    for repo_flag, flag in (("-hf", "-hff"), ("-hfd", "-md")):  # llama.cpp loads the shard named
        if line.has(repo_flag) and (file := line.value(flag)) and shard_names(file)[0] != file:
            line = line.with_(flag, shard_names(file)[0])
    for flag in ("-mu", "-mmu"):
        if line.has(flag) and not is_url(line.value(flag) or ""):
            raise BadInputError(f"{flag} takes a URL that starts with http:// or https://")
    for flag in ("-md", "--lora"):
        if url := next(filter(is_url, line.values(flag)), None):
            raise BadInputError(f"{flag} {public_url(url)}: llama.cpp takes only a file here")
    return line


def _check_chosen_repo(line: CommandLine, flag: str, local: Settings) -> None:
    """llama.cpp tells which files such a flag takes only once it has them."""
    has_files = "/snapshots/" in local.model and (local.draft or not flag.endswith("-spec"))
    if local.hf_repo != line.value("-hf") and (line.has("-hf") or not has_files):
        raise BadInputError(
            f"{flag} chooses the model itself, from {local.hf_repo}. Download it by starting "
            f"`llama-server {flag}` once, or write -hf {local.hf_repo} in place of that flag"
        )


def _partial(engine: Engine, text: str) -> tuple[str, Source] | None:
    """The name that a command gives an unfinished download, and what stands in for it."""
    if not (download := unfinished_download(engine, text)):
        return None
    lack = f"{_PARTIAL} ({int(100 * download.share)}%)" if download.share < 1 else _PARTIAL
    if download.finished:
        return str(download.finished), Source(download.stand_in, str(download.finished), lack)
    name = f"YOUR-FILE-{digest(text, 4)}.gguf"
    return name, Source(download.stand_in, text, f"{lack}, and {name} stands for its final name")


def _given_token(line: CommandLine) -> str | None:
    """That of -hft or HF_TOKEN, which is all that llama.cpp knows."""
    return (line.value("-hft") or "").strip() or None


def _is_downloaded(path: str) -> bool:
    return bool(path) and all(Path(shard).is_file() for shard in shard_names(path))


def _draft_kinds(line: CommandLine) -> list[str]:
    """Of the files that a repo may hold for the speculation that is asked for."""
    types = {re.sub("dflash2|lilicorr", "dflash", each) for each in line.speculation_types}
    return [kind for kind in hub.DRAFT_KINDS if f"draft-{kind}" in types]


def _draft_beside(repo: hub.Repo, model: str, kinds: list[str], quant: str) -> str | None:
    return next(filter(None, (repo.beside(model, f"{kind}-", quant) for kind in kinds)), None)


def _implied_by(line: CommandLine, draft_name: str) -> tuple[str, ...]:
    kind = next((kind for kind in hub.DRAFT_KINDS if f"{kind}-" in draft_name), None)
    is_free = not (line.speculation_types or line.has("-md"))
    return ("--spec-type", f"draft-{kind}") if kind and is_free else ()
