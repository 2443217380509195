"""Serves processes of release 0.1, whose modules had other paths. `tests/compat/test_upgrade.py` runs real ones.

A new process meets the old paths in a command that an old process gave, and in the handle of an old actor.
`_OldPaths` answers those imports.

An old process meets the new files when pip has replaced its own, since it imports some modules on first use. It has
no `_OldPaths`, so each of those paths is a real file, which imports this module before any other of ours. That
import calls `_switch_to_new_files`: new modules cannot be built on the old ones that the process has loaded.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

_MOVED = {
    "raykernels.client.access": "raykernels.client.discovery.access",
    "raykernels.client.clusters": "raykernels.client.discovery.clusters",
    "raykernels.client.mourner": "raykernels.client.exit_watcher",
    "raykernels.cluster.boot": "raykernels.cluster.bootstrap.boot",
    "raykernels.cluster.embedded": "raykernels.cluster.bootstrap.embedded",
    "raykernels.node.forkserver": "raykernels.node.spawn.forkserver",
    "raykernels.node.kernel": "raykernels.node.inkernel.kernel",
}
_ACTORS = {
    "raykernels.cluster.kernel_actor": "KernelActor",
    "raykernels.cluster.template_actor": "TemplateActor",
    "raykernels.cluster.warden": "Warden",
}


class _OldPaths:
    """The finder and loader of the modules in the two tables above."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED or name in _ACTORS else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves that to Python."""

    def exec_module(self, module: ModuleType) -> None:
        if class_name := _ACTORS.get(module.__name__):
            from .old_actors import stand_in

            setattr(module, class_name, stand_in(class_name))
        else:
            sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])

    def get_code(self, name: str) -> CodeType:
        """Gives what `python -m` runs."""
        source = f"import runpy; runpy.run_module({_MOVED[name]!r}, run_name='__main__', alter_sys=True)"
        return compile(source, name, "exec")


def _switch_to_new_files() -> None:
    """Take the old modules out of `sys.modules`, so that imports find the new files. Running code keeps its own."""
    old = {name: module for name, module in sys.modules.copy().items() if name.partition(".")[0] == "raykernels"}
    # A module that is being imported now is a new file. A client that is in use stays, with the kernels that it owns.
    in_use = ("raykernels.client", "raykernels.jupyter") if "raykernels.client.kernel" in old else ()
    staying = [name for name in old if name.startswith(in_use) or getattr(old[name].__spec__, "_initializing", False)]
    for name in old.keys() - staying:
        del sys.modules[name]
    if errors := old.get("raykernels.errors"):  # each release must catch what the other raises
        classes = {name: value for name, value in vars(errors).items() if isinstance(value, type)}
        vars(importlib.import_module("raykernels.errors")).update(classes)
    for name in staying:
        parent, _, child = name.rpartition(".")
        setattr(importlib.import_module(parent), child, old[name])
    if own := old.get("raykernels.node.own"):  # the way to the kernel's actor, and the cells that it took back
        vars(importlib.import_module("raykernels.node.inkernel.own")).update(_path=own._path, _recalled=own._recalled)


# This release's package imports this module before it sets its version.
if "__version__" in vars(sys.modules["raykernels"]):
    _switch_to_new_files()
sys.meta_path.append(_OldPaths())
