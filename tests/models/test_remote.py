"""Models that are not downloaded are planned from their headers."""

import os
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import constants

from fitcheck import BadInputError, Card, Engine, find_model
from fitcheck.base.units import GIB, MIB
from fitcheck.engine.installed import lib_dir
from fitcheck.evidence.verify.architectures import tiny_models
from fitcheck.evidence.verify.shapes import cut_model, projector_skeleton, split_model
from fitcheck.fit.placed import place
from fitcheck.models import remote
from fitcheck.models.header_bytes import SMALLEST_READ_BYTES, header_of, write_with_hole
from fitcheck.models.hub import Repo, Tree, flags_for
from fitcheck.models.skeletons import requantized
from tests.flow import read_request
from tests.models.hub_server import COMMIT, REPO, as_the_hub, serving, sha256_of

TINY, FILE, SECRET = "tinyllama-1.1b-q4_k_m", "tiny-Q4_K_M.gguf", "hf_" + "MarkedSecret" * 3
# Made before each test gets a cache of its own.
MODELS = {
    "tiny": lambda: cut_model(TINY, 4),
    "deeper": lambda: cut_model(TINY, 5),
    "with vocabulary": lambda: cut_model(TINY, 4, vocabulary=True),
    "projector": lambda: projector_skeleton(2048),
}


@pytest.fixture(scope="module")
def files():
    return {name: make() for name, make in MODELS.items()}


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    look_up = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"the test was about to reach {host}")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def hub(files, llama_cache, tmp_path, monkeypatch):
    shutil.rmtree(llama_cache, ignore_errors=True)
    with as_the_hub(monkeypatch, tmp_path, llama_cache) as server:
        server.files[FILE] = files["tiny"]
        yield server


@pytest.fixture
def read(engine, hub):
    return lambda *words: read_request(engine, words)


@pytest.fixture(scope="module")
def llama_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads") / "llama"


@pytest.fixture(scope="module")
def _engine(llama_cache):
    """One of its own, since llama.cpp looks for its cache only once."""
    with pytest.MonkeyPatch.context() as patch, Engine([Card(80 * GIB)]) as engine:
        patch.setenv("LLAMA_CACHE", str(llama_cache))
        yield engine


@pytest.fixture(scope="module")
def large():
    return find_model("qwen3.8-27b-ud-q4_k_m", vocabulary=True)


@pytest.fixture(scope="module")
def shards():
    return sorted(split_model(tiny_models("^qwen3$")[0]).parent.iterdir())


def address(hub, how):
    return ["-hf", REPO] if how == "-hf" else ["-mu", f"{hub.url}/files/{FILE}"]


def log_in(token=SECRET):
    path = Path(constants.HF_TOKEN_PATH)
    path.parent.mkdir(exist_ok=True)
    path.write_text(token)
    return path


def kept_files(hub):
    return [path for path in hub.cache.rglob("*") if path.is_file()]


