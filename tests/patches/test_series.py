"""The series against pristine llama.cpp: `git am`, the export, the build and `fitcheck patch`."""

import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from fitcheck.engine.installed import lib_dir
from fitcheck.programs import patching
from fitcheck.programs.patching import UPSTREAM_COMMIT
from tests.patches.compiling import compile_in, linking

ROOT = Path(__file__).parents[2]
SERIES = sorted((ROOT / "patches").glob("*.patch"))
TOUCHED = set(re.findall(r"^\+\+\+ b/(.+)$", "".join(map(Path.read_text, SERIES)), re.MULTILINE))
NEEDS = {
    number: re.findall(r"\d{4}", needs)
    for number, needs in re.findall(
        r"^\| (\d{4}) \| (.+?) \|", (ROOT / "patches/README.md").read_text(), re.MULTILINE
    )
}
ORDERING = ("0001", "0002")
OPTIONAL = [number for number in NEEDS if number not in ORDERING]


def files_of(tree):
    return {str(p.relative_to(tree)): p.read_bytes() for p in tree.rglob("*") if p.is_file()}


@pytest.fixture
def checkout(llama_source, tmp_path):
    """The files of unpatched llama.cpp that the series touches."""
    tree = tmp_path / "my llama.cpp"
    for name in [*TOUCHED, "include/llama.h"]:
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(llama_source / name, tree / name)
    for patch in reversed(SERIES):
        subprocess.run(["git", "apply", "--reverse", patch], cwd=tree, check=True)
    assert (tree / "common/fit.cpp").read_bytes() == (llama_source / "stock/fit.cpp").read_bytes()
    return tree


@pytest.fixture
def script(tmp_path):
    """Runs a copy of the script, so that an export cannot touch the project's own patches."""
    for folder in ("scripts", "patches"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    command = [sys.executable, tmp_path / "scripts" / "llama_source.py"]
    return lambda *words: subprocess.run([*command, *words], capture_output=True, text=True)


def test_git_am_then_export_changes_nothing(checkout, script, tmp_path):
    assert script("edit", tmp_path / "edit", "--source", checkout).returncode == 0
    for patch in (tmp_path / "patches").glob("*.patch"):
        patch.unlink()
    assert script("export", tmp_path / "edit").returncode == 0
    assert files_of(tmp_path / "patches") == files_of(ROOT / "patches")


def test_git_am_works_where_git_checks_out_windows_line_endings(checkout, llama_source, tmp_path):
    def git(*words):
        settings = ["-c", "core.autocrlf=true", "-c", "user.name=a", "-c", "user.email=a@b.invalid"]
        subprocess.run(["git", *settings, *words], cwd=checkout, check=True, capture_output=True)

    def for_windows(path):
        return path.read_bytes().replace(b"\n", b"\r\n")

    for name in files_of(checkout):
        (checkout / name).write_bytes(for_windows(checkout / name))
    for patch in SERIES:
        (tmp_path / patch.name).write_bytes(for_windows(patch))
    git("init")
    git("add", "--all")
    git("commit", "--message", "unpatched")
    git("am", *(tmp_path / patch.name for patch in SERIES))
    for name in TOUCHED:
        assert (checkout / name).read_bytes() == for_windows(llama_source / name)


@pytest.mark.parametrize("archive", [None, "gztar", "zip"])
def test_the_build_takes_a_users_source_and_leaves_it_untouched(
    checkout, script, tmp_path, llama_source, archive
):
    before = files_of(checkout)
    source = checkout
    if archive:
        source = shutil.make_archive(tmp_path / "packed", archive, tmp_path, checkout.name)

    assert script("prepare", tmp_path / "built", "--source", source).returncode == 0

    built = files_of(tmp_path / "built")
    assert all(built[name] == (llama_source / name).read_bytes() for name in TOUCHED)
    assert files_of(checkout) == before


def test_fitcheck_patch_applies_once(cli, checkout, llama_source):
    assert cli("patch", checkout).returncode == 0
    patched = files_of(checkout)
    assert all(patched[name] == (llama_source / name).read_bytes() for name in TOUCHED)

    assert "already" in cli("patch", checkout).stdout
    assert files_of(checkout) == patched


def test_fitcheck_patch_completes_a_series_that_was_begun(cli, checkout, llama_source):
    for patch in SERIES[:2]:
        subprocess.run(["git", "apply", patch], cwd=checkout, check=True)
    assert cli("patch", checkout).returncode == 0
    assert all((checkout / n).read_bytes() == (llama_source / n).read_bytes() for n in TOUCHED)


def test_a_conflict_in_a_later_patch_changes_nothing_and_is_named(cli, checkout):
    (checkout / "tools/fit-params/fit-params.cpp").write_text("int main() {}\n")
    before = files_of(checkout)

    done = cli("patch", checkout)

    assert done.returncode == 1
    assert "tools/fit-params/fit-params.cpp" in done.stderr
    assert f"git -C llama.cpp checkout {UPSTREAM_COMMIT}" in done.stderr
    assert files_of(checkout) == before


def git(tree, *words):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words]
    return subprocess.check_output(command, cwd=tree, text=True).strip()


def commit(tree, old=None, new=None):
    """Commits the tree, after a change to fit.cpp, and returns the commit."""
    if old:
        text = (tree / "common/fit.cpp").read_text()
        assert text.count(old) == 1
        (tree / "common/fit.cpp").write_text(text.replace(old, new))
    git(tree, "init", "--quiet")
    git(tree, "add", "--all")
    git(tree, "commit", "--quiet", "--message", "upstream")
    return git(tree, "rev-parse", "HEAD")


