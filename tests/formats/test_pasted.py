import shlex

import pytest

from fitcheck import BadInputError
from fitcheck.fit.rig import Rig
from fitcheck.flags import table as flags
from fitcheck.formats import read_pasted

SIGNS = ("\\", "^", "`")  # that continue a line


@pytest.mark.parametrize(
    "words",
    [
        ["llama-server", "-c", "8192", "-m", "a b.gguf"],
        ["./build/bin/llama-server -c 8192 \\\n  -m 'a b.gguf'"],
        ["llama-server -c 8192", "-m", "a b.gguf"],
        ["env", "LLAMA_ARG_CTX_SIZE=8192", "llama-server", "-m", "a b.gguf"],
        ['LLAMA_ARG_CTX_SIZE=8192 llama-server -m "a b.gguf"'],
        ["$ llama-server -c 8192 -m 'a b.gguf'"],
        ["$", "llama-server", "-c", "8192", "-m", "a b.gguf"],
        ["llama-server -c 8192 -m 'a b.gguf' >log 2>&1 &"],
        ["llama-server -c 8192 -m 'a b.gguf' 2>&1 | tee -a log"],
        ["# it's fast\nllama-server -c 8192 # or -c 4096\n -m 'a b.gguf'"],
        ["llama-server -c 8192 \\ \r\n -m a\\ b.gguf"],
        ['C:\\llama\\llama-server.exe ^\n -c 8192 ^\n -m "a b.gguf"'],
        ['.\\llama-server.exe `\n -c 8192 -m "a b.gguf"'],
        ["export LLAMA_ARG_CTX_SIZE=8192; llama-server -m 'a b.gguf'; echo done"],
        ["cd /opt && exec llama-server -c 8192 -m 'a b.gguf'"],
        ['llama-server -c $CONTEXT -m "${NAME}.gguf"'],
        ["mkdir -p logs; sleep 1; llama-server -c 8192 -m 'a b.gguf'"],
        ["-c 8192 -m 'a b.gguf' > log"],
        ["-c\n8192\n-m 'a b.gguf'"],
        ["llama serve -c 8192 -m 'a b.gguf'"],
        ["llama", "server", "-c", "8192", "-m", "a b.gguf"],
        ["me@box:~/llama.cpp$ llama-server-cuda -c 8192 -m 'a b.gguf'"],
        ["(base) me@box:~$ llama-server -c 8192 -m 'a b.gguf'"],
        ["[me@box llama.cpp]$ llama-server -c 8192 -m 'a b.gguf'"],
        ["me@mac ~ % llama-server -c 8192 -m 'a b.gguf'"],
        ["```sh\nllama-server -c 8192 \\\n -m a\\ b.gguf\n```"],
        ["llama-server -c 8192 `# long` -m 'a b.gguf' > >(tee log) 2>&1"],
        ["bash -lc 'export LLAMA_ARG_CTX_SIZE=8192; llama-server -m \"a b.gguf\"'"],
        ['cmd /k "llama-server.exe -c 8192 -m \\"a b.gguf\\""'],
        ["C=\"llama-server -c 8192 -m 'a b.gguf'\"; eval $C"],
        ["A=; M='a b.gguf'; llama-server -c 8192 ${A:+-md $A} ${M:+-m} \"$M\""],
        ["export LLAMA_ARG_FIT=off; unset LLAMA_ARG_FIT; llama-server -c 8192 -m 'a b.gguf'"],
        ['llama-server.exe -c 8192^\n-m "a b.gguf"^'],
        ['llama-server.exe -c 8192^ -m "a b.gguf"'],
        ["llama-server.exe", "^", "-c", "8192^", "-m", "a b.gguf"],
        ['C:\\llama>llama-server -c %CONTEXT% -m "%NAME%.gguf" > log 2>&1'],
        ['set "N=a b"\r\nllama-server -c 8192 -m "%n%.gguf"\r\npause'],
        ['PS C:\\> & "C:\\a b\\llama-server.exe" -c $env:CONTEXT -m "$($env:NAME).gguf"'],
        ["llama-server -c $((8 * 1024)) -m 'a b.gguf'"],
        ["$c = 4096; $c += 4096; llama-server -c $c -m 'a b.gguf'"],
        ["llama-server -c ${SIZE:-${OTHER:-8192}} $NOTHING -m 'a b.gguf' \"$@\""],
    ],
)
def test_ways_to_paste(words):
    pasted = read_pasted(words, {"CONTEXT": "8192", "NAME": "a b", "NOTHING": ""})
    assert (pasted.line.words, pasted.notes) == (["-c", "8192", "-m", "a b.gguf"], [])