def downloaded(llama_cache, **files):
    repository = llama_cache / f"models--{REPO.replace('/', '--')}"
    (snapshot := repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    (repository / "blobs").mkdir()
    for name, path in files.items():
        (snapshot / name).symlink_to(path)
    return snapshot


def fetched_by(command, hub):
    """The files that llama-server downloads. They are made empty, so that it then stops."""
    empty = hub.cache / "empty"
    empty.touch()
    hub.files = dict.fromkeys(hub.files, empty)
    hub.requests.clear()
    env = {**os.environ, "PATH": f"{lib_dir()}:{os.environ['PATH']}", "LLAMA_ARG_PORT": "0"}
    subprocess.run(["bash", "-c", command], env=env, capture_output=True, timeout=60)
    paths = (path.partition("/files/")[2] for path, _ in hub.requests)
    return set(filter(None, paths))


def test_16_gb_are_planned_from_under_20_mb_as_from_disk(large, hub, read, engine):
    hub.files[FILE] = large
    engine.use_cards([Card(15500 * MIB)])
    from_disk, from_hub = (place(read(*m, "-c", "60k")) for m in ([large], ["-hf", REPO]))

    assert large.stat().st_size > 16e9
    assert hub.sent_bytes < 20e6
    assert from_hub.loaded == from_disk.loaded
    assert from_hub.placement.cpu_weights_mib > 0
    assert from_hub.placement.args == ["-hf", REPO, *from_disk.placement.args[2:]]
    header = from_hub.request.header
    header_bytes = header.file_bytes - sum(tensor.size_bytes for tensor in header.tensors)
    assert hub.furthest[FILE] <= header_bytes + SMALLEST_READ_BYTES


@pytest.mark.parametrize("other_range", ["refused", "ignored", "served"])
@pytest.mark.parametrize("how", ["-hf", "-mu"])
def test_a_long_header_is_read_through_a_signed_link(hub, read, files, how, other_range):
    hub.files[FILE], hub.signs_range = files["with vocabulary"], other_range != "served"
    with serving() as storage:
        storage.files, hub.storage = hub.files, storage
        storage.refuses_other_range = other_range == "refused"
        url = f"{hub.url}/{REPO}/resolve/main/{FILE}"
        assert read(how, REPO if how == "-hf" else url).header == read(hub.files[FILE]).header

    assert storage.furthest[FILE] > 2 * SMALLEST_READ_BYTES
    resolved = [path for path, _ in hub.requests if "/resolve/" in path]
    if hub.signs_range:  # one refusal is enough to learn from
        assert len(storage.requests) == len(resolved) + 1
    else:
        assert len(resolved) <= 2 < len(storage.requests)


def test_the_command_line_prints_the_url_and_no_cached_file(hub, cli):
    url = f"{hub.url}/files/{FILE}"
    done = cli("plan", url, "--vram", "8GB", "-c", "2048")
    assert done.returncode == 0, done.stderr
    assert f"-mu {url} " in done.stdout.splitlines()[-1]
    assert str(hub.cache) not in done.stdout + done.stderr
    assert "is not downloaded" in " ".join(done.stdout.split())


@pytest.mark.parametrize("how", ["-hf", "-mu"])
def test_a_header_is_fetched_once_and_again_when_the_file_changes(hub, read, files, how):
    read(*address(hub, how))
    hub.sent_bytes = 0
    assert read(*address(hub, how)).header.key("block_count") == 4
    assert hub.sent_bytes < 1000

    hub.files[FILE], hub.commit = files["deeper"], "f" * 40
    assert read(*address(hub, how)).header.key("block_count") == 5


@pytest.mark.parametrize("switch", ["--offline", "LLAMA_ARG_OFFLINE", "HF_HUB_OFFLINE"])
@pytest.mark.parametrize("how", ["-hf", "-mu"])
def test_offline_asks_nothing_and_uses_what_was_fetched(hub, read, monkeypatch, how, switch):
    def offline():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", switch == "HF_HUB_OFFLINE")
            patch.setenv("LLAMA_ARG_OFFLINE", str(int(switch == "LLAMA_ARG_OFFLINE")))
            return read(*address(hub, how), *["--offline"] * (switch == "--offline"))

    with pytest.raises(BadInputError, match=r"not in the cache, and \S+ forbids fetching"):
        offline()
    assert hub.requests == []
    header = read(*address(hub, how)).header
    hub.requests.clear()
    assert offline().header == header
    assert hub.requests == []


def test_a_server_that_is_down_leaves_the_header_fetched_earlier(hub, read):
    read("-hf", REPO)
    hub.fault, hub.faulty_listing = 503, True
    assert any("fetched earlier" in note and "503" in note for note in read("-hf", REPO).notes())


FAULTS = {
    401: "401 Unauthorized; .*token",
    404: "404 Not Found",
    429: "429 Too Many Requests; try again",
    "stall": "sent nothing for 0.5 s",
    "html": "HTML page",
    "hang up": "request failed",
    "no ranges": "ignores range requests",
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("how", "healthy_reads"), [("-mu", 0), ("-hf", 0), ("-hf", 2)])
def test_a_faulty_server_gets_one_line(hub, read, files, monkeypatch, fault, how, healthy_reads):
    monkeypatch.setattr(remote, "SILENCE_S", 0.5 if fault == "stall" else 10)
    hub.files[FILE] = files["with vocabulary"]
    hub.fault, hub.healthy_reads = fault, healthy_reads
    cause = FAULTS["no ranges" if fault == "html" and healthy_reads else fault]
    with pytest.raises(BadInputError, match=f"^.*(tiny-GGUF|{FILE}): .*{cause}.*$"):
        read(*address(hub, how))
    assert [path.name for path in kept_files(hub)] == ["answer.json"] * (how == "-hf")
    assert hub.sent_bytes < 20e6 < hub.files[FILE].stat().st_size


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault != "no ranges"])
def test_a_faulty_list_of_files_gets_one_line(hub, read, monkeypatch, fault):
    monkeypatch.setattr(remote, "SILENCE_S", 0.5 if fault == "stall" else 10)
    hub.fault, hub.faulty_listing = fault, True
    with pytest.raises(BadInputError, match=f"^-hf {REPO}: .*{FAULTS[fault]}.*$"):
        read("-hf", REPO)
    assert kept_files(hub) == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"GGUF\3\0\0\0" + (1).to_bytes(8, "little") * 2 + b"\xff" * 8, "past the limit of 128"),
        (b"GGUF\3\0\0\0" + (1).to_bytes(8, "little") * 3, "truncated inside its header"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
    ],
)
def test_a_broken_file_on_a_server(hub, read, tmp_path, content, cause):
    hub.files[FILE] = tmp_path / "broken"
    hub.files[FILE].write_bytes(content)
    with pytest.raises(BadInputError, match=cause):
        read(*address(hub, "-mu"))
    assert not any(path.suffix == ".gguf" for path in kept_files(hub))


