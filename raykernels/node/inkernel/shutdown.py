"""Ends the kernel's process as an interpreter's exit would, as far as the user's code can tell.

A real exit would also take ipykernel apart, which adds half a second to every restart.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import ctypes
import gc
import io
import sys
import threading
import weakref
from typing import NoReturn


class Shutdown:
    """Make this before any of the user's code runs. What is loaded by then is left as it is."""

    def __init__(self) -> None:
        self._modules = set(sys.modules)
        self._attributes = {module: set(vars(module)) for module in (sys, builtins)}

    def exit(self) -> NoReturn:
        threading._shutdown()  # type: ignore[attr-defined]  # waits for threads and executors
        atexit._run_exitfuncs()
        _flush_files()
        self._finalise_modules()
        # C libraries such as HDF5 close their files in exit handlers. PyDLL keeps the GIL, so no daemon thread runs.
        ctypes.PyDLL(None).exit(0)
        raise AssertionError

    def _finalise_modules(self) -> None:
        """As Python does: first drop the modules, so that most objects go while their globals are whole."""
        threading.excepthook = lambda arguments: None  # a daemon thread may trip over a module that has gone
        for module, before in self._attributes.items():
            for name in vars(module).keys() - before:
                delattr(module, name)
        later = [name for name in sys.modules if name not in self._modules]
        survivors = [weakref.ref(sys.modules[name]) for name in later if isinstance(sys.modules[name], type(sys))]
        for name in later:
            del sys.modules[name]
        gc.collect()
        kept = set(map(id, sys.modules.values()))
        for reference in reversed(survivors):
            survivor = reference()
            if survivor is not None and id(survivor) not in kept:
                variables = object.__getattribute__(survivor, "__dict__")  # which does not wake a lazy module
                for name in [name for name in reversed(variables) if name != "__builtins__"]:
                    variables[name] = None
        gc.collect()


def _flush_files() -> None:
    """The collector may close a file before the buffer that wraps it, and some files are never collected."""
    for thing in gc.get_objects():
        if issubclass(type(thing), io.IOBase) and thing not in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                thing.flush()
