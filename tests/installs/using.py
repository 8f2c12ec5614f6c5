"""What a user does with an installed llama-server."""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import openai

from fitcheck.programs.server import serve

ROOT = Path(__file__).parents[2]
QUESTION = "What is the capital of France?"
SMALL_CARD = ("--vram", "160MiB", "-fitt", "0", "-c", "1k")  # too small for SmolLM2


class Install:
    """fitcheck in a new environment outside the checkout, with nothing else on its PATH."""

    def __init__(self, home, *pip_arguments):
        self.home, self.program = home, home / "venv/bin/fitcheck"
        self.variables = {"PATH": str(self.program.parent), "FITCHECK_CACHE": str(home / "cache")}
        subprocess.run([sys.executable, "-m", "venv", home / "venv"], check=True)
        # pip builds in TMPDIR, where ccache can then reuse the checkout's results.
        env = os.environ | {"TMPDIR": str(home), "CCACHE_BASEDIR": str(home)}
        pip = [self.program.with_name("pip"), "install", "--quiet", *pip_arguments]
        subprocess.run(pip, cwd=home, env=env, check=True)

    def run(self, *words, **variables):
        env = os.environ | self.variables | variables
        done = subprocess.run(
            [self.program, *words], cwd=self.home, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def serve(self, *words, **variables):
        return running([self.program, "serve", *words], self.variables | variables)


@contextmanager
def running(command, variables):
    """A command that takes llama-server's flags, on a free port of loopback."""
    with TemporaryDirectory() as folder:
        script = Path(folder, "llama-server")
        script.write_text(f'#!/bin/sh\ncd {folder}\nexec {shlex.join(map(str, command))} "$@"\n')
        script.chmod(0o755)
        with serve([], bin_dir=script.parent, variables=variables) as server:
            yield server


def answer(server):
    with openai.OpenAI(base_url=str(server.client.base_url.join("/v1")), api_key="none") as client:
        messages = [{"role": "user", "content": QUESTION}]
        reply = client.chat.completions.create(
            model="any", messages=messages, temperature=0, max_tokens=12
        )
    return reply.choices[0].message.content


def lavapipe():
    """The variables that make Mesa's software device llama.cpp's one card."""
    fetch = [ROOT / "scripts/fetch-tools", "lavapipe"]
    prefix = subprocess.check_output(fetch, text=True).strip()
    (driver,) = Path(prefix).glob("share/vulkan/icd.d/lvp_icd.*.json")
    return {"VK_ICD_FILENAMES": str(driver), "GGML_VK_VISIBLE_DEVICES": "0"}
