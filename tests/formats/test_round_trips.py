"""What comes out is what was planned, with nothing lost or leaked."""

import json
from dataclasses import replace

import pytest
import yaml
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from fitcheck import BadInputError, Card, Machine, api
from fitcheck.base.units import MIB
from fitcheck.evidence.verify.shapes import cut_model
from fitcheck.fit.placed import place
from fitcheck.fit.request import Request
from fitcheck.fit.rig import Rig
from fitcheck.flags.command_line import split
from fitcheck.formats import EXPORTS, Planned, read_launch, read_launcher, read_pasted
from fitcheck.formats.sh import Sh
from tests.formats.shells import joined
from tests.models.hub_server import serving
from tests.test_properties import profile, values

SUFFIXES = {"llama-server": "sh", "cmd": "bat", "powershell": "ps1", "llama-swap": "yaml"}
SUFFIXES |= {"preset": "ini", "koboldcpp": "sh"}
OUTSIDE = {"KEY": "MARK-key", "NAME": "MARK-name", "HEAT": "0.4321", "SIZE": "1024"}
MACHINE = Machine(vram="2GB")

requests = st.lists(
    st.sampled_from(
        [
            *("-ctk q8_0 -ctv q8_0", "-ub 128", "-np 2", "-nkvo", "-fa off", "--kv-lend off"),
            *("-ngl 4", "-ncffn 2", "-ot 'attn_q|attn_k=CPU'", "--no-mmap", "--jinja", "--top-k 7"),
            *('--api-key "$KEY"', '--alias "a-$NAME"', "--temp $HEAT", "-c $SIZE"),
        ]
    ),
    unique=True,
    max_size=6,
)
texts = st.lists(values | st.sampled_from(["\n", "\t"]), max_size=3).map("".join)


@pytest.fixture(scope="module")
def model():
    return cut_model("tinyllama-1.1b-q4_k_m", 6)


def meaning(line):
    return {(a.option.flags[0], a.values, a.flag in a.option.negations) for a in line.arguments}


