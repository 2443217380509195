"""A kernel's variables, its namespace's scratch folder, and the packages installed there."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import hashlib
import importlib.util
import math
import os
import re
import shlex
import shutil
import site
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from .. import paths
from ..config import Config
from ..sync.folder import Folder
from .protocol import Claim

INHERITED = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LANGUAGE", "LC_*", "TZ", "XDG_*", "TMPDIR"),
    *("PYTHON*", "IPYTHONDIR", "JUPYTER_PATH", "JUPYTER_*_DIR", "CONDA_*", "PIP_*", "UV_*"),
    *("LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "NVIDIA_*", "OPENBLAS_CORETYPE", "JAVA_HOME", "R_HOME", "R_LIBS*"),
    *("SSL_CERT_*", "*_CA_BUNDLE", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
)
"""The node's variables that a template, and so every kernel, inherits."""

LINK_TO_BASE = "_raykernels.pth"
_THREADS = ("OMP", "MKL", "OPENBLAS", "NUMEXPR")


def matching(variables: Mapping[str, str], patterns: Iterable[str]) -> dict[str, str]:
    matches = _any_of(tuple(patterns))
    return {name: variables[name] for name in variables if matches(name)}


@functools.cache
def _any_of(patterns: tuple[str, ...]) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)").match


def thread_variables(cpus: float) -> dict[str, str]:
    count = str(max(1, math.floor(cpus)))
    names = [*(f"{library}_NUM_THREADS" for library in _THREADS), "RAYON_NUM_THREADS", "POLARS_MAX_THREADS"]
    return dict.fromkeys(names, count)


def python_command(module: str) -> list[str]:
    # The debugger cannot step through frozen modules, and warns about them.
    return [sys.executable, "-Xfrozen_modules=off", "-m", f"{__package__}.{module}"]


def short_tmp() -> str:
    """A Unix socket's path holds about 100 bytes."""
    return folder if len(folder := tempfile.gettempdir()) < 50 else "/tmp"


def scratch_root(config: Config) -> Path:
    return paths.private_dir(Path(config.scratch_dir) if config.scratch_dir else paths.home() / "scratch")


def scratch_for(config: Config, namespace: str, *, sandboxed: bool = False) -> Path:
    """Sandboxed kernels have their own: a kernel imports from its scratch, and one outside must not import theirs."""
    root = scratch_root(config)
    return paths.private_dir((paths.private_dir(root / ".sandboxed") if sandboxed else root) / namespace)


class Packages(NamedTuple):
    """A virtual environment that lies over the node's own: where `%pip install` goes."""

    root: Path

    @property
    def python(self) -> Path:
        return self.root / "bin/python"

    @property
    def site(self) -> Path:
        return self.root / f"lib/python3.{sys.version_info.minor}/site-packages"


def packages(scratch: Path) -> Packages:
    """The namespace's environment for this interpreter, made on first use."""
    if Path(sys.prefix).parent == scratch / ".packages":
        return Packages(Path(sys.prefix))
    name = hashlib.sha256(f"{sys.prefix} {os.path.realpath(sys.executable)}".encode()).hexdigest()[:12]
    made = Packages(scratch / ".packages" / name)
    if not made.python.exists():
        draft = Packages(Path(tempfile.mkdtemp(dir=paths.private_dir(made.root.parent))))
        try:
            _fill(draft, made.python)
            with contextlib.suppress(OSError):  # another kernel was first
                draft.root.rename(made.root)
        finally:
            shutil.rmtree(draft.root, ignore_errors=True)
    return made


def _fill(draft: Packages, python: Path) -> None:
    # The venv module takes 30 ms, and can lie only over a base interpreter, not over another environment.
    base = Path(os.path.realpath(sys.executable))
    draft.site.mkdir(parents=True)
    draft.python.parent.mkdir()
    version = ".".join(map(str, sys.version_info[:3]))
    (draft.root / "pyvenv.cfg").write_text(
        f"home = {base.parent}\ninclude-system-site-packages = false\nversion = {version}\n"
    )
    for name in ("python", "python3", f"python3.{sys.version_info.minor}"):
        draft.python.with_name(name).symlink_to(base)
    for name in ("pip", "pip3"):
        draft.python.with_name(name).write_text(f'#!/bin/sh\nexec {shlex.quote(str(python))} -m pip "$@"\n')
        draft.python.with_name(name).chmod(0o755)
    sites = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    lines = [f"import site; site.addsitedir({folder!r})" for folder in sites]
    if not importlib.util.find_spec("pip") and (ensurepip := importlib.util.find_spec("ensurepip")):
        lines += map(str, Path(ensurepip.origin or "").parent.glob("_bundled/pip-*.whl"))
    (draft.site / LINK_TO_BASE).write_text("\n".join(lines) + "\n")


def starting_folder(claim: Claim) -> str:
    if claim.moved and claim.cwd.startswith(claim.scratch + os.sep):
        with contextlib.suppress(OSError):
            Folder(Path(claim.scratch), os.path.relpath(claim.cwd, claim.scratch)).make()
            return claim.cwd
    elif claim.cwd and (not claim.moved or os.path.isdir(claim.cwd)):
        return claim.cwd
    return os.environ.get("RAYKERNELS_WORKING_DIR") or claim.scratch


def for_kernel(claim: Claim, folder: Path, defaults: Mapping[str, str] = {}) -> dict[str, str]:
    """What a kernel that lives in `folder` has beyond this process's variables."""
    own = packages(Path(claim.scratch))
    search = [str(own.python.parent), str(Path(sys.executable).parent), *os.get_exec_path()]
    return {
        "PATH": os.pathsep.join(dict.fromkeys(search)),
        "VIRTUAL_ENV": str(own.root),
        "TMPDIR": str(folder / "tmp"),
        "PWD": claim.cwd,
        **defaults,
        **claim.ours,
        **claim.theirs,
    }