def test_errors_of_the_load_name_the_repo_and_not_the_cache(hub, read):
    for flags in (["--spec-type", "draft-mtp"], ["-ctv", "q8_0", "-fa", "off"]):
        with pytest.raises(BadInputError, match=f"{REPO}/{FILE}") as raised:
            place(read("-hf", REPO, *flags))
        assert str(hub.cache) not in str(raised.value)


@pytest.mark.parametrize("how", ["-hf", "-mu"])
def test_every_shard_counts(shards, hub, read, how):
    hub.files = {f"Q8_0/{shard.name}": shard for shard in shards}
    words = ["-hf", REPO] if how == "-hf" else [f"{hub.url}/files/Q8_0/{shards[1].name}"]
    assert place(read(*words)).loaded == place(read(shards[0])).loaded
    del hub.files[f"Q8_0/{shards[-1].name}"]
    with pytest.raises(BadInputError, match=r"lacks the shard|404"):
        read(*words)


@pytest.mark.parametrize(("repo_flag", "file_flag"), [("-hf", "-hff"), ("-hfd", "-md")])
def test_a_later_shard_becomes_the_first_in_the_command(shards, hub, read, repo_flag, file_flag):
    hub.files = {f"Q8_0/{shard.name}": shard for shard in shards}
    model = ["-hf", REPO] if repo_flag == "-hfd" else []
    request = read(*model, repo_flag, REPO, file_flag, f"Q8_0/{shards[1].name}")
    assert request.line.value(file_flag) == f"Q8_0/{shards[0].name}"


def test_a_projector_in_shards_is_refused(hub, read, files):
    hub.files |= {f"mmproj-0000{n}-of-00002.gguf": files["projector"] for n in (1, 2)}
    with pytest.raises(BadInputError, match="not fetch its other shards"):
        read("-hf", REPO)