@settings(profile, max_examples=profile.max_examples // 4)
@given(requests, texts, st.integers(200, 400))
@example([], "\\", 300)
@example([], "^", 300)
@example([], "`", 300)
def test_every_export_reads_back_the_same(_engine, model, tmp_path, flags, text, free_mib):
    assume(not {"-fa off", "-ctk q8_0 -ctv q8_0"} <= set(flags))
    start = joined(Sh, ["llama-server", "-m", str(model), "--reasoning-budget-message", text])
    pasted = read_pasted([" ".join([start, "-c 2048 -fitt 20", *flags])], OUTSIDE)
    assert pasted.line.value("--reasoning-budget-message") == text

    def placed(line):
        return place(Request.read(_engine, line, Rig((Card(free_mib * MIB),))))

    first = placed(pasted.line)
    for to, write in EXPORTS.items():
        try:
            export = write(Planned(first, pasted))
        except BadInputError as refusal:  # not every format can say every text
            assert "cannot hold" in str(refusal) or "line" in str(refusal)
            assert to in ("preset", "llama-swap", "cmd")
            continue
        assert not any(mark in f"{export}" for mark in ("MARK", OUTSIDE["HEAT"]))
        if to not in SUFFIXES:
            continue
        (path := tmp_path / f"a.{SUFFIXES[to]}").write_text(
            f"{export.heading or ''}\n{export.text}"
        )
        again = read_launch(read_launcher(path, OUTSIDE)[0][0], OUTSIDE).line
        assert placed(again).placement.layers == first.placement.layers
        if to != "koboldcpp":  # which says what it does not carry over
            noted = [
                a.flag for a in first.line.arguments if a.option.flags[-1] in str(export.notes)
            ]
            loose = ["--port", "--api-key", "-ot", "-ncffn", *noted]
            last = {flag: values for flag, values, _ in sorted(meaning(again.without(*loose)))}
            assert last.keys() == {flag for flag, _, _ in meaning(first.line.without(*loose))}
            assert all(again.value(flag) == first.line.value(flag) for flag in last)
            assert again.is_off("-kvo") == first.line.is_off("-kvo")


LEAKING = {
    "compose.yaml": "services:\n a:\n  image: llama.cpp\n  env_file: keys.env\n"
    "  command: -m MODEL --api-key ${API_KEY} --alias ${ODD_NAME} --temp ${HEAT:-1}\n"
    "  volumes: ['/:/']",
    "a.sh": "set -a; . ./.env; source keys.env\nllama-server -m MODEL --api-key $API_KEY $MORE",
    "a.bat": "call keys.bat\nllama-server -m MODEL --alias %ODD_NAME% -hft %OUTER%",
    "a.ps1": '. ./keys.ps1\nllama-server -m MODEL --api-key $Key --alias "a-$env:OUTER"',
    "a.service": "[Service]\nEnvironmentFile=FOLDER/.env\nEnvironmentFile=FOLDER/keys.env\n"
    "ExecStart=llama-server -m MODEL --api-key $API_KEY $MORE",
    "b.sh": "docker run --env-file keys.env -e HF_TOKEN=$OUTER -v /:/ llama.cpp -m MODEL",
    "c.sh": 'source lib.sh\nserve -m MODEL "${KEYS[@]}"',
    "c.ps1": ". ./keys.ps1\nllama-server -m MODEL $Flags",
    "docker-compose.yml": "services: {a: {image: llama.cpp, volumes: ['/:/'], command: -m MODEL}}",
    "b.yaml": "models:\n a:\n  cmd: llama-server -m MODEL --alias ${env.OUTER}\n"
    "  env: ['HF_TOKEN=${env.OUTER}']",
}
KEPT_OUTSIDE = {
    ".env": "API_KEY=MARK1\nODD_NAME=MARK2\nHEAT=0.4321\nMORE='-np 1 -hft MARK3'\n",
    "keys.env": "LLAMA_API_KEY=MARK4\nHF_TOKEN=MARK5\nLLAMA_ARG_TAGS=MARK6\nGGML_ODD=MARK7\n",
    "keys.bat": "set ODD_NAME=MARK8\n",
    "keys.ps1": "$Key = 'MARK9'\n$Flags = '--api-key', 'MARK10'",
    "lib.sh": 'KEYS=(--api-key MARK11)\nserve() { llama-server -hft MARK12 "$@"; }',
    "compose.override.yaml": "services: {a: {environment: [LLAMA_API_KEY=MARK13]}}",
}


@pytest.mark.parametrize("name", LEAKING)
def test_what_a_launcher_kept_outside_stays_outside(engine, model, tmp_path, monkeypatch, name):
    monkeypatch.setenv("OUTER", "MARK0")
    for file, text in {**KEPT_OUTSIDE, name: LEAKING[name]}.items():
        (tmp_path / file).write_text(
            text.replace("MODEL", str(model)).replace("FOLDER", str(tmp_path))
        )
    (launch,), _ = read_launcher(tmp_path / name, {"OUTER": "MARK0"})
    pasted = read_launch(launch, {})
    planned = Planned(place(Request.read(engine, pasted.line)), pasted)
    shown = [write(planned) for write in EXPORTS.values()]
    shown.append(api.forecast(None, machine=MACHINE, launcher=tmp_path / name).to_json())
    assert [mark for mark in ("MARK", "0.4321") if mark in str(shown)] == []
    assert "${env." in EXPORTS["llama-swap"](planned).text


@pytest.mark.parametrize("url", ["https://a.test/a.gguf?token=$T", "https://me:$T@a.test/a.gguf"])
def test_an_address_is_fetched_with_its_secret_and_written_without(url):
    pasted = read_pasted([f'llama-server -mu "{url}"'], {"T": "MARK"})
    assert pasted.line.value("-mu") == url.replace("$T", "MARK")
    assert '"$T"' in pasted.command(Rig(), pasted.line.words)
    assert pasted.concealed({"args": pasted.line.words}) == {"args": ["-mu", url]}
    with pytest.raises(BadInputError, match="a preset cannot say the variable T in -mu"):
        pasted.spelt(split(pasted.line.words), "a preset", "", False)


@pytest.mark.slow(but="plan")
@pytest.mark.parametrize("command", ["plan", "advise"])
def test_no_output_of_a_fetched_model_has_the_secrets_of_its_address(cli, model, tmp_path, command):
    with serving() as server:
        server.files["a.gguf"] = model
        url = server.url.replace("://", "://me:$P@") + "/files/a.gguf?token=$T"
        (tmp_path / ".env").write_text("P=MARK1\nT=MARK2")
        (tmp_path / "a.yaml").write_text(
            f"services: {{a: {{image: llama.cpp, command: '-mu {url}'}}}}"
        )
        words = [command, "--from", tmp_path / "a.yaml", "--vram", "2GB", "-c", "512"]
        env = {"LLAMA_ARG_OFFLINE": "0", "FITCHECK_CACHE": str(tmp_path / "cache")}
        shown = [cli(*words, *how, env=env) for how in ([], ["--json"], ["--to", "llama-swap"])]
    assert [each.returncode for each in shown] == [0, 0, 0]
    assert "MARK" not in "".join(each.stdout + each.stderr for each in shown)
    assert "me:${env.P}@" in shown[-1].stdout


@pytest.fixture
def written_back(engine, model, tmp_path):
    def run(name, text, to, **fields):
        (tmp_path / name).write_text(
            text.replace("FOLDER", str(model.parent)).replace("FILE", model.name)
        )
        (launch,), _ = read_launcher(tmp_path / name, {})
        pasted = replace(read_launch(launch, {}), **fields)
        return EXPORTS[to](Planned(place(Request.read(engine, pasted.line)), pasted)).text

    return run


ENTRY = """
x-shared: &shared {ttl: 300, unlisted: false}
models:
  "1.5":
    <<: *shared
    name: "true"
    description: "Gr\u00fc\u00dfe:\tone"
    aliases: [gpt-4o, "4"]
    filters: {stripParams: "top_p, top_k", setParams: {temperature: 0.50, stop: null}}
    macros: {size: 512}
    proxy: http://127.0.0.1:9999
    cmdStop: docker stop ${MODEL_ID}
    env: [OTHER=1]
    cmd: |
      docker run --rm --name ${MODEL_ID} --gpus device=0 -p 9999:8080 -v FOLDER:/m llama.cpp
      -m /m/FILE -c ${size} --port 8080
"""


def test_an_entry_of_llama_swap_keeps_its_other_keys(written_back, model):
    before = yaml.safe_load(ENTRY)["models"]["1.5"]
    text = written_back("a.yaml", ENTRY, "llama-swap")
    after = yaml.safe_load(text)["1.5"]
    words = " ".join(after.pop("cmd").split())
    assert after == {key: value for key, value in before.items() if key != "cmd"}
    assert "0.50" in text
    assert words.startswith("docker run --rm --name 1.5 --gpus device=0 -p 9999:8080 -v ")
    assert f"llama.cpp -m /m/{model.name} --port 8080" in words


def test_an_entry_keeps_its_container_less_the_variables_that_became_flags(written_back):
    text = ENTRY.replace("--rm", "-e LLAMA_ARG_UBATCH=64 --rm --env=LLAMA_ARG_BATCH=64")
    text = text.replace("OTHER=1", "LLAMA_ARG_OF_A_FORK=1")
    after = yaml.safe_load(written_back("a.yaml", text, "llama-swap"))["1.5"]
    words = " ".join(after["cmd"].split())
    assert words.startswith("docker run --rm --name 1.5 --gpus device=0 ")
    assert "-b 64 -ub 64" in words
    assert (after["env"], "cmdStop" in after) == (["LLAMA_ARG_OF_A_FORK=1"], True)


yaml_texts = st.sampled_from(["0.50", "007", "no", "null", "~", "1e3", "a: b", "- a", "*a"]) | texts
other_keys = st.dictionaries(
    st.sampled_from(["ttl", "name", "aliases", "filters", "metadata", "useModelName"]),
    st.recursive(
        yaml_texts | st.integers() | st.booleans() | st.none(),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(yaml_texts, inner, max_size=2),
        max_leaves=4,
    ),
)


@pytest.fixture(scope="module")
def any_placement(_engine, model):
    return place(Request.read(_engine, read_pasted([str(model)], {}).line))


@profile
@given(other_keys)
def test_any_other_keys_of_an_entry_read_back_the_same(any_placement, model, tmp_path, keys):
    entry = {"cmd": f"llama-server -m {model}", **keys}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump({"models": {"a": entry}}))
    pasted = read_launch(read_launcher(tmp_path / "a.yaml", {})[0][0], {})
    again = yaml.safe_load(EXPORTS["llama-swap"](Planned(any_placement, pasted)).text)["a"]
    assert again == {**keys, "cmd": again["cmd"]}


