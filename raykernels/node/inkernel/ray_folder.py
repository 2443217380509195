"""The kernel's folder as its Ray tasks have it.

A worker on a node that has the folder works in it. For the others, Ray uploads a copy of the project's modules.
Neither sees a later edit to a module for sure, so the user is told of those.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...errors import RayKernelsError
from ...sync import rules as sync
from ...sync.folder import Folder
from ...sync.index import Index
from ...sync.project import PROJECT_VARIABLE
from ...sync.rules import OURS, Limits, Scope
from ...sync.scan import Policy
from ...units import format_names, format_size
from . import ray_worker
from .notices import warn

MAX_SIZE = 50 * 2**20
MAX_DATA_FILE = 2**20
"""A package's other files, such as templates and tables, go with it if they are no larger than this."""
_CODE = (".py", ".so")
_AGAIN = "Call ray.shutdown() and ray.init() to give them the present ones."

_job: _Job | None = None


def for_tasks(workdir: Path, users_hook: Any) -> dict[str, Any]:
    """Return the keys of a runtime_env that give tasks the folder of a kernel that started in `workdir`."""
    global _job
    if _job and _ray_is_running():  # it is a second ray.init(), which Ray refuses or ignores
        return {}
    if _job:
        _job.close()
    _job = _Job(workdir)
    try:
        return _job.start(users_hook)
    except (OSError, RayKernelsError) as error:
        _job.close()
        warn(f"Ray tasks will not have the kernel's folder or its modules: {error}")
        return {}


