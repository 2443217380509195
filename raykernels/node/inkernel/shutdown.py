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
import itertools
import os
import signal
import sys
import threading
import time
import weakref
from types import ModuleType
from typing import Any, NoReturn

HURRY_AFTER = 1.8
"""A kernel that is asked to shut down is killed 2.5 s later. This long after the request it saves what it can."""


def expect_the_kill() -> None:
    """Call this when a shutdown is asked for. A stock kernel that a cell or a thread holds up loses its buffers."""

    def hurry() -> None:
        _flush_files()
        while signal.getsignal(signal.SIGALRM) is not _run_exit_handlers:
            time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)

    timer = threading.Timer(HURRY_AFTER, hurry)
    timer.name = "raykernels-shutdown"  # or a last checkpoint would take it for the user's work
    timer.daemon = True
    timer.start()


def _run_exit_handlers(*signal_and_frame: object) -> None:
    atexit._run_exitfuncs()
    _flush_files()


class Shutdown:
    """Make this before any of the user's code runs. What is loaded by then is left as it is."""

    def __init__(self, *, preloaded: bool) -> None:
        self._preloaded = preloaded
        self._last_module = next(reversed(sys.modules))  # a set of them all would copy the template's pages
        self._attributes = {module: set(vars(module)) for module in (sys, builtins)}

    def exit(self) -> NoReturn:
        if any(not thread.daemon for thread in threading.enumerate() if thread is not threading.current_thread()):
            _flush_files()  # if that thread never ends, the process is killed
        # Exit handlers may need the main thread, and only a signal makes it run them while it waits.
        signal.signal(signal.SIGALRM, _run_exit_handlers)
        threading._shutdown()  # type: ignore[attr-defined]  # waits for threads and executors
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        _run_exit_handlers()
        later = list(itertools.takewhile(lambda name: name != self._last_module, reversed(sys.modules)))
        native = self._preloaded or any(map(_is_native, later))
        libc = ctypes.PyDLL(None)  # which keeps the GIL, so that no daemon thread runs meanwhile
        self._finalise(later)
        if native:  # C libraries such as HDF5 close their files in exit handlers, which take 6 ms even without them
            libc.exit(0)
        libc.fflush(None)
        os._exit(0)

    def _finalise(self, names: list[str]) -> None:
        """As Python does: first drop the modules, so that most objects go while their globals are whole."""
        threading.excepthook = lambda arguments: None  # a daemon thread may trip over a module that has gone
        for module, before in self._attributes.items():
            for name in vars(module).keys() - before:
                delattr(module, name)
        # An entry may also be another name for a module that stays, as os.path is.
        survivors = [weakref.ref(sys.modules[name]) for name in names if _variables(name).get("__name__") == name]
        for name in names:
            del sys.modules[name]
        gc.collect()
        for reference in survivors:
            if (survivor := reference()) is not None:
                variables = object.__getattribute__(survivor, "__dict__")
                for name in [name for name in reversed(variables) if name != "__builtins__"]:
                    variables[name] = None
        gc.collect()


def _variables(name: str) -> dict[str, Any]:
    """Return an imported module's variables, without waking a lazy one."""
    module = sys.modules[name]
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _is_native(name: str) -> bool:
    return str(_variables(name).get("__file__")).endswith(".so")


def _flush_files() -> None:
    """The collector may close a file before the buffer that wraps it, and some files are never collected."""
    for thing in gc.get_objects():
        if issubclass(type(thing), io.IOBase) and thing not in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                thing.flush()
