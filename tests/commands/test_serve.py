"""What `serve` would start. tests/cli/test_serve.py has what it then is."""

import os
import re
import shlex
import time
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from fitcheck import BadInputError, Card, EngineCrashError, Machine, forecast
from fitcheck.api import Query
from fitcheck.base.units import MIB
from fitcheck.changes import levers
from fitcheck.commands.serve import decider, remembered, startup
from fitcheck.commands.serve.remembered import Decision, entry_path, recall, remember
from fitcheck.commands.serve.startup import Startup
from fitcheck.engine import client
from fitcheck.engine.cards import backend_setting
from fitcheck.engine.installed import lib_dir, program_path
from fitcheck.engine.results import Device
from fitcheck.evidence.verify.shapes import cut_model
from fitcheck.fit.rig import Rig
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import server_options
from fitcheck.speed.coefficients import FITTED
from tests.builds import stock_build
from tests.models.hub_server import REPO, as_the_hub

SHORT = ["-c", "8k", "-fitt", "0"]  # too much for SMALL
SMALL = "200MiB"
KEY = "a-key-of-the-user"


@dataclass
class Start:
    startup: Startup
    lines: list[str]

    @property
    def words(self):
        return list(map(str, self.startup.words))

    @property
    def said(self):
        return "\n".join(self.lines)


def start(*words, launcher=None, depth=None, **stated):
    lines, typed, launch = [], list(map(str, words)), None
    machine = Machine(**{"vram": SMALL, "host_ram": "64GB", **stated})
    if launcher:
        query = Query.read(typed, launcher, machine)
        typed, launch = query.replacing, query.only_launch
    each = Startup(machine, lines.append)
    each.prepare(typed, launch, depth)
    return Start(each, lines)


@pytest.fixture
def model():
    return str(cut_model("tinyllama-1.1b-q4_k_m", 4))