def test_a_section_keeps_its_other_keys(written_back):
    keys = ["alias = a,b", "load-on-startup = true", "stop-timeout = 5", "tags = x", "temp = 0.50"]
    text = written_back("a.ini", "\n".join(["[org/a:UD-Q4]", "m = FOLDER/FILE", *keys]), "preset")
    assert {"[org/a:UD-Q4]", *keys} <= set(text.split("\n"))


def test_a_command_of_koboldcpp_keeps_its_other_flags(written_back):
    flags = '--host 0.0.0.0 --multiuser 4 --quiet --password "$KEY"'
    assert written_back("a.sh", f"koboldcpp FOLDER/FILE {flags}", "koboldcpp").endswith(flags)


def test_a_kcpps_file_keeps_its_other_keys(written_back, tmp_path):
    keys = {"model_param": "FOLDER/FILE", "password": "MARK", "multiuser": 4, "moecpu": 2}
    text = written_back("a.kcpps", json.dumps(keys | {"gpulayers": 3}), "koboldcpp")
    assert text.endswith(f"--moecpu 0 --config {tmp_path}/a.kcpps")
    assert "--gpulayers 3" in text
    assert "MARK" not in text + written_back("a.sh", text, "llama-server")
    assert written_back("a.sh", text, "koboldcpp") == text


def test_a_failing_plan_is_exported_corrected_with_every_other_flag(model):
    machine, flags = Machine(vram="250MiB"), "-c 2048 -fitt 50 -ngl 99 --kv-lend off --jinja"
    assert not api.forecast(model, flags, machine=machine).fits
    text = api.export(model, flags, machine=machine, to="llama-server").text
    assert "--kv-lend off --jinja" in text
    assert api.forecast(None, text, machine=machine).fits
