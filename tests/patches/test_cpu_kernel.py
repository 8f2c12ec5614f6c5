"""The CPU kernel for a few tokens. With `--slow -s`, the slow checks print their figures."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from fitcheck.engine.installed import lib_dir
from tests.patches.compiling import linking

TYPES = ["q4_0", "q8_0", "mxfp4", "iq4_nl", "iq4_xs", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K"]
TYPES += ["iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
ANNOUNCEMENT = "ggml-cpu: FEW = 1"
OWN_TEST = "tests/test-few-mulmat.cpp"
CMAKE = Path(sys.executable).with_name("cmake")


def run(*command, **variables):
    env = {**os.environ, "GGML_CPU_NO_FEW": "0", **variables}
    return subprocess.run(command, env=env, capture_output=True, text=True)


def compiled(llama_source, name, folder, *options):
    source = llama_source / name
    program = folder / source.stem
    link = [*linking("ggml"), "-pthread"]
    includes = [f"-I{llama_source / each}" for each in ("ggml/include", "include", "common")]
    command = ["c++", "-std=c++17", *includes, source, *options, *link, "-o", program]
    subprocess.run(command, check=True)
    return program


@pytest.fixture(scope="module")
def backend():
    cpu = Path("/proc/cpuinfo")
    if not cpu.exists() or "avx2" not in cpu.read_text().split():
        pytest.skip("the kernel needs AVX2")
    return lib_dir() / "libggml-cpu.so"


@pytest.fixture(scope="module")
def own_test(llama_source, tmp_path_factory):
    return compiled(llama_source, OWN_TEST, tmp_path_factory.mktemp("kernel"), "-O1")


def test_it_equals_the_reference_whatever_the_threads_and_the_batch(own_test, backend):
    done = run(own_test, GGML_BACKEND_PATH=backend)
    assert re.fullmatch(r"\d{4,} checks, 0 failures\n", done.stdout)
    assert (done.returncode, ANNOUNCEMENT in done.stderr) == (0, True)


def test_the_variable_turns_it_off_for_every_type(own_test, backend):
    done = run(own_test, GGML_BACKEND_PATH=backend, GGML_CPU_NO_FEW="1")
    assert re.findall(r"(\w+): the kernel did not run", done.stdout) == TYPES
    assert ANNOUNCEMENT not in done.stderr


@pytest.fixture(scope="module")
def sanitized_backend(llama_source, backend):
    build = llama_source.parents[1] / "kernel" / "sanitized"
    options = [f"-DCMAKE_{each}_FLAGS_RELEASE=-O1 -fsanitize=address" for each in ("C", "CXX")]
    options += ["-DGGML_BACKEND_DL=ON", "-DGGML_NATIVE=OFF", "-DLLAMA_BUILD_COMMON=OFF"]
    options += ["-DGGML_AVX2=ON"]
    with FileLock(build.with_suffix(".lock")):
        configure = [CMAKE, "-S", llama_source, "-B", build, "--log-level=ERROR", *options]
        subprocess.run(configure, check=True)
        subprocess.run([CMAKE, "--build", build, "--target", "ggml-cpu"], check=True)
    return build / "bin" / "libggml-cpu.so"


@pytest.mark.slow
def test_its_own_test_passes_under_the_sanitizer(llama_source, sanitized_backend, tmp_path):
    program = compiled(llama_source, OWN_TEST, tmp_path, "-O1", "-fsanitize=address")
    done = run(program, GGML_BACKEND_PATH=sanitized_backend)
    assert (done.returncode, ANNOUNCEMENT in done.stderr) == (0, True), done.stdout + done.stderr


@pytest.fixture(scope="module")
def backend_ops(llama_source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ops")
    runtime = ["-Wl,--no-as-needed", "-lasan"]  # which a sanitized backend must find loaded
    return compiled(llama_source, "tests/test-backend-ops.cpp", folder, *runtime)


def every_count_of_tokens(llama_source):
    """Cases for test-backend-ops' --test-file, since its own skip most counts."""
    ops = re.findall(
        r"^ +(GGML_OP_\w+)(?: = 0)?,",
        (llama_source / "ggml/include/ggml.h").read_text(),
        re.MULTILINE,
    )
    n_rows = 19
    for name in TYPES:
        kind = GGMLQuantizationType[name.upper()]
        block, block_bytes = GGML_QUANT_SIZES[kind]
        k = 768 + block
        row_bytes = k // block * block_bytes
        weights = [kind.value, k, n_rows, 1, 1, block_bytes, row_bytes, *[row_bytes * n_rows] * 2]
        for n in range(1, 33):
            result = [ops.index("GGML_OP_MUL_MAT"), 0, n_rows, n, 1, 1, 0]
            tokens = [0, k, n, 1, 1, 4, 4 * k, *[4 * k * n] * 2]
            yield " ".join(map(str, [*result, 2, *weights, *tokens, "-"]))