@pytest.fixture
def hybrid():
    return str(cut_model("qwen3.8-27b-ud-q4_k_m", 16))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(remembered, "cache_dir", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def decisions(monkeypatch):
    """Each time that it plans."""
    made, decide = [], decider.decide
    monkeypatch.setattr(decider, "decide", lambda *a: made.append(decide(*a)) or made[-1])
    return made


def test_it_adds_what_loses_nothing_and_leaves_the_placement_to_the_server(hybrid):
    done = start(hybrid, "-c", "32k", vram="5000MiB")
    assert done.words[:4] == ["-m", hybrid, "-c", "32768"]
    added = {word for word in done.words[4:] if word.startswith("-")}
    assert "--spec-type" in added
    assert added <= {"--spec-type", "--spec-draft-n-max", "-ub", "--load-mode"}
    assert all(part in done.said for part in ("MTP with", "Lending: ", "card is simulated"))
    plan = forecast(None, [*done.words, "--kv-lend", "auto"], machine=done.startup.machine)
    assert f"Predicted: {plan.now[0].tg:.0f} tokens/s" in done.said
    assert done.startup.program == program_path("llama-server", [Card(1)])


@pytest.mark.parametrize("origin", ["flags", "variables", "config"])
def test_it_overrides_nothing_that_the_user_gave(hybrid, origin, users_file, monkeypatch):
    given = {"spec-type": "none", "ubatch": "512", "load-mode": "mmap", "flash-attn": "off"}
    words = [hybrid, "-c", "32k"]
    options = {key: server_options()["-ub" if key == "ubatch" else f"--{key}"] for key in given}
    if origin == "flags":
        words += [word for key in given for word in (options[key].flags[0], given[key])]
    elif origin == "variables":
        for key, option in options.items():
            monkeypatch.setenv(option.variables[0], given[key])
    else:
        lines = [f"{options[key].flags[-1][2:]} = {value}\n" for key, value in given.items()]
        users_file.write_text("".join(["[*]\n", *lines]))
    done = start(*words, vram="5000MiB")
    assert set(done.words[1::2]) <= {hybrid, "32768", *given.values()}
    assert "No change would gain" in done.said
    assert "No lending: " in done.said


@pytest.mark.parametrize(
    ("flags", "vram", "reason"),
    [
        ([], "8GB", "fits whole"),
        (["-ngl", "2"], SMALL, "set the placement"),
        (["-ngl", "99"], SMALL, "will run out of memory"),
        (["--embeddings"], SMALL, "No change would gain"),
        (["-fit", "on", "-ub", "512", "-lm", "mmap"], "120MiB,120MiB", "No change would gain"),
    ],
)
def test_some_commands_stay_as_they_are(model, flags, vram, reason):
    done = start(model, *SHORT, *flags, vram=vram)
    assert done.words == ["-m", model, "-c", "8192", "-fitt", "0", *flags]
    assert reason in done.said
    assert ("Predicted" in done.said) == (flags not in (["-ngl", "99"], ["--embeddings"]))


def test_several_cards_get_a_placement_that_fits(model):
    done = start(model, "-c", "32k", "-fitt", "0", vram="170MiB,170MiB")
    assert {"-ts", "-ot", "-fit"} <= set(done.words)
    plan = forecast(None, done.words, machine=done.startup.machine)
    assert (plan.verdict, plan.cpu_kv_mib) == ("fits", 0)


def test_it_warns_of_too_little_ram_and_changes_nothing_for_it(model):
    done = start(model, *SHORT, host_ram="4GB")
    assert "RAM cannot hold the server's cache of past chats (8,192 MiB when full)." in done.said
    assert not {"--cache-ram", "--load-mode"} & set(done.words)
    remedy = done.said.partition("here. ")[2].partition(" would fit")[0].split()
    assert "RAM" not in start(model, *SHORT, *remedy, host_ram="4GB").said


@pytest.mark.parametrize(
    ("host_ram", "flags", "cause"),
    [
        ("2100MiB", [], "the model's load beside the system."),
        ("8GB", ["-ctxcp", "999", "-cram", "0"], "a long chat's context checkpoints."),
        ("8GB", ["-ctxcp", "999"], "a long chat's context checkpoints and the server's cache"),
    ],
)
def test_the_warning_names_what_fills_the_ram(hybrid, host_ram, flags, cause):
    done = start(hybrid, "-c", "4k", "-ngl", "99", *flags, vram="16GB", host_ram=host_ram)
    assert f"the RAM cannot hold {cause}" in done.said


@pytest.mark.parametrize(("costs", "is_taken"), [("quality", False), ("convenience", True)])
def test_even_a_listed_lever_is_taken_only_if_it_loses_nothing(
    hybrid, monkeypatch, costs, is_taken
):
    def lever(baseline):
        return (replace(change, costs=costs) for change in levers.mtp(baseline))

    monkeypatch.setattr(decider, "_LEVERS", [lever])
    assert ("--spec-type" in start(hybrid, "-c", "32k", vram="5000MiB").words) == is_taken


def test_the_moe_cache_comes_with_its_flags_and_its_assumed_hits(engine):
    moe = cut_model("qwen3-30b-a3b-q4_k_m", 8)
    done = start(moe, "-c", "8k", "-fitt", "0", "-ub", "512", vram="1800MiB")
    cache_mib = int(done.words[done.words.index("--moe-cache-mib") + 1])
    assert f"takes -ngl all -cmoe --moe-cache-mib {cache_mib} -fit off." in done.said
    experts_bytes = sum(t.size_bytes for t in engine.read_header(moe).tensors if "_exps" in t.name)
    hit_share = 1 - (1 - cache_mib * MIB / experts_bytes) ** FITTED.expert_reuse
    assumed = f"{hit_share:.1%} of the experts in use are found in the MoE cache"
    assert f", if {assumed}" in done.said
    notes = forecast(None, done.words, machine=done.startup.machine).notes
    assert f"The predicted speeds assume that {assumed}." in notes


def test_only_a_flag_that_was_given_is_to_be_dropped(smollm2_model, model):
    said = start(smollm2_model, "-c", "60k", "-fitt", "0", vram="160MiB").said
    assert "No lending: only whole layers are on the CPU. " in said
    assert "(drop -ngl" in start(model, *SHORT, "-ngl", "2").said


def test_a_path_stays_as_typed_since_it_is_the_models_id(model, monkeypatch):
    folder, name = os.path.split(model)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", folder)
    for typed, passed in ((name, name), (f"./{name}", f"./{name}"), (f"~/{name}", model)):
        done = start(typed, vram="8GB")
        assert (done.words, "fits whole" in done.said) == (["-m", passed], True)


def test_a_partial_download_gets_a_warning_and_no_speed(model, tmp_path):
    with Path(model).open("rb") as whole:
        (tmp_path / "cut.gguf").write_bytes(whole.read(8 * MIB))
    said = start(tmp_path / "cut.gguf", *SHORT).said
    assert f"Warning: {tmp_path / 'cut.gguf'} is only partly downloaded" in said
    assert "Predicted" not in said


def test_a_cache_type_without_a_kernel_is_noted(model):
    said = start(model, "-ctk", "iq4_nl", "-ctv", "iq4_nl", vram="8GB").said
    assert "no flash-attention kernel for a cache of iq4_nl" in said


@pytest.mark.parametrize("flag", ["--version", "--list-devices", "-h", "-cl"])
def test_a_flag_that_only_prints_goes_through_in_silence(model, flag):
    alone, among = start(flag), start(flag, model, "-c", "1k")
    assert (alone.words, alone.lines) == ([flag], [])
    assert (among.words, among.lines) == ([flag, "-m", model, "-c", "1024"], [])


def test_no_change_makes_a_long_chat_outgrow_the_ram(hybrid):
    def needs_mib(*flags):
        said = start(hybrid, "-c", "32k", *flags, vram="5000MiB", host_ram="8000MiB").said
        return 8000 + int(re.search(r"needs ([\d,]+) MiB", said)[1].replace(",", ""))

    as_given_mib = needs_mib("--spec-type", "none", "-ub", "512")
    assert needs_mib() > as_given_mib + 1
    done = start(hybrid, "-c", "32k", vram="5000MiB", host_ram=f"{as_given_mib + 1}MiB")
    assert "RAM" not in done.said


def test_a_full_card_is_left_out_unless_the_user_chose_it(model):
    words = [model, "-c", "8k", "-fitt", "100"]
    done = start(*words, vram="300MiB,50MiB")
    assert ("-dev" in done.words, "leaving out SIM1" in done.said) == (True, True)
    assert start(*words, "-dev", "SIM0,SIM1", vram="300MiB,50MiB").words[6:] == [
        "-dev",
        "SIM0,SIM1",
    ]


def test_text_reaches_the_server_as_it_was_typed(model):
    flags = [
        "--alias",
        "60k",
        "-r",
        "",
        "--chat-template-kwargs",
        '{"a": "b c=$D"}',
        "--temp",
        ".5",
    ]
    done = start(model, *flags, "--api-key", "$NOT_SET", vram="8GB")
    assert done.words == ["-m", model, *flags, "--api-key", "$NOT_SET"]
    assert shlex.split(done.startup.as_text())[-len(done.words) :] == done.words


@pytest.mark.parametrize("sign", ["\\", "^", "`"])
@pytest.mark.parametrize("unknown", [[], ["--new"]], ids=["planned", "as given"])
def test_a_value_that_looks_like_a_continuation_reaches_the_server(model, sign, unknown):
    flags = ["--dry-sequence-breaker", sign, "--api-key", f"1234{sign}", *unknown]
    assert start(model, *flags, vram="8GB").words == ["-m", model, *flags]


def test_the_limit_of_its_service_counts_as_its_ram(model, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{3000 * MIB}\n")
    monkeypatch.setattr(startup, "_CGROUPS", tmp_path)
    assert "more than the 3,000 MiB here" in start(model, *SHORT).said


def test_without_a_card_it_runs_on_the_cpu(model, monkeypatch):
    monkeypatch.setattr(startup, "why_no_card", lambda: "Install a driver.")
    done = start(model, "-c", "2k", "--threads=1", vram=None, threads="3")
    assert done.words == ["-m", model, "-c", "2048", "--threads", "1", "--threads", "3"]
    assert done.said.startswith("Install a driver.\nNo GPU")
    assert done.startup.program == program_path("llama-server")


def test_gpu_names_a_real_card_and_simulates_one_that_is_absent(model, monkeypatch):
    assert start(model, *SHORT, vram=None, gpu="RTX 3060").startup.cards
    monkeypatch.setenv("GGML_BACKEND_PATH", str(lib_dir() / "libggml-sim.so"))
    monkeypatch.setenv("FITCHECK_SIM_CARDS", backend_setting([Card(4000 * MIB, name="CUDA0")]))
    assert not start(model, *SHORT, vram=None, gpu="RTX 3060").startup.cards


def test_a_build_without_the_patches_gets_a_placement_in_flags(model, tmp_path):
    folder = stock_build(tmp_path / "build", [Card(200 * MIB)])
    done = start(model, *SHORT, vram=None, llama_bin=str(folder))
    assert (done.startup.program, done.startup.cards) == (folder / "llama-server", ())
    assert "-ngl" in done.words
    assert not {"--kv-lend", "--fit-order"} & set(done.words)
    assert "lacks the patches" in done.said


def test_variables_that_become_flags_are_unset(model, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "2k")
    monkeypatch.setenv("LLAMA_ARG_MODEL", model)
    monkeypatch.setenv("LLAMA_ARG_PORT", "9999")
    done = start(vram="8GB")
    assert done.words == ["-m", model, "-c", "2048"]
    assert done.startup.as_text().startswith("env -u LLAMA_ARG_CTX_SIZE -u LLAMA_ARG_MODEL FIT")


# Numbers

ROUTES = {
    "planned": ["MODEL"],
    "unread": ["MODEL", "--new"],
    "latin-1": ["\udce9.gguf"],
    "router": [],
}


@pytest.fixture(params=ROUTES)
def route(request, model):
    return [model if word == "MODEL" else word for word in ROUTES[request.param]]


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(("-c", value) for value in ("60kb", "32KB", "4 096", "1e4", "4.096")),
        *(("-fitt", value) for value in ("1,5G", "1,536", "2k")),
        *(("--cache-ram", value) for value in ("4Gigs", "8k", "1,5G")),
        *(("-ngl", "2O"), ("-ngld", "9x"), ("-n", "4kb"), ("--port", "80a0"), ("--seed", "1e3")),
        *(("--temp", "0,7"), ("--top-p", "95%"), ("-ts", "3:1"), ("--sleep-idle-seconds", "5m")),
        ("--override-kv", "llama.context_length=int:32k"),
    ],
)
def test_a_number_that_the_server_would_misread_is_refused(route, flag, value):
    with pytest.raises(BadInputError, match=f"^{flag}: "):
        start(*route, flag, value)