# Two lines from the ladder's call, so within the context of its hunk.
NEARBY = "for a dense model simply fill full layers", "for a dense model fill whole layers"
CONFLICTING = "extra, enum ggml_log_level log_level) {", "extra, int log_level) {"


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"], ids=["LF", "CRLF"])
def test_a_later_commit_is_merged_three_ways(cli, checkout, llama_source, newline):
    commit(checkout)
    commit(checkout, *NEARBY)
    file = checkout / "common/fit.cpp"
    file.write_bytes(file.read_bytes().replace(b"\n", newline))
    history = files_of(checkout / ".git")

    assert cli("patch", checkout).returncode == 0

    expected = (llama_source / "common/fit.cpp").read_text().replace(*NEARBY)
    assert file.read_bytes() == expected.encode().replace(b"\n", newline)
    assert files_of(checkout / ".git") == history
    assert "already" in cli("patch", checkout).stdout


def test_a_clone_without_the_pin_cannot_merge_and_is_told_to_fetch_it(cli, checkout, tmp_path):
    commit(checkout)
    commit(checkout, *NEARBY)
    git(tmp_path, "clone", "--quiet", "--depth", "1", checkout.as_uri(), "shallow")
    done = cli("patch", tmp_path / "shallow")
    assert (done.returncode, "fetch --unshallow" in done.stderr) == (1, True)


def test_a_failed_merge_changes_nothing_and_its_command_reaches_the_pin(checkout, monkeypatch):
    monkeypatch.setattr(patching, "UPSTREAM_COMMIT", commit(checkout))
    commit(checkout, *CONFLICTING)
    (checkout / "common/fit-ladder.cpp").write_text("// of an earlier series\n")
    before = files_of(checkout)

    with pytest.raises(patching.PatchConflictError, match=r"common/fit\.cpp") as conflict:
        patching.apply_series(checkout)

    assert files_of(checkout) == before
    subprocess.run(str(conflict.value).splitlines()[-1], shell=True, check=True)
    assert set(patching.apply_series(checkout)) == TOUCHED


def test_a_folder_that_is_no_checkout(cli, tmp_path):
    done = cli("patch", tmp_path)
    assert (done.returncode, "not a llama.cpp checkout" in done.stderr) == (2, True)


def test_the_index_lists_each_patch():
    assert list(NEEDS) == [patch.name[:4] for patch in SERIES]


def test_a_rebase_meets_at_most_65_hunks_outside_llama_bench():
    ours, hunks = set(), Counter()
    for patch in SERIES:
        for diff in re.split(r"^diff --git a/", patch.read_text(), flags=re.MULTILINE)[1:]:
            name = diff.split()[0]
            if "\nnew file mode " in diff:
                ours.add(name)
            elif name not in ours:
                hunks[patch, "llama-bench" in name] += diff.count("\n@@ ")

    assert [patch for patch, is_bench in hunks if is_bench] == [SERIES[-1]]
    assert 0 < sum(count for (_, is_bench), count in hunks.items() if not is_bench) <= 65


def test_of_ggml_only_the_cpu_backend_is_touched():
    """So a GPU backend from unpatched llama.cpp works beside our programs."""
    of_ggml = [name for name in TOUCHED if name.startswith("ggml/")]
    assert of_ggml and all(name.startswith("ggml/src/ggml-cpu/") for name in of_ggml)


def test_the_pin_is_one_commit_everywhere():
    pages = ("README.md", "docs/install.md")
    for name in ("patches/upstream.txt", "patches/README.md", "cmake/llama.cmake", *pages):
        assert UPSTREAM_COMMIT in (ROOT / name).read_text()


def apply_without(checkout, dropped):
    """Applies the series as the index says, less these patches and those that need them."""
    gone = set(dropped)
    for patch in SERIES:
        if gone & {patch.name[:4], *NEEDS[patch.name[:4]]}:
            gone.add(patch.name[:4])
        else:
            subprocess.run(["git", "apply", "-C0", patch], cwd=checkout, check=True)


@pytest.mark.parametrize("kept", OPTIONAL)
def test_a_patch_applies_with_only_those_that_it_needs(checkout, kept):
    needed = {kept}
    for number in reversed(NEEDS):
        if number in needed:
            needed |= set(NEEDS[number])
    before = files_of(checkout)
    apply_without(checkout, set(NEEDS) - needed)
    assert files_of(checkout) != before


@pytest.mark.slow(but=r"\+")
@pytest.mark.parametrize("dropped", [*([n] for n in OPTIONAL), OPTIONAL], ids="+".join)
def test_an_optional_patch_can_be_dropped(checkout, llama_source, dropped):
    # An untouched header must not find the fully patched ones beside it.
    patterns = ("common/*.h", "src/**/*.h", "tools/mtmd/**/*.h")
    for header in (header for pattern in patterns for header in llama_source.glob(pattern)):
        if str(name := header.relative_to(llama_source)) not in TOUCHED:
            (checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(header, checkout / name)
    before = files_of(checkout)

    apply_without(checkout, dropped)

    changed = [name for name, text in files_of(checkout).items() if text != before.get(name)]
    sources = [name for name in changed if name.endswith(".cpp")]
    assert "common/fit-ladder.cpp" in sources
    compile_in(checkout, llama_source, "-fsyntax-only", *sources)


@pytest.mark.parametrize("name", ["test-fit-ladder", "test-kv-lend"])
def test_the_series_own_test_passes(llama_source, tmp_path, name):
    link = linking("llama-common", "llama", "ggml")
    compile_in(tmp_path, llama_source, llama_source / f"tests/{name}.cpp", "-O1", *link)
    # ggml looks for its CPU backend in the working directory.
    done = subprocess.run([tmp_path / "a.out"], cwd=lib_dir(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"assertions : [1-9]", done.stdout)
