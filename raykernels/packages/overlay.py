"""The virtual environment that a kernel runs in. It lies over the other layers, and `%pip install` goes into it."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import re
import shlex
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .. import paths
from .installed import SITE

LINK_TO_BASE = "_raykernels.pth"
MAX_LINKED = 400
"""A folder in a lower layer's `share` or `etc` that has more files than this is not linked into the overlay."""
_LINKED = ".linked"
_INTERPRETER = re.compile(rb"#!(?:/bin/sh\n'''exec')?.*")
"""Where a script names its interpreter. Installers put a long or spaced path on the second line."""


class Overlay(NamedTuple):
    root: Path
    built: Path | None = None
    """The prefix of the built layer, if the kernel has `packages`."""

    @property
    def python(self) -> Path:
        return self.root / "bin/python"

    @property
    def site(self) -> Path:
        return self.root / SITE

    @property
    def sites(self) -> list[Path]:
        """The folders of packages that come before the node's."""
        return [self.site, *([self.built / SITE] if self.built else [])]

    def make(self) -> Overlay:
        """Make it if it is not there, and give it the programs and data of the layers below."""
        if not self.python.exists():
            draft = Path(tempfile.mkdtemp(dir=paths.private_dir(self.root.parent)))
            try:
                self._fill(draft)
                with contextlib.suppress(OSError):  # another kernel was first
                    draft.rename(self.root)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        programs = Path(sys.executable).parent
        linked = self.root / _LINKED
        if not linked.exists() or linked.stat().st_mtime < programs.stat().st_mtime:
            for prefix in [*([self.built] if self.built else []), Path(sys.prefix)]:
                self._link_programs(prefix / "bin")
                self._link_data(prefix)
            linked.touch()
        return self

    def _fill(self, draft: Path) -> None:
        # The venv module takes 30 ms, and can lie only over a base interpreter, not over another environment.
        base = Path(os.path.realpath(sys.executable))
        (draft / SITE).mkdir(parents=True)
        (draft / "bin").mkdir()
        version = ".".join(map(str, sys.version_info[:3]))
        (draft / "pyvenv.cfg").write_text(
            f"home = {base.parent}\ninclude-system-site-packages = false\nversion = {version}\n"
        )
        for name in ("python", "python3", f"python3.{sys.version_info.minor}"):
            (draft / "bin" / name).symlink_to(base)
        for name in ("pip", "pip3", f"pip3.{sys.version_info.minor}"):
            _write_launcher(f"{draft}/bin/{name}", str(self.python), "-m", "pip")
        of_node = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
        lines = [f"import site; site.addsitedir({str(folder)!r})" for folder in [*self.sites[1:], *of_node]]
        if not importlib.util.find_spec("pip") and (ensurepip := importlib.util.find_spec("ensurepip")):
            lines += map(str, Path(ensurepip.origin or "").parent.glob("_bundled/pip-*.whl"))
        (draft / SITE / LINK_TO_BASE).write_text("\n".join(lines) + "\n")

    def _link_programs(self, folder: Path) -> None:
        """Link each compiled program. A script gets a launcher, so that it finds the files beside itself.

        The launcher of a Python script runs it with the kernel's packages. Conda must keep its own sys.prefix.
        """
        interpreters = [os.fsencode(f"{place}/python") for place in (folder, os.path.dirname(sys.executable))]
        for program in map(str, folder.glob("*")):
            name = os.path.basename(program)
            if name.lower().startswith(("activate", "deactivate")):
                continue
            # The error is that a higher layer has it, or that it is no file.
            with contextlib.suppress(OSError), open(program, "rb", 0) as file:
                if not (line := _INTERPRETER.match(file.read(1024))):
                    os.symlink(program, f"{self.root}/bin/{name}")
                elif any(path in line[0] for path in interpreters) and not name.startswith(("conda", "mamba")):
                    _write_launcher(f"{self.root}/bin/{name}", f"{self.root}/bin/python", program)
                else:
                    _write_launcher(f"{self.root}/bin/{name}", program)

    def _link_data(self, prefix: Path) -> None:
        """Link files and never folders, since an installer would write through a folder's link into the layer below."""
        trees = [*prefix.glob("share/*"), *prefix.glob("share/jupyter/*"), *prefix.glob("etc/*")]
        trees = [tree for tree in trees if tree not in (prefix / "share/jupyter", prefix / "share/man")]
        for tree in trees:
            files = list(itertools.islice(_files(str(tree)), MAX_LINKED + 1))
            for file in files if len(files) <= MAX_LINKED else []:
                link = f"{self.root}{file.removeprefix(str(prefix))}"
                with contextlib.suppress(OSError):  # a higher layer has it
                    if not os.path.isdir(os.path.dirname(link)):
                        os.makedirs(os.path.dirname(link))
                    os.symlink(file, link)


def _write_launcher(file: str, *command: str) -> None:
    with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755), "wb") as script:
        script.write(os.fsencode(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'))


def _files(tree: str) -> Iterator[str]:
    if os.path.isfile(tree):
        yield tree
    for folder, _, names in os.walk(tree):
        yield from (f"{folder}/{name}" for name in names)