@pytest.mark.parametrize(("name", "value"), [("CTX_SIZE", "60kb"), ("N_PREDICT", "4 096")])
def test_so_is_one_in_a_variable(route, name, value, monkeypatch):
    monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    with pytest.raises(BadInputError, match=f"^LLAMA_ARG_{name}: '{value}' is not a whole"):
        start(*route)


def test_so_is_one_in_a_config_file(route, users_file):
    users_file.write_text("[*]\nctx-size = 60k\n")
    with pytest.raises(BadInputError, match=r"config\.ini: .*misread '60k'; write 61440"):
        start(*route)


def test_sizes_in_flags_and_variables_reach_the_server_in_digits(route, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "2k")
    monkeypatch.setenv("LLAMA_ARG_N_PREDICT", "1k")
    flags = ["--temp", "1e-1", "--seed", "4294967295", "-fitt", "1,2"]
    done = start("--cache-ram", "4G", *flags, *route, vram="8GB")
    variables, text = done.startup.all_variables, " ".join(done.words)
    assert "--cache-ram 4096 --temp 1e-1 --seed 4294967295 -fitt 1/2" in text
    assert variables["LLAMA_ARG_N_PREDICT"] == "1024"
    is_planned = "fits whole" in done.said
    assert variables["LLAMA_ARG_CTX_SIZE"] == (None if is_planned else "2048")
    assert ("-c 2048" in text) == is_planned == (len(route) == 1 and Path(route[0]).exists())


