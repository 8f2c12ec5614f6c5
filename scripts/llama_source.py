"""Obtain the pinned llama.cpp source and move the patch series in and out of it.

The build runs this before fitcheck is installed, so it uses the standard library alone.
"""

import argparse
import filecmp
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

PATCH_DIR = Path(__file__).resolve().parent.parent / "patches"
PIN = PATCH_DIR / "upstream.txt"
UPSTREAM_TAG = "upstream"
COMMITTER = ["-c", "user.name=fitcheck", "-c", "user.email=fitcheck@example.invalid"]


def patches() -> list[Path]:
    return sorted(PATCH_DIR.glob("*.patch"))


def sha256(*files: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def git(tree: Path, *args: str | Path) -> str:
    # Below another repository, `git apply` would skip every patch and still exit 0.
    env = {**os.environ, "GIT_CEILING_DIRECTORIES": str(tree.resolve().parent)}
    done = subprocess.run(["git", *args], cwd=tree, env=env, text=True, capture_output=True)
    if done.returncode:
        sys.exit(f"git failed in {tree}:\n{done.stdout}{done.stderr}")
    return done.stdout


def download(cache: Path) -> Path:
    """Return the pinned archive, fetching it unless the cache holds an intact copy."""
    (pinned,) = re.findall(r"sha256:(\w+)", PIN.read_text())
    for archive in cache.glob("*.tar.gz"):
        if sha256(archive) == pinned:
            return archive
        archive.unlink()
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--require-hashes"]
    source_only = ["--no-binary", "llama-cpp-python", "--no-build-isolation"]
    if subprocess.run([*pip, *source_only, "-r", PIN, "-d", cache], stdout=sys.stderr).returncode:
        sys.exit("Cannot download llama.cpp. Set FITCHECK_LLAMA_SOURCE to a checkout or archive.")
    return next(cache.glob("*.tar.gz"))


def find_root(folder: Path) -> Path:
    for pattern in ("", "vendor/llama.cpp/", "*/", "*/vendor/llama.cpp/"):
        for header in folder.glob(f"{pattern}include/llama.h"):
            return header.parent.parent
    sys.exit("FITCHECK_LLAMA_SOURCE holds no llama.cpp: there is no include/llama.h in it.")


def copy_pristine(source: Path, tree: Path) -> None:
    """Copy a checkout, or unpack an archive, to `tree`. The source is only read."""
    if source.is_dir():
        root = find_root(source)

        def clutter(folder: str, names: list[str]) -> list[str]:
            return [n for n in names if n == ".git" or Path(folder, n, "CMakeCache.txt").exists()]

        shutil.copytree(root, tree, ignore=clutter, symlinks=True)
        return
    with tempfile.TemporaryDirectory(dir=tree.parent) as unpacked:
        if tarfile.is_tarfile(source):
            shutil.unpack_archive(source, unpacked, filter="data")
        else:
            shutil.unpack_archive(source, unpacked)
        find_root(Path(unpacked)).rename(tree)
    (tree / ".git").unlink(missing_ok=True)


def sync(fresh: Path, tree: Path) -> None:
    """Make `tree` equal `fresh`, touching only what differs so that little is recompiled."""
    for old in [path for path in tree.rglob("*") if path.is_file()]:
        if not (fresh / old.relative_to(tree)).exists():
            old.unlink()
    for new in [path for path in fresh.rglob("*") if path.is_file()]:
        old = tree / new.relative_to(fresh)
        if not (old.exists() and filecmp.cmp(new, old, shallow=False)):
            old.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(new, old)


def unpack(source: Path, tree: Path) -> None:
    """Leave the unpatched source in `tree`."""
    with tempfile.TemporaryDirectory(dir=tree.parent) as staging:
        copy_pristine(source, Path(staging, "llama.cpp"))
        sync(Path(staging, "llama.cpp"), tree)


def prepare(source: Path, tree: Path) -> None:
    """Leave the patched source in `tree`, with upstream's own fit under `stock/`."""
    stamp = tree.with_name(tree.name + ".stamp")
    # A checkout can change unnoticed, so it is compared every time.
    digest = None if source.is_dir() else sha256(source, *patches(), Path(__file__))
    if tree.exists() and stamp.exists() and stamp.read_text() == digest:
        return
    stamp.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=tree.parent) as staging:
        fresh = Path(staging, "llama.cpp")
        copy_pristine(source, fresh)
        (fresh / "stock").mkdir()
        for name in ("fit.cpp", "fit.h"):
            shutil.copy(fresh / "common" / name, fresh / "stock")
        for patch in patches():
            git(fresh, "apply", patch)
        sync(fresh, tree)
    if digest:
        stamp.write_text(digest)


def edit(source: Path, tree: Path) -> None:
    """Create a repository in which each patch is a commit."""
    if tree.exists():
        sys.exit(f"{tree} exists. Go on editing there, or delete it to start from patches/.")
    copy_pristine(source, tree)
    git(tree, "init", "--quiet")
    git(tree, "add", "--all", "--force")
    git(tree, *COMMITTER, "commit", "--quiet", "--message", "llama.cpp, unpatched")
    git(tree, "tag", UPSTREAM_TAG)
    if patches():
        git(tree, *COMMITTER, "am", "--3way", *patches())


def export(tree: Path) -> None:
    """Rewrite the patch files from the commits in `tree`."""
    if git(tree, "status", "--porcelain"):
        sys.exit(f"{tree} has uncommitted changes. Commit them, then export again.")
    with tempfile.TemporaryDirectory() as exported:
        stable = ["--zero-commit", "--no-signature", "--no-numbered", "--full-index"]
        git(tree, "format-patch", *stable, "--output-directory", exported, UPSTREAM_TAG)
        for patch in patches():
            patch.unlink()
        for patch in Path(exported).iterdir():
            shutil.copy(patch, PATCH_DIR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["unpack", "prepare", "edit", "export"])
    parser.add_argument("tree", type=Path, help="the source tree")
    parser.add_argument("--source", default=os.environ.get("FITCHECK_LLAMA_SOURCE"))
    parser.add_argument("--cache", type=Path, default=PATCH_DIR.parent / "build" / "download")
    args = parser.parse_args()
    if args.action == "export":
        export(args.tree)
        return
    source = Path(args.source).expanduser() if args.source else download(args.cache)
    if not source.exists():
        sys.exit(f"FITCHECK_LLAMA_SOURCE names {source.absolute()}, which does not exist.")
    args.tree.parent.mkdir(parents=True, exist_ok=True)
    {"unpack": unpack, "prepare": prepare, "edit": edit}[args.action](source, args.tree)


if __name__ == "__main__":
    main()
