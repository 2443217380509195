"""The virtual environment that a kernel runs in. It lies over the other layers, and `%pip install` goes into it."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import os
import re
import shlex
import shutil
import site
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from .. import paths
from .installed import SITE, node_state

LINK_TO_BASE = "_raykernels.pth"
MAX_LINKED = 400
"""A folder in a lower layer's `share` or `etc` that has more files than this is not linked into the overlay."""
_LINKED = ".linked"
_INTERPRETER = re.compile(rb"#!(?:/bin/sh\n'''exec')?.*")
"""Where a script names its interpreter. Installers put a long or spaced path on the second line."""


class Link(NamedTuple):
    """A file of a lower layer, at `target`, that an overlay has at `path` from its root."""

    path: str
    target: str
    kind: Literal["file", "script", "python"]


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
            if self.built:
                self._link([*_programs(self.built), *_data(self.built)])
            self._link(links_to_node())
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

    def _link(self, links: Iterable[Link]) -> None:
        for link in links:
            path = f"{self.root}/{link.path}"
            with contextlib.suppress(OSError):  # a higher layer has it
                if not os.path.isdir(os.path.dirname(path)):
                    os.makedirs(os.path.dirname(path))
                if link.kind == "file":
                    os.symlink(link.target, path)
                else:
                    _write_launcher(path, *([f"{self.root}/bin/python"] if link.kind == "python" else []), link.target)


def links_to_node() -> list[Link]:
    return _links_to_node(sys.prefix, os.stat(os.path.dirname(sys.executable)).st_mtime_ns, node_state())


@functools.lru_cache(maxsize=1)
def _links_to_node(prefix: str, *state: object) -> list[Link]:
    return [*_programs(Path(prefix)), *_data(Path(prefix))]


def _programs(prefix: Path) -> Iterator[Link]:
    """A compiled program is linked. A script gets a launcher, so that it finds the files beside itself.

    The launcher of a Python script runs it with the kernel's packages. Conda must keep its own sys.prefix.
    """
    interpreters = [os.fsencode(f"{place}/python") for place in (prefix / "bin", os.path.dirname(sys.executable))]
    for program in prefix.glob("bin/*"):
        if program.name.lower().startswith(("activate", "deactivate")):
            continue
        with contextlib.suppress(OSError), open(program, "rb", 0) as file:  # it may be no file
            if not (line := _INTERPRETER.match(file.read(1024))):
                yield Link(f"bin/{program.name}", str(program), "file")
            elif any(path in line[0] for path in interpreters) and not program.name.startswith(("conda", "mamba")):
                yield Link(f"bin/{program.name}", str(program), "python")
            else:
                yield Link(f"bin/{program.name}", str(program), "script")


def _data(prefix: Path) -> Iterator[Link]:
    """Files are linked and never folders, since an installer would write through a folder's link into `prefix`."""
    for tree in [*prefix.glob("share/*"), *prefix.glob("share/jupyter/*"), *prefix.glob("etc/*")]:
        if tree not in (prefix / "share/jupyter", prefix / "share/man"):
            files = list(itertools.islice(_files(str(tree)), MAX_LINKED + 1))
            if len(files) <= MAX_LINKED:
                yield from (Link(file.removeprefix(str(prefix)).lstrip("/"), file, "file") for file in files)


def _write_launcher(file: str, *command: str) -> None:
    with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755), "wb") as script:
        script.write(os.fsencode(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'))


def _files(tree: str) -> Iterator[str]:
    if os.path.isfile(tree):
        yield tree
    for folder, _, names in os.walk(tree):
        yield from (f"{folder}/{name}" for name in names)