# Failures


@pytest.mark.parametrize("error", [KeyError("a bug"), EngineCrashError("aborted"), MemoryError()])
def test_any_error_of_planning_serves_it_as_given(model, error, monkeypatch, cache):
    def fail(*_):
        raise error

    monkeypatch.setattr(decider, "decide", fail)
    done = start(model, *SHORT)
    assert done.words == ["-m", model, "-c", "8192", "-fitt", "0"]
    assert "served as given" in done.lines[0]
    assert done.startup.cards
    assert not cache.exists()


def test_planning_that_hangs_is_given_up(model, monkeypatch):
    monkeypatch.setattr(startup, "PATIENCE_S", 0.5)
    monkeypatch.setattr(decider, "decide", lambda *_: time.sleep(600))
    assert "served as given: it took over 0.5 s" in start(model, *SHORT).said


def test_sizes_are_spelt_out_even_if_no_worker_starts(model, monkeypatch):
    monkeypatch.setattr(client, "install_dir", lambda: "/nowhere")
    server_options.cache_clear()
    done = start(model, "--ctx-size=60k", "-fitt", "1G", "--alias", "60k")
    assert done.words == ["-m", model, "--ctx-size", "61440", "-fitt", "1024", "--alias", "60k"]
    assert "served as given" in done.said