def test_only_the_first_page_of_a_huge_repo_counts(hub, read, files, shards):
    hub.files["a-Q8_0.gguf"] = files["deeper"]
    hub.files |= {f"b-Q2_K-0000{n}-of-00002.gguf": shards[0] for n in (1, 2)}
    hub.page_entries = 2
    request = read("-hf", REPO)
    assert (request.name, request.published_quants()) == ("a-Q8_0.gguf", {})
    for words in ([f"{REPO}:Q4_K_M"], [f"{REPO}:Q2_K"], [REPO, "-hff", FILE]):
        with pytest.raises(BadInputError, match=r"only the repo's first 2 files.*it has Q8_0$"):
            read("-hf", *words)
    assert read(f"{hub.url}/{REPO}/blob/main/{FILE}").name == FILE


def test_a_gated_file_past_the_first_page_has_to_be_downloaded(hub, read, files):
    hub.files["a-Q8_0.gguf"] = files["deeper"]
    hub.page_entries, hub.token = 1, SECRET
    with pytest.raises(BadInputError, match="as a file, if it needs your token"):
        read("-hf", REPO, "-hff", FILE, "-hft", SECRET)
    with pytest.raises(BadInputError, match="download the file first"):
        read("-mu", f"{hub.url}/{REPO}/resolve/main/{FILE}", "-hft", SECRET)


def test_the_repos_projector_counts_unless_it_is_switched_off(hub, read, files):
    def projector_bytes(request):
        return request.inspect(request.line).cards[0].projector_bytes

    hub.files["mmproj-F16.gguf"] = files["projector"]
    request = read("-hf", REPO)
    expected_bytes = projector_bytes(read(files["tiny"], "--mmproj", files["projector"]))
    by_url = read(files["tiny"], "--mmproj", f"{hub.url}/files/mmproj-F16.gguf")

    assert projector_bytes(request) == projector_bytes(by_url) == expected_bytes > 0
    assert projector_bytes(request.as_quant("q8_0")) == expected_bytes
    assert projector_bytes(request.with_model_of(request.as_quant("q2_k"))) == expected_bytes
    assert projector_bytes(request.with_("--no-mmproj")) == 0
    assert by_url.line.has("-mmu")


def test_a_drafts_repo_counts(hub, read, files):
    words = (files["deeper"], "-c", "2048", "--spec-type", "draft-simple")
    from_hub = place(read(*words, "-hfd", REPO))
    assert from_hub.loaded == place(read(*words, "-md", files["tiny"])).loaded
    assert from_hub.loaded.cards[0].draft_bytes > 0


def test_without_hf_a_drafts_repo_becomes_its_file(hub, read, files, llama_cache):
    words = ["-hfd", REPO, "--spec-type", "draft-simple"]
    request = read(files["deeper"], *words)
    assert fetched_by(shlex.join(["llama-server", "-m", "none.gguf", *words]), hub) == set()
    assert any("Download the draft" in note for note in request.notes())

    hub.files[FILE] = files["tiny"]
    by_repo = read("-hf", REPO, *words)
    smaller = by_repo.as_quant("Q2_K")
    for each in (request, smaller, by_repo.with_model_of(smaller)):
        assert (each.line.value("-hfd"), each.line.value("-md")) == (None, FILE)
        assert each.settings.draft == by_repo.settings.draft
    snapshot = downloaded(llama_cache, **{FILE: files["tiny"]})
    assert read(files["deeper"], *words).line.value("-md") == str(snapshot / FILE)


def test_a_gated_url_becomes_its_repo_or_is_refused(hub, read, files):
    hub.token, url = SECRET, f"{hub.url}/{REPO}/resolve"
    hub.files["mmproj-F16.gguf"] = files["projector"]
    request = read(f"{url}/main/{FILE}", "-hft", SECRET)
    assert (request.line.value("-hff"), request.settings.projector) == (FILE, "")
    for words in ([f"{url}/{COMMIT}/{FILE}"], [TINY, "-mmu", f"{url}/main/mmproj-F16.gguf"]):
        with pytest.raises(BadInputError, match="sends one only beside -hf"):
            read(*words, "-hft", SECRET)


PATHS = [
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "BF16/mmproj-F32.gguf",
    "imatrix-Q4_K_M.gguf",
    "m-F16.gguf",
    "m-Q4_K_M.gguf",
    "m-Q8_0.gguf",
    "m-UD-Q4_K_M.gguf",
    "m.IQ4_XS.gguf",
    "mmproj-F16.gguf",
    "mmproj-Q8_0.gguf",
    "mtp-m-Q4_K_M.gguf",
]