class _Job:
    """The folder as one `ray.init()` gave it to tasks."""

    def __init__(self, workdir: Path) -> None:
        self._root = Path(os.path.normpath(workdir / os.environ.get(PROJECT_VARIABLE, ".")))
        self._cwd = self._inside(".") or self._inside(str(workdir)) or "."
        self._paths = self._import_paths()
        scope = Scope("" if self._cwd == "." else self._cwd)
        self._index = Index(Folder(self._root), Policy(Limits(total=2**62)), scope)
        self._name = f"ray-{os.urandom(8).hex()}"
        self._told: set[str] = set()
        self._shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._index.close)
        atexit.register(self.close)

    def start(self, users_hook: Any) -> dict[str, Any]:
        stage = self._stage()
        key = self._name.encode() if self._shell else None
        hook = ray_worker.setup_hook(str(self._root), self._cwd, self._paths, str(self._probe()), key, users_hook)
        if pickler := sys.modules.get("ray.cloudpickle"):
            pickler.register_pickle_by_value(ray_worker)
        if self._shell:
            for event, callback in (("pre_run_cell", self.before_cell), ("post_run_cell", self.after_cell)):
                self._shell.events.register(event, callback)
                self._cleanup.callback(self._shell.events.unregister, event, callback)
        return {"working_dir": str(stage), "worker_process_setup_hook": hook}

    def close(self) -> None:
        atexit.unregister(self.close)
        self._cleanup.close()

    def before_cell(self, info: object) -> None:
        if not _ray_is_running():
            return self.close()
        with contextlib.suppress(RayKernelsError):
            changed = self._index.refresh().stamps if self._index.stirred() else {}
            edited = [path for path in changed if path.endswith(_CODE) and self._is_importable(path)]
            if new := sorted(set(edited) - self._told):
                self._told.update(new)
                warn(f"{format_names(new, 5)} changed after ray.init(), so Ray tasks may run the old modules. {_AGAIN}")

    def after_cell(self, result: object) -> None:
        if not _ray_is_running():
            return self.close()
        for path in sorted(set(self._import_paths()) - {*self._paths, *self._told}):
            self._told.add(path)
            warn(f"{path}/ joined sys.path after ray.init(), so Ray tasks lack the modules in it. {_AGAIN}")
        with contextlib.suppress(Exception):  # Ray's own errors say more when its head is out of reach
            for text in self._take_reports():
                if text not in self._told:
                    self._told.add(text)
                    warn(text)

    def _take_reports(self) -> Iterator[str]:
        """Yield what workers have left to be told. The general warning sorts before the names of files."""
        store, prefix = ray_worker.store(), self._name.encode()
        for key in sorted(store._internal_kv_list(prefix, namespace=ray_worker.NAMESPACE), reverse=True):
            store._internal_kv_del(key, namespace=ray_worker.NAMESPACE)
            yield key.removeprefix(prefix).decode()

    def _inside(self, path: str) -> str | None:
        try:
            found = Path(os.path.abspath(path))
        except FileNotFoundError:  # the working directory has been deleted
            return None
        return found.relative_to(self._root).as_posix() if found.is_relative_to(self._root) else None

    def _import_paths(self) -> list[str]:
        """Return the project's folders that `import` searches, from the root."""
        entries = (self._inside(str(entry)) for entry in sys.path if "site-packages" not in str(entry))
        return list(dict.fromkeys([*filter(None, entries), self._cwd]))

    def _is_importable(self, path: str) -> bool:
        return any(folder == "." or path.startswith(f"{folder}/") for folder in self._paths)

    def _probe(self) -> Path:
        """Make a file that only a node with this very folder has. Another node may have an old mirror at its path."""
        probe = self._root / OURS / self._name
        try:
            probe.parent.mkdir(exist_ok=True)
            (probe.parent / sync.GIT_RULES).write_text("*\n")
            probe.touch()
        except OSError:  # the folder is the user's own, and tasks could only read it
            return self._root
        self._cleanup.callback(probe.unlink, missing_ok=True)
        return probe

    def _stage(self) -> Path:
        """Copy the project's modules and packages, without the data that lies among them, for Ray to upload."""
        index = self._index
        index.refresh()
        sizes = {path: stamp.size for path, stamp in index.stamps.items() if stamp.kind == "file"}
        modules, left = _choose(sizes, self._paths)
        crowded = [path for path, why in index.left.items() if why == sync.CROWDED]
        left += [path for path in crowded if path in self._paths or (self._root / path / "__init__.py").is_file()]
        stage = Path(tempfile.mkdtemp(prefix=f"{OURS}-modules-"))
        self._cleanup.callback(shutil.rmtree, stage, ignore_errors=True)
        # Ray gives jobs whose working_dirs have the same content one folder, with all that their tasks wrote there.
        (stage / ray_worker.MARK).write_text(self._name)
        for path in {path for paths in modules.values() for path in paths}:
            (stage / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._root / path, stage / path)
        if left:
            warn(
                f"Ray tasks on other nodes will not have {format_names(sorted(left), 10)}: a project's modules may "
                f"hold {format_size(MAX_SIZE)} and {Limits().files:,} files in all. List what tasks do not need in "
                f"{sync.OWN_RULES}, or name what they do in ray.init(runtime_env={{'py_modules': [...]}})."
            )
        return stage


def _choose(sizes: Mapping[str, int], folders: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Return the files of each module in `folders` that fits, smallest first, and the names of those that do not."""
    modules: dict[str, list[str]] = {}
    for prefix in ("" if folder == "." else f"{folder}/" for folder in folders):
        for path, size in sizes.items():
            top, nested, _ = path.removeprefix(prefix).partition("/")
            if not nested:
                wanted = top.endswith(".py") and top[:-3].isidentifier()
            else:
                data = f"{prefix}{top}/__init__.py" in sizes and size <= MAX_DATA_FILE and not path.endswith(".ipynb")
                wanted = top.isidentifier() and (path.endswith(_CODE) or data)
            if wanted and path.startswith(prefix):
                modules.setdefault(prefix + top, []).append(path)
    weights = {top: sum(sizes[path] for path in paths) for top, paths in modules.items()}
    left, room = [], MAX_SIZE
    for top in sorted(weights, key=lambda top: (weights[top], top)):
        if weights[top] > room:
            left.append(top)
            del modules[top]
        else:
            room -= weights[top]
    return modules, left


def _ray_is_running() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()