@pytest.mark.parametrize(
    ("typed", "words", "cause"),
    [
        ("MODEL --new 60k -c 60k", "-m MODEL --new 60k -c 61440", "--new: neither"),
        ("-c 60k MODEL --new", "-c 61440 -m MODEL --new", "--new: neither"),
        ("MODEL -c 60k -sm tensor", "-m MODEL -c 61440 -sm tensor", "cannot plan this split"),
        ("MODEL.gone -c 60k", "-m MODEL.gone -c 61440", "no such file"),
        ("RUBBISH -c 60k", "-m RUBBISH -c 61440", "served as given"),
        ("--models-dir FOLDER -c 60k", "--models-dir FOLDER -c 61440", "No model is named"),
        ("", "", "No model is named"),
    ],
)
def test_what_cannot_be_planned_goes_to_the_server(model, tmp_path, typed, words, cause):
    (tmp_path / "rubbish.gguf").write_text("rubbish")
    names = {"MODEL": model, "RUBBISH": str(tmp_path / "rubbish.gguf"), "FOLDER": str(tmp_path)}

    def filled(text):
        return [re.sub("[A-Z]{5,}", lambda name: names[name[0]], word) for word in text.split()]

    done = start(*filled(typed))
    assert (done.words, cause in done.said) == (filled(words), True)


def test_a_broken_profile_serves_it_as_given(model, tmp_path, monkeypatch):
    (tmp_path / "profile.json").write_text("{")
    monkeypatch.setenv("FITCHECK_PROFILE", str(tmp_path / "profile.json"))
    assert "served as given: " + str(tmp_path / "profile.json") in start(model, *SHORT).said


