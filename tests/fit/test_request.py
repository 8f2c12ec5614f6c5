"""Files that are not whole or do not belong together, other quants, and the limits."""

import os
import shutil
import subprocess

import pytest
from msgspec.structs import replace

from fitcheck import BadInputError, Card
from fitcheck.base.units import GIB, MIB
from fitcheck.engine.installed import environment, program_path
from fitcheck.evidence.verify.architectures import tiny_models
from fitcheck.evidence.verify.matrix import matrix_jobs
from fitcheck.evidence.verify.shapes import cut_model, projector_skeleton, split_model, with_layers
from fitcheck.fit.limits import MAX_CONTEXT
from fitcheck.fit.placed import place
from fitcheck.models import builtin_spec
from fitcheck.models.skeletons import skeleton
from fitcheck.models.spec import Spec, TensorGroup, Value
from fitcheck.models.writer import write_skeleton
from tests.flow import read_request

TINY = "tinyllama-1.1b-q4_k_m"
SPEC = with_layers(builtin_spec(TINY), 4)


@pytest.mark.parametrize(
    ("typed", "on_disk"), [("", ""), (".part", ".part"), ("", ".downloadInProgress")]
)
def test_a_partly_downloaded_file_plans_like_the_whole(engine, tmp_path, typed, on_disk):
    engine.use_cards([Card(1200 * MIB)])
    finished, part = tmp_path / "m.gguf", tmp_path / f"m.gguf{on_disk}"
    write_skeleton(SPEC, part)
    os.truncate(part, size_bytes := part.stat().st_size // 4 + 1)

    request = read_request(engine, [f"{finished}{typed}", "-c", 2048])
    placed, whole = place(request), place(read_request(engine, [skeleton(SPEC), "-c", 2048]))

    assert placed.loaded == whole.loaded
    assert placed.line.words == ["-m", str(finished), *whole.line.words[2:]]
    (note,) = request.notes()
    assert f"{finished} is only partly downloaded (25%)" in note
    assert part.stat().st_size == size_bytes
    with pytest.raises(BadInputError, match=r"partly downloaded .* runs the model"):
        request.require_weights()


def test_a_partly_downloaded_shard(engine, tmp_path):
    whole = split_model(tiny_models("^qwen3$")[0])
    shards = sorted(shutil.copytree(whole.parent, tmp_path / "shards").iterdir())
    os.truncate(shards[1], shards[1].stat().st_size - 1000)
    request = read_request(engine, [shards[2]])
    assert place(request).loaded == place(read_request(engine, [whole])).loaded
    assert request.model_file == str(shards[0])


@pytest.mark.parametrize("name", ["m-Q4_K_M.gguf", "m.ud-q4_k_xl.GGUF", "m-BF16.gguf", "m.gguf"])
def test_another_quant_has_its_own_name_and_a_note(engine, tmp_path, name):
    (tmp_path / name).symlink_to(skeleton(SPEC))
    own = read_request(engine, [tmp_path / name, "-c", 2048])
    other = own.as_quant(" q3_k ")
    placed = place(other)

    assert other.name == other.model_file == placed.line.value("-m") == "m-Q3_K_M.gguf"
    assert placed.loaded.cards[0].weights_bytes < place(own).loaded.cards[0].weights_bytes
    (note,) = other.notes()
    assert "as llama-quantize would make it in Q3_K_M" in note
    with pytest.raises(BadInputError, match="only planned"):
        other.require_weights()


def test_a_publishers_mix_is_no_quant(engine):
    with pytest.raises(BadInputError, match="-hf REPO:UD-Q4_K_XL"):
        read_request(engine, [skeleton(SPEC)]).as_quant("ud-q4_k_xl")


def test_a_built_in_model_asks_to_plan_again(engine):
    request = read_request(engine, [TINY])
    (note,) = request.notes()
    assert "Plan again with your own file" in note
    request.require_weights()


def test_tensor_split_mode_gets_a_way_on(engine):
    engine.use_cards([Card(2 * GIB)] * 2)
    with pytest.raises(BadInputError, match="Plan with -sm layer"):
        read_request(engine, [TINY, "-sm", "tensor"])
    assert place(read_request(engine, [skeleton(SPEC), "-sm", "layer"])).is_on_card


def lora(name="blk.0.attn_q.weight", a=(2048, 8), b=(8, 2048), architecture="llama"):
    keys = {"general.type": Value("str", "adapter"), "adapter.type": Value("str", "lora")}
    halves = {"a": a, "b": b}.items()
    tensors = [TensorGroup(f"{name}.lora_{half}", list(s), "F16") for half, s in halves if s]
    return skeleton(Spec("lora", architecture, "F16", 0, keys, tensors))


COMPANIONS = {
    "its LoRA": ("--lora", lora, None),
    "its embeddings' LoRA": ("--lora", lambda: lora("token_embd.weight", (8, 32000)), None),
    "another family's": ("--lora", lambda: lora(architecture="qwen3"), "made for a qwen3 model"),
    "a wider model's": ("--lora", lambda: lora(a=(4096, 8)), "is 4096 x 2048 and not 2048 x 2048"),
    "a deeper model's": ("--lora", lambda: lora("blk.9.attn_q.weight"), "has no blk.9.attn_q"),
    "half a LoRA": ("--lora", lambda: lora(b=None), "not half of a pair"),
    "two ranks": ("--lora", lambda: lora(b=(16, 2048)), "differ in rank"),
    "a model for a LoRA": ("--lora", lambda: skeleton(SPEC), "no LoRA adapter"),
    "its projector": ("--mmproj", lambda: projector_skeleton(2048), None),
    "another's projector": (
        "--mmproj",
        lambda: projector_skeleton(2560),
        "2560 wide, and not 2048",
    ),
    "a model for a projector": ("--mmproj", lambda: skeleton(SPEC), "no projector"),
}


def server_starts(*words):
    cards = [Card(8 * GIB, idle=True)]
    flags = ("-c", "512", "-t", "1", "--no-warmup", "-fit", "off", "--port", "0")
    command = [program_path("llama-server", cards), *words, *flags, "--host", "127.0.0.1"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment(cards), **output) as server:
        try:
            return any(b"model loaded" in line for line in server.stdout)
        finally:
            server.kill()


@pytest.mark.parametrize("case", COMPANIONS)
def test_a_companion_is_refused_exactly_where_llama_server_refuses_it(engine, case):
    flag, make, cause = COMPANIONS[case]
    words = ["-m", cut_model(TINY, 4, vocabulary=True), flag, make()]
    assert server_starts(*words) == (cause is None)
    if cause is None:
        assert place(read_request(engine, words)).loaded.fits
    else:
        with pytest.raises(BadInputError, match=f"llama.cpp will refuse it, since .*{cause}"):
            read_request(engine, words)


PAST_LIMITS = [
    ({"ctx-size": 64 * MIB}, "67,108,864 tokens of context are past the limit of 16,777,216"),
    ({"fit-ctx": MAX_CONTEXT + 1}, "past the limit of 16,777,216"),
    ({"parallel": 257}, "257 slots are past the limit of 256"),
    ({"batch-size": 64 * MIB}, "tokens in a batch are past the limit"),
    ({"batch-size": MIB, "ubatch-size": MIB}, "at once are past the limit of 131,072"),
    ({"batch-size": MIB, "ubatch-size": 0}, "at once are past the limit of 131,072"),
    ({"parallel": 65}, "without -c, 65 slots of 262,144 tokens are past the limit"),
    ({"kv-unified-per-slot": 8 * MIB}, "without -c, 4 slots of 8,388,608 tokens"),
]
VARIABLES = {"parallel": "N_PARALLEL", "batch-size": "BATCH", "ubatch-size": "UBATCH"}


@pytest.fixture
def long_model():
    trained = {"llama.context_length": Value("u32", 262144)}
    return skeleton(replace(SPEC, metadata=SPEC.metadata | trained))


@pytest.mark.parametrize("route", ["flag", "variable", "config.ini"])
@pytest.mark.parametrize(("options", "cause"), PAST_LIMITS)
def test_past_a_limit(engine, long_model, users_file, monkeypatch, route, options, cause):
    words = [long_model]
    if route == "config.ini":
        lines = [f"{name} = {value} ; much\r\n" for name, value in options.items()]
        users_file.write_text("".join(["[*]\r\n", *lines]))
    for name, value in options.items():
        if route == "flag":
            words += [f"--{name}", value]
        if route == "variable":
            variable = VARIABLES.get(name, name.upper().replace("-", "_"))
            monkeypatch.setenv(f"LLAMA_ARG_{variable}", str(value))
    with pytest.raises(BadInputError, match=cause):
        read_request(engine, words)


@pytest.mark.parametrize(
    "flags", ["-c 16M", "-np 64", "-np 256 -c 1M", "-np 256 -kvu", "-b 128k -ub 1M", "-b 16M"]
)
def test_at_a_limit(engine, long_model, flags):
    assert read_request(engine, [long_model, *flags.split()]).header.key("block_count") == 4


def test_a_flag_overrides_a_variable_that_is_past_the_limit(engine, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", str(64 * MIB))
    assert read_request(engine, [skeleton(SPEC), "-c", 4096]).settings.context == 4096


def test_ten_times_the_usual_context_is_planned(engine):
    placed = place(read_request(engine, [skeleton(SPEC), "-c", 2_500_000]))
    assert placed.loaded.fits
    assert placed.loaded.context >= 2_500_000


def test_a_folders_other_files_are_skipped_and_its_links_followed(tmp_path):
    folder, elsewhere = tmp_path / "models", tmp_path / "disk"
    folder.mkdir()
    elsewhere.mkdir()
    write_skeleton(SPEC, elsewhere / "model.gguf")
    write_skeleton(replace(SPEC, tensors=[]), folder / "vocabulary.gguf")
    links = {
        "mmproj.gguf": projector_skeleton(2048),
        "lora.gguf": lora(),
        "linked": elsewhere,
        "linked again": elsewhere,
        "linked/back": folder,
        "itself": folder / "itself",
    }
    for name, target in links.items():
        (folder / name).symlink_to(target)
    notes = []

    (job,) = matrix_jobs([folder], tell=notes.append)

    assert job.args[0] == str(folder / "linked" / "model.gguf")
    assert notes == [
        f"Skipped {folder / 'lora.gguf'}, which is a LoRA adapter.",
        f"Skipped {folder / 'mmproj.gguf'}, which is a projector.",
        f"Skipped {folder / 'vocabulary.gguf'}, which is a vocabulary.",
    ]
    (elsewhere / "model.gguf").unlink()
    with pytest.raises(BadInputError, match="holds no model, only a LoRA adapter and a projector"):
        matrix_jobs([folder])


def test_matrix_passes_beside_a_projector(cli, tmp_path):
    (tmp_path / "model.gguf").symlink_to(skeleton(SPEC))
    (tmp_path / "mmproj.gguf").symlink_to(projector_skeleton(2048))
    done = cli("matrix", tmp_path, "--vram", "1200MiB")
    assert done.returncode == 0, done.stderr
    assert "mmproj.gguf, which is a projector" in done.stderr