@pytest.mark.parametrize(
    "value",
    ["> a; b | c # d", "$HOME", "~", "llama-server", "a ^ b", "", *SIGNS, " \\", "7^", ".`"],
)
def test_a_quoted_value_stays_as_it_is(value):
    words = ["-m", "a.gguf", "--alias", value]
    environment = {"HOME": "/home/a"}
    assert read_pasted([shlex.join(["llama-server", *words])], environment).line.words == words
    assert read_pasted(words[1:], environment).line.words == words


@pytest.mark.parametrize("sign", SIGNS)
@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("a.gguf -r ? -c 1", "-m a.gguf -r ? -c 1"),
        ("a.gguf --api_key ? -c 1", "-m a.gguf --api-key ? -c 1"),
        ("a.gguf -r=? ? -c 1", "-m a.gguf -r ? -c 1"),
        ("a.gguf -r ? ? -c 1", "-m a.gguf -r ? -c 1"),
        ("a.gguf -r ? \\ -c 1", "-m a.gguf -r ? -c 1"),
        ("-r ? a-model", "-r ? -m a-model"),
        ("a.gguf -r ? stop", "-m a.gguf -r stop"),
        ("-r ? stop ? -hf a/b", "-r stop -hf a/b"),
        ("-r --alias ? -m ? a.gguf", "-r --alias -m a.gguf"),
        ("a.gguf -c ? 1 -fa ? -kvu ?", "-m a.gguf -c 1 -fa on -kvu"),
    ],
)
def test_a_lone_sign_continues_the_line_unless_a_flag_needs_it_as_text(sign, typed, meant):
    pasted = read_pasted(typed.replace("?", sign).split(), {})
    assert pasted.line.words == meant.replace("?", sign).split()


@pytest.mark.parametrize("program", ["llama-server", "llama-server.exe ^\n", "& llama-server"])
def test_a_pattern_that_lost_its_quotes(program):
    pasted = read_pasted([f"{program} -m a -ot ffn_(up|down)=CPU -c 1"], {})
    assert pasted.line.words == ["-m", "a", "-ot", "ffn_(up|down)=CPU", "-c", "1"]


def test_a_command_with_nothing_but_variables():
    environment = {}
    pasted = read_pasted(["LLAMA_ARG_MODEL=a.gguf LLAMA_ARG_FIT=off llama-server"], environment)
    assert (pasted.line.words, environment) == (["-fit", "off", "-m", "a.gguf"], {})


def test_a_script_that_names_its_program_and_its_model():
    pasted = read_pasted(["BIN=bin/llama-server; M=a.gguf; $BIN -m $M"], {})
    assert (pasted.line.words, pasted.launch.server) == (["-m", "a.gguf"], ("bin/llama-server",))


