"""What we write for a shell, and what we read from its scripts, against the real one."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from urllib.parse import unquote

import pytest

from fitcheck.evidence.verify.shapes import cut_model
from fitcheck.formats.cmd import Cmd
from fitcheck.formats.powershell import PowerShell
from fitcheck.formats.sh import Sh
from tests.formats.shells import joined, split
from tests.wine import wine_variables

AWKWARD = [
    r"(^(blk\.(0|1)\.(ffn_up\.weight|ffn_down\.weight))$)=CPU",
    '{"a": "b|c & (d)^", "e": 100}',
    'one " quote | odd',
    "100% of %PATH% and $HOME, `x` <y> !z! ; #",
    "it's",
    "C:\\a b\\",
    'a\\"b',
    "3,1",
    "-1.5",
    "007",
    "@a",
    "a\ttab",
    "",
]
PRINTER = "import json, sys; print(json.dumps(sys.argv[1:]))"
WINDOWS_PRINTER = """
for (var n = 0; n < WScript.Arguments.length; n++)
    WScript.Echo("=" + encodeURIComponent(WScript.Arguments.Item(n)));
"""


def output(command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def in_bash(line, folder):
    return json.loads(
        output(["bash", "-c", f"{joined(Sh, [sys.executable, '-c', PRINTER])} {line}"])
    )


def in_powershell(line, folder):
    (folder / "a.ps1").write_text(f"{joined(PowerShell, [sys.executable, '-c', PRINTER])} {line}")
    quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
    quiet |= {"DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1", "HOME": str(folder)}
    return json.loads(output(["pwsh", "-NoProfile", folder / "a.ps1"], env=os.environ | quiet))


def in_cmd(line, folder):
    (folder / "print.js").write_text(WINDOWS_PRINTER)
    (folder / "a.bat").write_text(f"@cscript //nologo print.js {line}\n", newline="\r\n")
    text = output(["wine", "cmd", "/c", "a.bat"], cwd=folder, env=os.environ | wine_variables())
    return [unquote(row[1:]) for row in text.splitlines() if row.startswith("=")]


SHELLS = {
    "llama-server": (Sh, "bash", in_bash),
    "powershell": (PowerShell, "pwsh", in_powershell),
    "cmd": (Cmd, "wine", in_cmd),
}


@pytest.fixture(params=SHELLS)
def real(request, tmp_path):
    """The export's name, its shell, and the words that the real shell makes of a line."""
    shell, program, run = SHELLS[request.param]
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    return request.param, shell, lambda line: run(line, tmp_path)


def test_awkward_words_reach_the_program(real):
    _, shell, run = real
    line = joined(shell, ["program", *AWKWARD])
    assert run(line) == ["program", *AWKWARD]
    assert split(shell, line) == [["program", *AWKWARD]]


def test_an_export_reaches_the_program_as_planned(real, cli, monkeypatch):
    to, _, run = real
    monkeypatch.setenv("KEY", "a key")
    model = shlex.quote(str(cut_model("tinyllama-1.1b-q4_k_m", 6)))
    typed = f"""llama-server -m {model} -c 2k -fitt 50 --api-key "$KEY" --alias '{AWKWARD[1]}'"""
    planned = json.loads(cli("plan", typed, "--vram", "250MiB", "--json").stdout)["args"]
    assert set("|^(") <= set(planned[planned.index("-ot") + 1])
    line = cli("plan", typed, "--vram", "250MiB", "--to", to).stdout.strip()
    assert run(line) == ["llama-server", *(word.replace("$KEY", "a key") for word in planned)]
