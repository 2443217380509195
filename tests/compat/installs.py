"""Environments that hold release 0.1, and programs that keep running in them."""

import compileall
import json
import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest
from support import thin_python

import raykernels

RELEASE = "123a574"
TODAY = Path(raykernels.__file__).parent

SERVE = """
import json, os, sys, traceback
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for line in sys.stdin:
    *before, last = json.loads(line).splitlines()
    try:
        exec("\\n".join(before))
        answer = False, eval(last)
    except Exception:
        answer = True, traceback.format_exc()
    print(json.dumps(answer, default=str), file=answers, flush=True)
"""


def unpack_release(folder):
    """Return the release's package, compiled. Skips the test if git cannot give it."""
    command = ["git", "-C", str(Path(__file__).parents[2]), "archive", RELEASE, "raykernels"]
    if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip(f"This clone lacks commit {RELEASE}, which is release 0.1. `git fetch --unshallow` brings it.")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    compileall.compile_dir(folder, quiet=1)
    return folder / "raykernels"


class Install:
    """An environment that has its own copy of raykernels, and our other packages."""

    def __init__(self, folder, package):
        self.folder = folder
        self.python = thin_python(folder)
        self._package = next(folder.glob("lib/*/site-packages")) / "raykernels"
        shutil.copytree(package, self._package)

    def upgrade(self):
        """Do what `pip install -U` does: remove every old file, and write today's."""
        shutil.rmtree(self._package)
        shutil.copytree(TODAY, self._package)

    def cli_json(self, *arguments, env):
        command = [self.python, "-m", "raykernels", *map(str, arguments), "--json"]
        done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env}, cwd=self.folder)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)


class Program:
    """A Python process in an install. Calling it runs code there, and returns the value of the last line."""

    def __init__(self, install, env=None):
        self.process = subprocess.Popen(
            [install.python, "-c", SERVE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **(env or {})},
            cwd=install.folder,
        )

    def __call__(self, code):
        print(json.dumps(textwrap.dedent(code).strip()), file=self.process.stdin, flush=True)
        failed, answer = json.loads(self.process.stdout.readline())
        assert not failed, answer
        return answer

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self.process.stdin.close()
        self.process.stdout.close()
