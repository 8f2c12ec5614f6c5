"""Check that the patched tree is a whole llama.cpp: its default build, its tests, and Windows DLLs.

A warning or a failed test counts only if unpatched llama.cpp lacks it, so of that tree only as much
is built as there is to explain. Nothing is downloaded but the pinned source.
The DLLs need Debian's g++-mingw-w64-x86-64-posix.
"""

import argparse
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from llama_source import PATCH_DIR, download, unpack

WORK = PATCH_DIR.parent / "build" / "upstream"
TREE = WORK / "llama.cpp"
PLATFORMS = ["native", "windows"]
OPTIONS = [
    "-GNinja",
    "-DBUILD_SHARED_LIBS=ON",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DCMAKE_C_FLAGS_RELEASE=-O0 -DNDEBUG",
    "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG",
    f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={Path(__file__).resolve().with_suffix('.cmake')}",
]
WINDOWS_OPTIONS = [f"--toolchain={PATCH_DIR.parent / 'cmake' / 'mingw.cmake'}", "-DGGML_CPU=OFF"]
WINDOWS_TARGETS = ["llama-fit-params", "llama-bench"]  # they link every library that is touched
# These fetch from the network, or need a model that is fetched, or test the Python converter.
SKIPPED_TESTS = "download|ggml-vocabs|test-arg-parser|test-thread-safety|test-eval-callback"
SKIPPED_LABELS = "model|python"


def prepare(source: Path, *, patched: bool) -> None:
    unpack(source, TREE)
    if patched:
        subprocess.run([sys.executable, "-P", "-m", "fitcheck", "patch", TREE], check=True)


@dataclass(frozen=True)
class Build:
    name: str
    options: list[str]

    def run(self, *command: str | Path, check: bool = True) -> str:
        log = WORK / f"{self.name}.log"
        with log.open("a+", errors="replace") as out:
            start = out.tell()
            done = subprocess.run(command, cwd=WORK, stdout=out, stderr=subprocess.STDOUT)
            if check and done.returncode:
                sys.exit(f"{command[0]} failed: see {log}")
            out.seek(start)
            return out.read()

    def configure(self) -> set[str]:
        """Start afresh, since ccache repeats a warning and ninja would not. Returns the targets."""
        shutil.rmtree(WORK / self.name, ignore_errors=True)
        (WORK / f"{self.name}.log").unlink(missing_ok=True)
        self.run("cmake", "-S", TREE, "-B", self.name, *OPTIONS, *self.options)
        listed = self.run("ninja", "-C", self.name, "-t", "targets", "all")
        return {line.partition(": ")[0] for line in listed.splitlines()}

    def warnings(self, targets: Iterable[str]) -> set[tuple[str, str]]:
        """Each with what was being built, and without its line number, which a patch shifts."""
        found, target = set(), ""
        for line in self.run("ninja", "-C", self.name, *targets).splitlines():
            if re.match(r"\[\d+/\d+\]", line):
                target = line.split()[-1]
            elif ": warning: " in line:
                found.add((target, re.sub(r":\d+", "", line)))
        return found

    def failed_tests(self, *selection: str) -> set[str]:
        report = WORK / self.name / "ctest.xml"
        options = ["--test-dir", self.name, *selection, "-FA", "download", "--timeout", "7200"]
        self.run("ctest", *options, "--output-junit", report, check=False)
        tests = list(ElementTree.parse(report).iter("testcase"))
        failed = {test.attrib["name"] for test in tests if test.get("status") != "run"}
        print(f"{self.name}: {len(tests) - len(failed)} of {len(tests)} tests pass")
        return failed


def new_faults(platform: str, source: Path) -> list[str]:
    is_native = platform == "native"
    options, targets = ([], ["all"]) if is_native else (WINDOWS_OPTIONS, WINDOWS_TARGETS)
    ours, theirs = (Build(f"{platform}-{tree}", options) for tree in ("patched", "unpatched"))

    prepare(source, patched=True)
    ours.configure()
    warnings = ours.warnings(targets)
    libraries = sorted(path.name for path in (WORK / ours.name).rglob("*.dll"))
    print(f"{ours.name}: built {', '.join(targets + libraries)}; {len(warnings)} warnings")
    failed = ours.failed_tests("-E", SKIPPED_TESTS, "-LE", SKIPPED_LABELS) if is_native else set()

    if warnings or failed:
        prepare(source, patched=False)
        warned = theirs.configure() & {target for target, _ in warnings}
        if warned or failed:
            warnings -= theirs.warnings(targets if failed else warned)
        if failed:
            failed -= theirs.failed_tests("-R", f"^({'|'.join(failed)})$")
    return sorted([*(text for _, text in warnings), *(f"{test} fails" for test in failed)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PLATFORMS)
    only = parser.parse_args().only
    names = [only] if only else PLATFORMS
    WORK.mkdir(parents=True, exist_ok=True)
    source = download(WORK.parent / "download")
    faults = [fault for name in names for fault in new_faults(name, source)]
    if faults:
        sys.exit("\n".join(["New with the patches:", *faults]))
    print("The patches add no warning and fail no test.")


if __name__ == "__main__":
    main()
