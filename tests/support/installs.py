"""Environments that hold release 0.1, and programs that keep running in them."""

import compileall
import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import Program, thin_python

import raykernels

RELEASE = "123a574"
TODAY = Path(raykernels.__file__).parent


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

    def program(self, env=None):
        """Return a context manager for a `Program` that runs in this environment."""
        return contextlib.closing(Program(self.python, env={**os.environ, **(env or {})}, cwd=self.folder))