@pytest.mark.parametrize("quant", ["", "f16", "BF16", "iq4_xs", "UD-Q4_K_M", "Q8_0"])
def test_the_choice_of_files_is_llama_cpps(read, engine, files, llama_cache, quant):
    # Its own choice among downloads depends on their order, so each case has one right answer.
    paths = [path for path in PATHS if quant or "UD-" not in path]
    snapshot = downloaded(llama_cache)
    (snapshot / "BF16").mkdir()
    for path in paths:
        (snapshot / path).symlink_to(files["tiny"])
    theirs = engine.resolve(["-hf", f"{REPO}:{quant}".rstrip(":"), "--spec-type", "draft-mtp"])

    repo = Repo(REPO, Tree(COMMIT, paths), None)
    model = repo.model(quant)
    ours = [model, repo.beside(model, "mmproj"), repo.beside(model, "mtp-", quant)]
    assert [str(snapshot / path) for path in ours] == [theirs.model, theirs.projector, theirs.draft]


@pytest.mark.parametrize(
    ("quant", "downloads", "page_entries"),
    [("", [], 99), ("", [], 1), (":Q4_K_M", ["m-UD-Q4_K_M.gguf"], 99)],
)
def test_llama_server_fetches_the_files_that_were_planned(
    hub, read, files, llama_cache, quant, downloads, page_entries
):
    hub.files = dict.fromkeys(["a-Q2_K.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"], files["tiny"])
    hub.files |= dict.fromkeys(["mmproj-F16.gguf", "mmproj-Q8_0.gguf"], files["projector"])
    hub.page_entries = page_entries
    downloaded(llama_cache, **dict.fromkeys(downloads, files["tiny"]))
    request = read("-hf", REPO + quant)
    planned = {Path(p).name for p in (request.settings.model, request.settings.projector) if p}
    assert fetched_by(shlex.join(["llama-server", *request.line.words]), hub) == planned


def test_a_quant_that_is_not_there_gets_those_that_are():
    with pytest.raises(BadInputError, match=r"it has BF16, F16, Q4_K_M, Q8_0, UD-Q4_K_M, IQ4_XS$"):
        Repo(REPO, Tree(COMMIT, PATHS), None).model("Q5_K")


def test_published_quants(hub, read, engine, files):
    hub.files |= {
        "tiny-Q8_0.gguf": requantized(engine, [files["tiny"]], "Q8_0"),
        "tiny-UD-Q2_K_XL.gguf": requantized(engine, [files["tiny"]], "Q2_K"),
        "other-Q6_K.gguf": files["deeper"],
        "mmproj-F16.gguf": files["projector"],
    }
    request = read("-hf", REPO, "-c", "2048")
    quants = request.published_quants()

    assert list(quants) == ["Q8_0", "UD-Q2_K_XL"]
    placed = [place(each) for each in (quants["UD-Q2_K_XL"], request, quants["Q8_0"])]
    small, own, large = (each.loaded.cards[0].weights_bytes for each in placed)
    assert small < own < large
    assert placed[2].line.value("-hf") == f"{REPO}:Q8_0"
    assert quants["Q8_0"].name == "tiny-Q8_0.gguf"
    assert any("Q6_K (another model)" in note for note in request.notes())
    assert read("-hf", f"{REPO}:Q8_0").published_quants() == {}
    assert read(files["tiny"]).published_quants() == {}


@pytest.mark.parametrize("how", ["-hf", "-mu"])
def test_another_quant_no_longer_names_the_source(hub, read, files, how):
    request = read(*address(hub, how))
    smaller = request.with_("-c", "512").with_model_of(request.as_quant("Q2_K"))
    assert smaller.line.words == ["-m", "tiny-Q2_K.gguf", "-c", "512"]
    assert place(smaller).loaded == place(read(files["tiny"], "-c", 512).as_quant("Q2_K")).loaded