@pytest.mark.parametrize("stated", [{"vram": "much"}, {"llama_bin": "/nowhere"}])
def test_it_refuses_where_it_cannot_tell_what_to_serve_on(model, stated):
    with pytest.raises(BadInputError):
        start(model, **stated)


# The hub


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    with as_the_hub(monkeypatch, tmp_path, tmp_path / "downloads") as server:
        server.files["tiny-Q4_K_M.gguf"] = Path(model)
        yield server


def test_a_repo_is_planned_and_left_for_the_server_to_download(hub):
    done = start(f"{hub.url}/{REPO}", *SHORT)
    assert ("-m" in done.words, done.words[done.words.index("-hf") + 1]) == (False, REPO)
    assert "Predicted" in done.said


def test_a_decision_outlasts_the_download_but_not_another_file(hub, model, decisions, tmp_path):
    start("-hf", REPO, *SHORT)
    folder = tmp_path / "downloads" / f"models--{REPO.replace('/', '--')}"
    file = folder / "snapshots" / ("a" * 40) / "tiny-Q4_K_M.gguf"
    file.parent.mkdir(parents=True)
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text("a" * 40)
    for count, downloaded in enumerate([model, cut_model("tinyllama-1.1b-q4_k_m", 2)], start=1):
        file.unlink(missing_ok=True)
        file.symlink_to(downloaded)
        assert "Predicted" in start("-hf", REPO, *SHORT).said
        assert len(decisions) == count


def test_a_gated_repo_gets_the_saved_login_or_is_served_as_given(hub, tmp_path, cache):
    hub.token = "hf_" + "x" * 34
    done = start("-hf", REPO, *SHORT)
    assert done.words == ["-hf", REPO, "-c", "8192", "-fitt", "0"]
    assert "served as given" in done.said

    (tmp_path / "hf").mkdir(exist_ok=True)
    (tmp_path / "hf" / "token").write_text(f"{hub.token}\n")
    start("-hf", REPO, *SHORT)
    hub.requests.clear()
    done = start("-hf", REPO, *SHORT)
    assert (done.startup.all_variables["HF_TOKEN"], hub.requests) == (hub.token, [])
    assert hub.token not in done.said + done.startup.as_text()
    assert not any(hub.token in each.read_text() for each in cache.rglob("*.json"))


# The remembered decision


def test_a_decision_holds_for_another_port_and_key_and_saves_neither(model, decisions, cache):
    first = start(model, *SHORT, "--port", "5801", "--api-key", KEY)
    again = start(model, *SHORT, "--port", "5802", "--api-key", KEY * 2)
    assert (len(decisions), again.lines) == (1, first.lines)
    assert again.words == [{"5801": "5802", KEY: KEY * 2}.get(each, each) for each in first.words]
    (entry,) = cache.rglob("*.json")
    assert KEY not in entry.read_text() + first.said


def test_it_decides_anew_once_anything_changes(decisions, tmp_path, monkeypatch):
    own = tmp_path / "model.gguf"
    own.touch()
    monkeypatch.setattr(decider, "decide", lambda *_: decisions.append(1) or Decision(lines=[]))
    monkeypatch.setenv("FITCHECK_PROFILE", str(tmp_path / "profile.json"))
    changes = [
        lambda: None,
        lambda: os.utime(own, (1, 1)),
        lambda: monkeypatch.setenv("LLAMA_ARG_KV_LEND", "off"),
        lambda: monkeypatch.setenv("GGML_CUDA_NO_PINNED", "1"),
        lambda: (tmp_path / "profile.json").touch(),
        lambda: monkeypatch.setattr(remembered, "lib_dir", lambda: tmp_path),
    ]
    for count, change in enumerate(changes, start=1):
        change()
        start(own, *SHORT)
        start(own, *SHORT)
        assert len(decisions) == count
    start(own, *SHORT, "-np", "2")
    start(own, *SHORT, depth="1k")
    start(own, *SHORT, ram="DDR4-3200")
    assert len(decisions) == len(changes) + 3