def test_a_launcher_is_left_out_and_the_program_is_kept():
    pasted = read_pasted(["sudo numactl --interleave=all taskset -c 0-7 bin/llama-server -m a"], {})
    assert pasted.command(Rig(), pasted.line.words, "llama-bench") == "bin/llama-bench -m a"
    assert "sudo, numactl, taskset" in pasted.notes[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("-fa --jinja", "-fa on --jinja"),
        ("--flash-attn", "--flash-attn on"),
        ("--no-mmap", "--load-mode none"),
        ("--mlock", "--load-mode mmap+mlock"),
        ("--no-mmap --mlock", "--load-mode mlock"),
        ("--no-mmap --mmap", "--load-mode mmap"),
        ("-dio", "--load-mode dio"),
        ("--no-mmap --direct-io", "--load-mode dio"),
        ("-dio -ndio", ""),
        ("--defrag-thold 0.1", ""),
    ],
)
def test_flags_that_llama_cpp_has_dropped(engine, old, new):
    pasted = read_pasted(["-c", "512", *old.split()], {})
    assert (pasted.line.words[2:], len(pasted.notes)) == (new.split(), 1)
    assert engine.resolve(["-m", "a.gguf", *pasted.line.words]).context == 512
    with pytest.raises(BadInputError):
        engine.resolve(["-m", "a.gguf", *old.split()])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("llama-server -ot 'ffn", "no closing quotation"),
        ("./llama-cli -m a.gguf -p hello", "only llama-server's"),
        ("docker run --gpus all vllm --model a/b", "follow the image's name"),
        ("llama-server -ot 'blk.[0-9]{1,2}=CPU'", "no comma inside the pattern"),
        ("llama-server -ot 'ffn_up=CPU;ffn_down=CPU'", "the semicolon is llama-bench's"),
        ("llama-server -ot ffn_up=cpu", "'cpu' is no device"),
        ("llama-server -ot ffn_up=CUDA_Host", "'CUDA_Host' is no device"),
        ("llama-server -m $MODEL", "-m takes the variable MODEL, which has no value"),
        ("llama-server -m a $EXTRA", "the variable EXTRA"),
        ("llama-server -m a -c $(cat size)", "a value that the shell works out"),
        ("firejail --quiet llama-server -m a", "paste it from llama-server on"),
        ("llama-server --port -c 4096", "--port needs a value before -c"),
        ("llama-server -m a \N{EN DASH}ctx-size 1", "typographic dash"),
        ("llama-server --models-dir models", "names no one model"),
        ("llama-server --models-preset absent.ini", "absent.ini: No such file"),
        (r"llama-server.exe -m D:\models\a.gguf", "would be /mnt/d/models/a.gguf here"),
        ("docker run ghcr.io/ggml-org/llama.cpp:server -m /models/a.gguf", "is mounted there"),
    ],
)
def test_a_refusal_names_the_cause(text, cause):
    with pytest.raises(BadInputError, match=cause):
        read_pasted([text], {})


def test_a_file_whose_name_looks_like_a_command(tmp_path):
    path = tmp_path / "model -copy.gguf"
    path.touch()
    assert read_pasted([str(path)], {}).line.words == ["-m", str(path)]


def test_the_environment_comes_first_so_that_flags_win():
    environment = {"LLAMA_ARG_CPU_MOE": "1", "LLAMA_ARG_KV_OFFLOAD": "off", "LLAMA_ARG_PORT": "1"}
    pasted = read_pasted(["model", "-kvo"], environment)
    (note,) = pasted.notes
    assert pasted.line.words == ["-nkvo", "-cmoe", "-m", "model", "-kvo"]
    assert pasted.line.value("--port") == "1"
    assert "LLAMA_ARG_KV_OFFLOAD, LLAMA_ARG_CPU_MOE" in note


def test_only_llama_cpps_own_variables_are_applied():
    environment = {}
    words = ["CUDA_VISIBLE_DEVICES=1", "LD_PRELOAD=x.so", "LLAMA_API_KEY=secret", "model"]
    pasted = read_pasted(words, environment)
    (note,) = pasted.notes
    assert (pasted.line.words, pasted.variables) == (["-m", "model"], {"CUDA_VISIBLE_DEVICES": "1"})
    assert "LD_PRELOAD, LLAMA_API_KEY" in note
    assert "secret" not in note


def test_every_group_of_flags_names_options_that_llama_server_has():
    groups = {name: group for name, group in vars(flags).items() if name.endswith("_FLAGS")}
    named = {flag for group in groups.values() for flag in group}
    assert len(groups) > 10
    assert named <= set(flags.server_options())


