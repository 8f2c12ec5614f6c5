"""The commands of version 0.1.0 keep their flags, exit codes and JSON, and its files open."""

import re
import shlex

import pytest

from tests.released import samples
from tests.released.frozen import broken, released

FLAGS, EXITS = released("flags"), released("exits")
# What a user may name, as each command's help lists it.
CHOICES = {
    "bench": "depth context map memory ffn ffn-only weights layers "
    "pr-ladder n-cpu-ffn layer-by-layer",
    "exec": "llama-server llama-bench llama-fit-params",
    "plan": "llama-server llama-bench preset koboldcpp",
    "verify": "matrix unchanged architectures options sleep generated",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return samples.furnish(tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags_and_choices(cli, command):
    done = cli(command, "--help")
    assert done.returncode == 0, done.stderr
    assert samples.flags_in(done.stdout).items() >= FLAGS[command].items()
    words = re.findall(r"[\w-]+", re.sub(r"(?<=\w-)\n +", "", done.stdout))
    assert set(words) >= set(CHOICES.get(command, "").split())


@pytest.mark.parametrize("line", samples.EXIT_SAMPLES)
def test_a_command_line_keeps_its_exit_code(cli, folder, line):
    done = cli(*shlex.split(line), cwd=folder)
    assert done.returncode == EXITS[line], done.stderr
    assert "Traceback" not in done.stderr  # which exits 1 as well


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * sample.is_slow)
        for name, sample in samples.JSON_SAMPLES.items()
    ],
)
def test_json_keeps_what_was_released(cli, folder, name):
    sample = samples.JSON_SAMPLES[name]
    exit_code, today = samples.answer(cli, sample, folder)
    assert broken(name, today) == {}
    assert exit_code == sample.exit_code


def test_saved_results_of_every_kind_are_drawn(cli, folder):
    files = [f"{name}_format_1.json" for name in samples.SAVED_RESULTS]
    done = cli("charts", *files, "--out", "charts", cwd=folder)
    assert done.returncode == 0, done.stderr
    drawn = {path.name: path.read_bytes()[:4] for path in (folder / "charts").iterdir()}
    assert drawn.items() >= dict.fromkeys(released("charts"), b"\x89PNG").items()