@pytest.mark.parametrize(
    ("slack_mib", "free_mib", "holds"),
    [(128, 900, True), (128, 1100, True), (128, 800, False), (128, 1200, False), (5, 990, False)],
)
def test_free_memory_may_jitter_within_the_slack(tmp_path, slack_mib, free_mib, holds):
    def rig(size_mib):
        return Rig(devices=(Device("CUDA0", "a card", size_mib * MIB, 4096 * MIB),))

    line, decision = CommandLine(()), Decision(lines=[], slack_bytes=slack_mib * MIB)
    remember(entry_path(rig(1000), line, None), rig(1000), decision)
    recalled = recall(entry_path(rig(free_mib), line, None), rig(free_mib))
    assert recalled == (decision if holds else None)


@pytest.mark.parametrize("content", [b"", b"[1]", b"\xff\xfe", b'{"free_bytes": [1]}'])
def test_a_corrupt_decision_is_made_anew(model, cache, content):
    first = start(model, *SHORT, "-ngl", "2")
    (entry,) = cache.rglob("*.json")
    entry.write_bytes(content)
    assert start(model, *SHORT, "-ngl", "2").lines == first.lines
    assert entry.read_bytes() != content


def test_a_cache_that_cannot_be_written_costs_only_time(model, cache):
    cache.touch()
    done = start(model, *SHORT)
    assert "The next start will plan again" in done.said
    assert "Predicted" in done.said


# Launchers


def test_a_launchers_references_get_their_values(model, tmp_path, monkeypatch):
    config = tmp_path / "config.yaml"
    config.write_text(
        f"models:\n  a:\n    cmd: llama-server -m {model} -c 512 --port ${{PORT}} "
        "--api-key ${env.MY_KEY}\n    env: [GGML_CUDA_NO_PINNED=1, LD_LIBRARY_PATH=/old]\n"
    )
    with pytest.raises(BadInputError, match="MY_KEY"):
        start("a", "--port", "9", launcher=config)
    monkeypatch.setenv("MY_KEY", KEY)
    with pytest.raises(BadInputError, match="--port"):
        start("a", launcher=config)
    done = start("a", "--port", "9", "-c", "1k", launcher=config, vram="8GB")
    assert done.words == ["-m", model, "--api-key", KEY, "--port", "9", "-c", "1024"]
    assert done.startup.all_variables["GGML_CUDA_NO_PINNED"] == "1"
    assert "LD_LIBRARY_PATH" not in done.startup.all_variables
    assert KEY not in done.startup.as_text()


def test_a_key_in_a_variable_stays_off_the_command_line(model, tmp_path):
    script = tmp_path / "start.sh"
    script.write_text(f"export LLAMA_API_KEY={KEY}\nllama-server -m {model} -c 512\n")
    done = start(launcher=script, vram="8GB")
    assert (KEY in done.words, done.startup.all_variables["LLAMA_API_KEY"]) == (False, KEY)


def test_a_containers_address_is_not_opened_on_this_machine(model):
    folder, name = os.path.split(model)
    command = f"docker run --gpus all -p 127.0.0.1:80:8080 -v {folder}:/m "
    command += f"ghcr.io/ggml-org/llama.cpp:server-cuda -m /m/{name} --host 0.0.0.0"
    assert start(command, vram="8GB").words == ["-m", model]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.yaml", "models:\n  a:\n    cmd: fitcheck serve a.gguf -c 60k --port ${PORT}\n"),
        ("a.service", "[Service]\nExecStart=/opt/bin/fitcheck serve /a.gguf --vram 8GB\n"),
        ("a.sh", "exec python3 -m fitcheck serve -hf a/b\n"),
    ],
)
def test_plan_says_that_a_launcher_starts_serve(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(BadInputError, match="starts `fitcheck serve`, which plans by itself"):
        forecast(None, launcher=tmp_path / name, machine=Machine(vram="8GB"))
