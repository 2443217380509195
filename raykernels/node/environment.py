"""A kernel's environment variables and folders."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from .. import paths
from ..config import Config
from ..packages.overlay import Overlay
from ..sync.folder import Folder
from .protocol import Claim

_SANDBOXED = ".sandboxed"
INHERITED = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LANGUAGE", "LC_*", "TZ", "XDG_*", "TMPDIR"),
    *("PYTHON*", "IPYTHONDIR", "JUPYTER_PATH", "JUPYTER_*_DIR", "CONDA_*", "PIP_*", "UV_*"),
    *("LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "NVIDIA_*", "OPENBLAS_CORETYPE", "JAVA_HOME", "R_HOME", "R_LIBS*"),
    # How accelerators are numbered and found. The variables that choose among them come with each kernel's claim.
    *("CUDA_DEVICE_ORDER", "ROCR_VISIBLE_DEVICES", "ROCM_PATH", "HSA_*", "ZE_FLAT_DEVICE_HIERARCHY", "ASCEND_*_PATH"),
    *("TPU_ACCELERATOR_TYPE", "TPU_TOPOLOGY*", "TPU_WORKER_*", "TPU_*_BOUNDS", "TPU_SKIP_MDS_QUERY"),
    *("HABANA_*_PATH", "GC_KERNEL_PATH"),
    *("SSL_CERT_*", "*_CA_BUNDLE", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
)
"""The node's variables that a template, and so every kernel, inherits."""

CONNECTION_FILE = "connection.json"
BUILT = "RAYKERNELS_BUILT"
"""The variable that holds the prefix into which the kernel's `packages` were installed."""
_THREADS = ("OMP", "MKL", "OPENBLAS", "NUMEXPR")


def matching(variables: Mapping[str, str], patterns: Iterable[str]) -> dict[str, str]:
    matches = _any_of(tuple(patterns))
    return {name: variables[name] for name in variables if matches(name)}


@functools.cache
def _any_of(patterns: tuple[str, ...]) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)").match


def thread_variables(cpus: float) -> dict[str, str]:
    """Return the variables by which libraries choose how many threads and processes to start."""
    count = str(max(1, math.floor(cpus)))
    names = [*(f"{library}_NUM_THREADS" for library in _THREADS), "RAYON_NUM_THREADS", "POLARS_MAX_THREADS"]
    return dict.fromkeys([*names, "LOKY_MAX_CPU_COUNT", "PYTHON_CPU_COUNT"], count)


def python_command(module: str) -> list[str]:
    # The debugger cannot step through frozen modules, and warns about them.
    return [sys.executable, "-Xfrozen_modules=off", "-m", f"{__package__}.{module}"]


def short_tmp(longest: int = 49) -> str:
    """Return a temporary folder of at most `longest` bytes, since a Unix socket's path holds only about 100."""
    return folder if len(os.fsencode(folder := tempfile.gettempdir())) <= longest else "/tmp"


def scratch_root(config: Config) -> Path:
    return paths.private_dir(Path(config.scratch_dir) if config.scratch_dir else paths.home() / "scratch")


def scratches_of(root: Path, namespace: str) -> tuple[Path, Path]:
    """Return both of the folders that `scratch_for` may have made for a namespace."""
    return root / namespace, root / _SANDBOXED / namespace


def scratch_for(config: Config, namespace: str, *, sandboxed: bool = False) -> Path:
    """Return a namespace's scratch. Its sandboxed kernels have another, since no other may import what they made."""
    root = scratch_root(config)
    return paths.private_dir((paths.private_dir(root / _SANDBOXED) if sandboxed else root) / namespace)


def starting_folder(claim: Claim) -> str:
    """Return the kernel's first working directory. The one that a kernel had before it moved may be missing here."""
    if claim.moved and claim.cwd.startswith(claim.scratch + os.sep):
        with contextlib.suppress(OSError):
            Folder(Path(claim.scratch), os.path.relpath(claim.cwd, claim.scratch)).make()
            return claim.cwd
    elif claim.cwd and (not claim.moved or os.path.isdir(claim.cwd)):
        return claim.cwd
    return os.environ.get("RAYKERNELS_WORKING_DIR") or claim.scratch


def for_kernel(claim: Claim, folder: Path, overlay: Overlay, defaults: Mapping[str, str] = {}) -> dict[str, str]:
    """Return the variables that a kernel has beyond this process's. `folder` is the one for its sockets."""
    search = [str(overlay.python.parent), str(Path(sys.executable).parent), *os.get_exec_path()]
    variables = {
        "PATH": os.pathsep.join(dict.fromkeys(search)),
        "VIRTUAL_ENV": str(overlay.root),
        "TMPDIR": str(folder / "tmp"),
        "PWD": claim.cwd,
        **({BUILT: str(overlay.built)} if overlay.built else {}),
        **defaults,
        **claim.ours,
        **claim.theirs,
    }
    if sources := source_folders(claim):
        inherited = variables.get("PYTHONPATH") or os.environ.get("PYTHONPATH")
        variables["PYTHONPATH"] = os.pathsep.join([*sources, *([inherited] if inherited else [])])
    return variables


def source_folders(claim: Claim) -> list[str]:
    """Return the folders of the project's own code that `packages` puts on the import path."""
    sources = claim.packages.sources if claim.packages else ()
    return [os.path.normpath(os.path.join(claim.cwd, source)) for source in sources]


def connection_file(claim: Claim, folder: Path) -> str:
    """Give the connection file in `folder` the name that the claim asks for, and return its path."""
    named = folder / (os.path.basename(claim.connection_name) or f"kernel-{claim.kernel_id}.json")
    if not named.exists():
        os.link(folder / CONNECTION_FILE, named)
    return str(named)