@pytest.mark.parametrize(
    "flags",
    [
        "--port ${PORT}",
        "--api-key $MY_KEY",
        '--api-key "${MY_KEY:-none}" --host "$HOST"',
        "--slot-save-path /elsewhere/slots --chat-template-file ~/elsewhere.jinja",
        "--grammar-file $DIR/a.gbnf --api-key-file /elsewhere/keys --media-path /elsewhere",
        '-t $(nproc) --temp "$TEMPERATURE" --top-k $TOP_K',
    ],
)
def test_a_flag_that_cannot_change_memory_comes_back_as_typed(engine, flags):
    typed = f"./llama-server -m a.gguf -c 512 {flags}"
    pasted = read_pasted([typed], {"MY_KEY": "secret", "TEMPERATURE": "0.6"})
    assert engine.resolve(pasted.line.for_engine).context == 512
    assert pasted.command(Rig(), pasted.line.words) == typed
    assert "secret" not in pasted.line.words


def test_a_variable_that_was_quoted_by_itself_is_one_still():
    pasted = read_pasted(["a.gguf", "--port", "${PORT}", "--api-key=$KEY", "--alias", "$A"], {})
    command = "llama-server -m a.gguf --port ${PORT} --api-key $KEY --alias '$A'"
    assert pasted.command(Rig(), pasted.line.words) == command


@pytest.mark.parametrize(
    ("typed", "printed"),
    [
        (r"bin\llama-server.exe -m models\a.gguf --temp 1.0^" '\n --api-key "%KEY%"', None),
        (r'start "llama-server" /affinity FF bin\llama-server.exe -m models\a.gguf', None),
        (r".\llama-server.exe -m models\a.gguf --api-key $env:KEY", r"'models\a.gguf'"),
    ],
)
def test_a_windows_command_comes_back_for_windows(tmp_path, monkeypatch, typed, printed):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    (tmp_path / "models/a.gguf").touch()
    pasted = read_pasted([typed], {})
    assert pasted.line.value("-m") == "models/a.gguf"
    args = pasted.line.with_("-m", str(tmp_path / "models/a.gguf")).words
    expected = typed.replace("^\n", "").rpartition("FF ")[2]
    if printed:
        expected = expected.replace(r"models\a.gguf", printed)
    assert pasted.command(Rig(), args).replace("'1.0'", "1.0") == expected


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        (r"llama-server -m a --chat-template-file templates\a.jinja", r"templates\a.jinja"),
        (r"llama-server.exe -m a -ot blk\.1\.=CPU", r"blk\.1\.=CPU"),
        (r'.\llama-server.exe -m a --chat-template-kwargs "{\"a\":1}"', '{"a":1}'),
    ],
)
def test_a_windows_command_keeps_its_backslashes(typed, value):
    assert read_pasted([typed], {}).line.words[-1] == value


def test_backslashes_that_the_shell_took_are_named():
    with pytest.raises(BadInputError, match="taken the backslashes"):
        read_pasted(["binllama-server.exe", "-m", "modelsa.gguf"], {})


@pytest.mark.parametrize(
    "words",
    [
        ["llama-server -m a --api-key one MARK"],
        ["llama-server -hf a/b --hf-token one MARK"],
        ["llama-server --api-key one MARK -m a.gguf"],
        ["llama-server -m a --api-kee=MARK"],
        ["llama-server -m a --api-keyMARK"],
        ["llama-server -m a HF_TOKEN=MARK"],
        ["llama-server -c --api-key=MARK"],
        ["llama-server -m --api-key MARK"],
        ["llama-server -m a --api-key 'MARK"],
        ["llama-server -m $(fetch --token MARK)"],
        ["llama-server -m a \N{EM DASH}api-key=MARK"],
        ["a", "--api-key MARK"],
    ],
)
def test_no_refusal_shows_a_secret(words):
    with pytest.raises(BadInputError) as refusal:
        read_pasted(words, {})
    assert "MARK" not in str(refusal.value)
