import subprocess

from fitcheck.engine.installed import lib_dir

FOLDERS = (
    *(".", "common", "src", "include", "vendor", "tests"),
    *("ggml/include", "ggml/src", "ggml/src/ggml-cpu"),
    *("tools/fit-params", "tools/mtmd", "tools/server"),
)


def linking(*libraries):
    """The flags that link to these of the installed libraries, and to ggml-base."""
    (base,) = lib_dir().glob("libggml-base.*")
    return [f"-L{lib_dir()}", f"-Wl,-rpath,{lib_dir()}", *(f"-l{each}" for each in libraries), base]


def compile_in(tree, llama_source, *words):
    """Files that `tree` lacks come from the llama.cpp that was built."""
    includes = [f"-I{root / folder}" for root in (tree, llama_source) for folder in FOLDERS]
    command = ["c++", "-std=c++17", "-Wall", "-Werror", "-Wno-unused-function", *includes, *words]
    done = subprocess.run(command, cwd=tree, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