@pytest.mark.slow
@pytest.mark.parametrize("library", ["backend", "sanitized_backend"])
def test_upstreams_products_pass(backend_ops, library, llama_source, tmp_path, request):
    cases = tmp_path / "cases.txt"
    cases.write_text("\n".join(every_count_of_tokens(llama_source)))
    # Up to 32 tokens, and no matrices that take minutes to quantize.
    small = rf"type_a=({'|'.join(TYPES)}),type_b=f32,(n_mats=\d,.*)?m=\d{{1,3}},n=([12]?\d|3[012]),"
    # A file's cases leave their sentinels uninitialized, and fail if those happen to hold a NaN.
    filled = "malloc_fill_byte=65:max_malloc_fill_size=1000000000"
    for selection in (["--test-file", cases], ["-o", "MUL_MAT,MUL_MAT_ID", "-p", small]):
        path = request.getfixturevalue(library)
        done = run(
            backend_ops, "-b", "CPU", *selection, GGML_BACKEND_PATH=path, ASAN_OPTIONS=filled
        )
        passed = re.search(r"(\d{3,})/\1 tests passed", done.stdout)
        assert passed, done.stdout[-2000:] + done.stderr
        assert (done.returncode, ANNOUNCEMENT in done.stderr) == (0, True)
        print(library, selection[0], passed[0])


@pytest.fixture(scope="module")
def tools(llama_source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    return {
        name: compiled(
            llama_source,
            f"tools/{name}/{name}.cpp",
            folder,
            *(llama_source / f"tools/{name}/main.cpp", "-lllama-common", "-lllama"),
        )
        for name in ("quantize", "perplexity")
    }


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["Q8_0", "Q4_K_M", "IQ4_XS"])
def test_perplexity_moves_no_more_than_by_rounding(
    backend, tools, smollm2_model, llama_source, tmp_path, quant
):
    """Another order of additions flips some roundings of the next layer's activations."""
    model = tmp_path / "model.gguf"
    quantize = [tools["quantize"], "--allow-requantize", smollm2_model, model, quant, "1"]
    assert run(*quantize, GGML_BACKEND_PATH=backend).returncode == 0

    def perplexity(*flags, off):
        text = ["-f", llama_source / "CONTRIBUTING.md", "-c", "256", "-b", "256", "--chunks", "4"]
        command = [tools["perplexity"], "-m", model, *text, "-t", "1", "-lv", "5", *flags]
        log = run(*command, GGML_BACKEND_PATH=backend, GGML_CPU_NO_FEW=str(int(off))).stderr
        assert (ANNOUNCEMENT in log) != off
        return float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])

    ours = perplexity("-ub", "4", "--no-repack", off=False)
    plain = perplexity("-ub", "4", "--no-repack", off=True)
    others = [perplexity("-ub", "4", off=True), perplexity("-ub", "256", "--no-repack", off=True)]
    print(quant, "ours", ours, "off", plain, "off, repacked and in one batch", others)
    assert ours == pytest.approx(plain, rel=0.02)