@pytest.mark.parametrize("fault", [None, 401, 503])
def test_a_download_is_used_and_no_header_is_fetched(hub, read, files, llama_cache, fault):
    snapshot = downloaded(llama_cache, **{FILE: files["tiny"]})
    hub.fault, hub.faulty_listing = fault, True
    request = read("-hf", REPO)
    request.require_weights()
    assert (request.name, request.model_file) == (FILE, str(snapshot / FILE))
    assert read(files["deeper"], "-hfd", REPO).settings.draft == str(snapshot / FILE)
    assert (hub.furthest, list(request.notes())) == ({}, [])


def test_a_projector_that_llama_cpp_will_add_to_a_download_counts(hub, read, files, llama_cache):
    downloaded(llama_cache, **{FILE: files["tiny"]})
    hub.files["mmproj-F16.gguf"] = files["projector"]
    request = read("-hf", f"{REPO}:Q4_K_M")
    assert request.settings.projector.endswith("mmproj-F16.gguf")
    with pytest.raises(BadInputError, match=r"mmproj-F16\.gguf is not downloaded.*--offline"):
        request.require_weights()
    assert not read("-hf", f"{REPO}:Q4_K_M", "--offline").settings.projector


def test_the_repo_chooses_among_the_files_of_a_quant(hub, read, files, llama_cache):
    hub.files["tiny-UD-Q4_K_M.gguf"] = files["deeper"]
    snapshot = downloaded(llama_cache, **{"tiny-UD-Q4_K_M.gguf": files["deeper"]})
    assert read("-hf", f"{REPO}:Q4_K_M").name == FILE
    assert read(files["deeper"], "-hfd", f"{REPO}:Q4_K_M").settings.draft.endswith(FILE)
    (snapshot / FILE).symlink_to(files["tiny"])
    assert read("-hf", f"{REPO}:Q4_K_M").model_file == str(snapshot / FILE)


def test_a_download_that_the_repo_has_dropped_is_refused(hub, read, files, llama_cache):
    downloaded(llama_cache, **{"tiny-Q8_0.gguf": files["deeper"]})
    with pytest.raises(BadInputError, match="has no Q8_0; it has Q4_K_M"):
        read("-hf", f"{REPO}:Q8_0")
    read("-hf", f"{REPO}:Q8_0", "--offline").require_weights()


@pytest.mark.parametrize(("blob", "layers"), [(sha256_of(FILE), 5), (sha256_of("older"), 4)])
def test_a_download_counts_until_the_hub_replaces_it(hub, read, files, llama_cache, blob, layers):
    snapshot = downloaded(llama_cache)
    path = snapshot.parents[1] / "blobs" / blob
    write_with_hole(path, header_of(files["deeper"]), files["deeper"].stat().st_size)
    (snapshot / FILE).symlink_to(path)
    assert read("-hf", REPO).header.key("block_count") == layers


def test_without_a_quant_the_repos_default_beats_another_download(hub, read, files, llama_cache):
    downloaded(llama_cache, **{"tiny-Q8_0.gguf": files["deeper"]})
    assert read("-hf", REPO).name == FILE
    shutil.rmtree(hub.cache)
    assert read("-hf", REPO, "--offline").name == "tiny-Q8_0.gguf"


def test_a_download_of_the_same_name_counts_only_if_it_is_that_file(hub, read, files, llama_cache):
    llama_cache.mkdir()
    (llama_cache / FILE).symlink_to(files["tiny"])
    read(*address(hub, "-mu")).require_weights()
    hub.files[FILE] = files["deeper"]
    assert read(*address(hub, "-mu")).header.key("block_count") == 5


@pytest.mark.parametrize("how", ["-hf", "-mu"])
def test_a_header_is_refused_to_what_runs_the_model(hub, read, how):
    with pytest.raises(BadInputError, match=f"{FILE} is not downloaded, and this command runs"):
        read(*address(hub, how)).require_weights()


