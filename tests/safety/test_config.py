"""llama.cpp's config.ini counts where it bears on a result, and reaches nothing else."""

import os

import psutil
import pytest

from fitcheck import BadInputError, Card, Engine, FitcheckError
from fitcheck.base.units import GIB, MIB
from fitcheck.engine import config
from fitcheck.engine.installed import environment, lib_dir
from fitcheck.evidence.verify.shapes import cut_model
from fitcheck.flags.resolve import resolve
from fitcheck.flags.table import MEMORY_FLAGS, server_options
from fitcheck.flags.trials import bears_on_result, config_line, with_inherited_flags
from fitcheck.programs.builds import version
from fitcheck.programs.server import OutOfMemoryError, serve
from tests.builds import stock_build

TINY = "tinyllama-1.1b-q4_k_m"


@pytest.fixture
def args():
    return ["-m", str(cut_model(TINY, 2, vocabulary=True)), "-t", "1", "-ngl", "99", "-fit", "off"]


def test_no_program_of_ours_obeys_its_log_address_or_keys(users_file, tmp_path, args, monkeypatch):
    (tmp_path / "log").write_text("yesterday")
    monkeypatch.setenv("LLAMA_ARG_LOG_FILE", str(tmp_path / "log"))
    users_file.write_bytes(
        f"log-file={tmp_path}/log; caf\xe9\r\napi-key = theirs\r\nhost = 127.0.0.2\r\n[*]\r\n"
        f"LLAMA_ARG_LOG_FILE = {tmp_path}/log\r\nlog-prompts-dir = {tmp_path}/prompts\r\n"
        "api-prefix = /theirs\r\nctx-size = 768\r\n".encode()
    )
    with Engine([Card(GIB)]) as engine:
        assert engine.resolve(args).context == 768
    version(lib_dir())
    with serve(args, [Card(GIB, idle=True)]) as server:
        server.post("/completion", {"prompt": [1], "n_predict": 1})
        sockets = psutil.Process(server.process.pid).net_connections()
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        assert server.client.get("/props").json()["default_generation_settings"]["n_ctx"] == 768
    assert (tmp_path / "log").read_text() == "yesterday"
    assert not (tmp_path / "prompts").exists()
    assert os.environ["XDG_CONFIG_HOME"] == str(tmp_path / "config")


def test_plan_and_trial_count_its_memory_alike(users_file, args):
    users_file.write_text("api-key = theirs\nc = 2048\nub = 64\nctk = f32\nctv = f32\nfa = off\n")
    with Engine([Card(GIB)]) as engine:
        planned_bytes = engine.inspect([*args, "-np", "1"]).cards[0].total_bytes
    with serve([*args, "-np", "1"], [Card(planned_bytes + MIB, idle=True)]):
        pass
    too_small = [Card(planned_bytes - MIB, idle=True)]
    with pytest.raises(OutOfMemoryError), serve([*args, "-np", "1"], too_small):
        pass


def test_its_settings_are_spelt_out_as_llama_cpp_reads_them(users_file, args):
    users_file.write_text(
        "c = 1024#short\nno-kv-offload = true\nLLAMA_ARG_UBATCH = 128\nswa-full = false\nb = 256\n"
        "alias = mine\nunknown = 1\n[*]\nctx-size = 512\nctk = q8_0\nnp = 3\n"
        "[a-model]\nctv = q4_0\n"
    )
    spelt = with_inherited_flags(resolve([*args, "--parallel", "2"], {"LLAMA_ARG_BATCH": "512"}))
    assert " ".join(spelt.without(*args[::2]).words) == (
        "-b 512 --parallel 2 -c 1024 -ctk q8_0 --swa-full -nkvo -ub 128"
    )
    with Engine([Card(GIB)]) as engine:
        configured = engine.inspect([*args, "-np", "2", "-b", "512"])
        users_file.unlink()
        assert engine.inspect(spelt.words) == configured != engine.inspect([*args, "-np", "2"])


def test_what_adds_up_is_not_given_twice(users_file):
    users_file.write_text("lora = a.gguf\n")
    assert config_line().words == ["--lora", "a.gguf"]
    assert with_inherited_flags(resolve([], {})).words == []


def test_the_rest_of_the_users_settings_are_still_found(users_file):
    users_file.write_text("api-key = theirs\n")
    (users_file.parent.parent / "vulkan").mkdir()
    home = environment()["XDG_CONFIG_HOME"]
    assert sorted(os.listdir(home)) == ["llama.cpp", "vulkan"]  # noqa: PTH208


def test_a_broken_file_is_named_by_its_own_path(users_file):
    users_file.write_text("api-key = theirs\n  what is this\n")
    with Engine([Card(GIB)]) as engine, pytest.raises(FitcheckError, match="parse") as caught:
        engine.resolve([])
    assert str(users_file) in str(caught.value)


def test_the_systems_file_is_got_past_or_refused(tmp_path, monkeypatch, args):
    monkeypatch.setattr(config, "SYSTEM_FILE", tmp_path / "config.ini")
    config.SYSTEM_FILE.write_text("api-key = theirs\nport = 80\n")
    build = stock_build(tmp_path, [Card(GIB, idle=True)], '"$server" --api-key theirs "$@"')
    with serve(args, bin_dir=build) as server:
        server.post("/completion", {"prompt": [1], "n_predict": 1})
    for key in ("log-file", "tools"):
        config.SYSTEM_FILE.write_text(f"{key} = all\n")
        with pytest.raises(BadInputError, match=f"sets {key}"), serve(args, bin_dir=build):
            pass


def test_each_flag_that_a_trial_drops_is_known_to_bear_on_nothing():
    """After a move to a newer llama.cpp, a new flag that takes text must be put on one side."""
    harmless = (
        *("--api-", "--ssl-", "--cors-", "--connect", "--host", "--port", "--path", "--hf-token"),
        *("--log-", "--tools", "--mcp-", "--agent", "--ui-", "--alias", "--tags", "--models-"),
        *("--model", "--docker-repo", "--mmproj-url", "--slot-", "--media-path", "--video-"),
        *("--chat-template", "--reasoning", "--reverse-prompt", "--grammar", "--json-schema"),
        *("--seed", "--temp", "--top-", "--min-p", "--typical", "--xtc-", "--dry-", "--mirostat"),
        *("--adaptive-", "--dynatemp-", "--logit-bias", "--lookup-cache-dynamic", "--tts-"),
    )
    dropped = [option.flags for option in server_options().values() if not bears_on_result(option)]
    assert [flags for flags in dropped if not any(f.startswith(harmless) for f in flags)] == []
    assert all(bears_on_result(server_options()[flag]) for flag in MEMORY_FLAGS)
