"""Run a few tests with each dependency at the oldest version that pyproject.toml allows.

The old versions go in a folder that comes first on the path, so nothing is compiled again.
Arguments go to pytest, in place of the quick subset.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ROOT / "build" / "floors"
# Between them, these use every dependency. A new dependency needs one of its tests here.
QUICK_SUBSET = (
    "test_bad_input.py",
    "test_builtin.py",
    "test_engine.py",
    "test_hardware.py",
    "test_help.py",
    "test_launchers.py",
    "test_remote.py",
    "test_saved_results.py",
    "test_server_failures.py",
)


def at_floor(dependency: str) -> str:
    requirement = Requirement(dependency)
    floors = [clause.version for clause in requirement.specifier if clause.operator == ">="]
    if not floors:
        sys.exit(f"pyproject.toml gives {requirement.name} no floor: write {requirement.name}>=N")
    requirement.specifier &= f"=={floors[0]}"
    return str(requirement)


def find_test(name: str) -> str:
    paths = list((ROOT / "tests").rglob(name))
    if len(paths) != 1:
        sys.exit(f"tests/ has {len(paths)} files named {name}: correct QUICK_SUBSET in {__file__}")
    return str(paths[0])


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = [at_floor(dependency) for dependency in project["dependencies"]]
    tests = sys.argv[1:] or [find_test(name) for name in QUICK_SUBSET]

    shutil.rmtree(PACKAGES, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    if subprocess.run([*pip, "--no-compile", "--target", PACKAGES, *pins]).returncode:
        sys.exit("The floors cannot be installed together.")
    print("Testing with", *sorted(path.stem for path in PACKAGES.glob("*.dist-info")), flush=True)
    # A newer version, further down the path, may announce a pytest plugin that the old one lacks.
    env = {**os.environ, "PYTHONPATH": str(PACKAGES), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    # Old packages call what their own dependencies have since deprecated. Python hides that.
    pytest = [sys.executable, "-m", "pytest", "-W", "ignore::DeprecationWarning"]
    sys.exit(subprocess.run([*pytest, *tests], env=env, cwd=ROOT).returncode)


if __name__ == "__main__":
    main()