@pytest.mark.parametrize("command", ["bench", "cost", "tune", "headroom"])
def test_commands_that_run_the_model_refuse_a_header(hub, cli, tmp_path, command):
    (folder := tmp_path / "work").mkdir()
    card = ["--vram", "1200MiB"] * (command != "cost")
    done = cli(command, "-hf", REPO, "-c", "2048", *card, cwd=folder)
    assert done.returncode == 2
    assert "is not downloaded, and this command runs the model" in done.stderr.splitlines()[-1]
    assert list(folder.rglob("*.json")) == []


def test_an_export_that_takes_a_path_names_no_cached_file(hub, cli):
    done = cli("plan", "-hf", REPO, "--vram", "8GB", "-c", "2048", "--to", "llama-bench")
    assert f"-m {FILE} " in done.stdout


@pytest.mark.parametrize("model", [[], [TINY], ["-hf", REPO]])
@pytest.mark.parametrize("flag", ["--gpt-oss-20b-default", "--fim-qwen-7b-spec"])
def test_a_flag_that_chooses_a_repo_is_named(hub, read, model, flag):
    with pytest.raises(BadInputError, match=f"^{flag} chooses the model itself, from ggml-org/"):
        read(*model, flag)


def test_a_flag_that_chooses_a_repo_plans_its_download(hub, read, files, llama_cache):
    name = "gpt-oss-20b-mxfp4.gguf"
    repository = downloaded(llama_cache, **{name: files["tiny"]}).parents[1]
    repository.rename(llama_cache / "models--ggml-org--gpt-oss-20b-GGUF")
    assert read("--gpt-oss-20b-default", "--spec-default").name == name


def test_a_repo_in_a_variable_is_named_in_the_command(hub, read, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_HF_REPO", REPO)
    assert read().line.words == ["-hf", REPO]


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("{hub}/a/b-GGUF", "-hf a/b-GGUF"),
        ("{hub}/a/b-GGUF/tree/main", "-hf a/b-GGUF"),
        ("{hub}/a/b-GGUF/tree/main/UD-Q6_K_XL", "-hf a/b-GGUF:UD-Q6_K_XL"),
        ("hf.co/a/b-GGUF:Q8_0", "-hf a/b-GGUF:Q8_0"),
        ("{hub}/a/b?show_file_info=Q8%2Fb.gguf", "-hf a/b -hff Q8/b.gguf"),
        ("{hub}/a/b/blob/main/b.gguf", "-mu {hub}/a/b/resolve/main/b.gguf"),
        ("{hub}/a/b/resolve/main/b.gguf?download=true", "-mu {hub}/a/b/resolve/main/b.gguf"),
        ("https://example.org/a/b?id=1", "-mu https://example.org/a/b?id=1"),
    ],
)
def test_addresses_as_a_browser_shows_them(hub, typed, words):
    assert flags_for(typed.format(hub=hub.url)) == words.format(hub=hub.url).split()


@pytest.mark.parametrize("route", ["flag", "variable", "login"])
def test_the_token_goes_to_the_hub_alone(hub, read, monkeypatch, route):
    if route == "variable":
        monkeypatch.setenv("HF_TOKEN", SECRET)
    if route == "login":
        log_in()
    flags = ["--hf-token", SECRET] if route == "flag" else []
    hub.token, hub.is_private = SECRET, True
    with serving() as storage:
        storage.files, hub.storage = hub.files, storage
        read("-hf", REPO, *flags)
        read(f"{storage.url}/files/{FILE}", *flags)
    assert {authorization for _, authorization in storage.requests} == {None}


@pytest.mark.parametrize("access", ["public", "gated", "private"])
@pytest.mark.parametrize("how", ["-hf", "-hfd", "-mu"])
def test_a_command_needs_the_login_only_for_a_closed_repo(hub, read, how, access):
    path = log_in()
    hub.token, hub.is_private = None if access == "public" else SECRET, access == "private"
    words = [how, f"{hub.url}/{REPO}/resolve/main/{FILE}" if how == "-mu" else REPO]
    words += ["-hf", REPO] if how == "-hfd" else []

    for request in (read(*words), read(*words, "--offline")):
        assert request.sources.login_file == (None if access == "public" else path)
        assert any(str(path) in note for note in request.notes()) == (access != "public")
    assert read(*words, "-hft", SECRET).sources.login_file is None


