"""Writes the fixtures from an installed release. It never overwrites one.

python -m tests.released.take_snapshots RELEASE/.venv/bin/python [FIXTURE...]
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.released import samples
from tests.released.samples import EXIT_SAMPLES, FIXTURES, JSON_SAMPLES

LINE_WIDTH = 200


def formatted(value, indent=""):
    """JSON with each short object, and each list of plain values, on one line."""
    line, inner = json.dumps(value, ensure_ascii=False), indent + " "
    if len(line) > LINE_WIDTH and isinstance(value, dict):
        fields = [f"{inner}{json.dumps(k)}: {formatted(v, inner)}" for k, v in value.items()]
        return "{\n" + ",\n".join(fields) + f"\n{indent}}}"
    if len(line) > LINE_WIDTH and isinstance(value, list) and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + formatted(v, inner) for v in value) + f"\n{indent}]"
    return line


def take(python, names, folder):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    clean |= {"FITCHECK_CACHE": str(folder / "cache"), "XDG_CONFIG_HOME": str(folder / "config")}

    def run(*words, env=None, cwd=folder):
        env = clean | (env or {})
        command = [python, "-P", *words]
        return subprocess.run(command, capture_output=True, text=True, env=env, cwd=cwd)

    def cli(*words, **where):
        return run("-m", "fitcheck", *words, **where)

    def snapshot(name):
        if name == "api":
            return samples.portable(json.loads(run(Path(__file__).with_name("api.py")).stdout))
        if name == "flags":
            commands = samples.commands_in(cli("--help").stdout)
            return {each: samples.flags_in(cli(each, "--help").stdout) for each in commands}
        if name == "exits":
            return {line: cli(*shlex.split(line)).returncode for line in EXIT_SAMPLES}
        if name == "charts":
            files = [f"{each}_format_1.json" for each in samples.SAVED_RESULTS]
            return cli("charts", *files, "--out", ".").stdout.split()
        code, printed = samples.answer(cli, JSON_SAMPLES[name], folder)
        assert code == JSON_SAMPLES[name].exit_code, f"{name} exits {code}"
        return printed

    for name in names or ("flags", "exits", "api", "charts", *JSON_SAMPLES):
        if not (path := FIXTURES / f"{name}.json").exists():
            path.write_text(formatted(snapshot(name)) + "\n", encoding="utf-8")
            print(path.name, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        take(Path(sys.argv[1]).absolute(), sys.argv[2:], samples.furnish(Path(scratch)))