@pytest.mark.parametrize("how", ["-hf", "-mu"])
def test_a_revoked_login_does_not_stop_the_plan_of_a_public_repo(hub, read, how):
    log_in()
    hub.refuses_tokens = True
    url = f"{hub.url}/{REPO}/resolve/main/{FILE}"
    assert read(how, REPO if how == "-hf" else url).name == FILE


@pytest.mark.parametrize(("how", "is_private"), [("-hf", True), ("-mu", False)])
def test_the_command_for_a_closed_repo_fetches_it(hub, cli, how, is_private):
    log_in()
    hub.token, hub.is_private = SECRET, is_private
    model = REPO if how == "-hf" else f"{hub.url}/{REPO}/resolve/main/{FILE}"
    done = cli("plan", how, model, "--vram", "8GB", "-c", "512")
    assert SECRET not in done.stdout + done.stderr

    command = done.stdout.splitlines()[-1]
    assert fetched_by(command[command.index("llama-server") :], hub) == set()
    assert fetched_by(command, hub) == {FILE}


@pytest.mark.parametrize("to", ["cmd", "powershell", "llama-swap", "preset"])
def test_an_export_for_a_gated_repo_says_where_the_token_is(hub, cli, to):
    log_in()
    hub.token = SECRET
    done = cli("plan", "-hf", REPO, "--vram", "8GB", "-c", "512", "--to", to)
    assert done.returncode == 0
    assert "HF_TOKEN" in (done.stderr if to == "preset" else done.stdout)
    assert SECRET not in done.stdout + done.stderr


def test_a_login_that_llama_cpp_cannot_list_a_repo_with(hub, read):
    log_in(token := "hf_oauth_" + "a" * 40)
    hub.token = token
    assert read("-hf", REPO).sources.login_file
    hub.is_private = True
    with pytest.raises(BadInputError, match=r"401 .* only with an access token"):
        read("-hf", REPO)


@pytest.mark.parametrize("suffix", [".downloadInProgress", ".incomplete", ".0a1b2c3d.incomplete"])
def test_a_partial_file_in_the_hubs_cache_gets_its_name(hub, read, files, llama_cache, suffix):
    snapshot = downloaded(llama_cache)
    part = snapshot.parents[1] / "blobs" / f"{sha256_of(FILE)}{suffix}"
    with files["tiny"].open("rb") as file:
        part.write_bytes(file.read(MIB))

    assert str(part) not in read(part, "--offline").line.words
    request = read(part)
    assert request.line.words == ["-m", str(snapshot / FILE)]
    assert request.header == read(files["tiny"]).header
    with pytest.raises(BadInputError, match="only partly downloaded"):
        request.require_weights()


def test_secrets_reach_no_cache_note_or_error(hub, read, files):
    url = f"{hub.url}/files/{FILE}?key={SECRET}".replace("//", f"//me:{SECRET}@")
    requests = [read(url), read("-hf", REPO, "-hft", SECRET)]
    assert hub.requests[0][1].startswith("Basic ")
    shown = [text for each in requests for text in (each.name, each.model_file, *each.notes())]
    for path in kept_files(hub):
        with path.open("rb") as file:
            shown += [str(path), str(file.read(MIB))]

    shutil.rmtree(hub.cache)
    unescaped = url.replace("me:", "me:a/")
    for fault in (401, "html", "hang up"):
        hub.fault, hub.faulty_listing = fault, True
        for words in (
            [url],
            [unescaped],
            ["-hf", REPO, "-hft", SECRET],
            ["-hf", REPO, "-hft", f"{SECRET}\nx"],
            [files["tiny"], "-md", url],
            [files["tiny"], "--lora", url],
        ):
            with pytest.raises(BadInputError) as raised:
                read(*words)
            shown.append(str(raised.value))
    assert [text for text in shown if SECRET in text] == []
