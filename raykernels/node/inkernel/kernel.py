"""The kernel process: ipykernel, initialised ahead and made somebody's own at its claim.

Whatever a new interpreter would have decided at its start is decided again at the claim. Where that cannot
be done the prewarmed kernel declares itself unfit, and the nanny starts this module in a new interpreter instead.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import gc
import importlib
import io
import multiprocessing.process
import os
import site
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # a file in the notebook's folder must not stand in for a module that we need

from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from tornado.ioloop import IOLoop

from ... import load_ipython_extension
from .. import environment, protocol
from ..linux import children
from ..protocol import Claim, Failed, Ready, Unfit
from ..sandbox import box
from . import agent, own
from .output import OutStream

CONNECTION_FILE = "connection.json"
CLAIMED = "claimed"

_READ_AT_START = (
    *("PYTHON*", "IPYTHON*", "JUPYTER_*", "PYDEVD_*", "DEBUGPY_*", "HOME", "LANG*", "LC_*", "LD_*"),
    *("MALLOC_*", "GLIBC_*", "OPENSSL_*"),
)
_READ_BY_NATIVE_CODE = (
    *("*_NUM_THREADS", "OMP_*", "KMP_*", "MKL_*", "OPENBLAS_*", "NPY_*", "ARROW_*", "POLARS_*"),
    *("CUDA_*", "NCCL_*", "PYTORCH_*", "TORCH_*", "TF_*", "XLA_*"),
)
_IMPORTED_BY_A_FIRST_CELL = ("ipykernel.debugger", "IPython.extensions.storemagic", "raykernels.jupyter.magics")

_read_by_preload: set[str] = set()
_forkable = True


@contextlib.contextmanager
def _noting_variables() -> Iterator[None]:
    kind: Any = type(os.environ)
    get = kind.__getitem__
    kind.__getitem__ = lambda self, name: (_read_by_preload.add(name), get(self, name))[1]  # type: ignore[func-returns-value]
    try:
        yield
    finally:
        kind.__getitem__ = get


def _import(preload: Sequence[str]) -> str | None:
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    for name in preload:
        try:
            importlib.import_module(name)
        except BaseException as error:
            problem = traceback.format_exception_only(error)[-1].strip()
            return f"preload could not import {name!r}: {problem}. Fix the name, or add it to runtime_env's pip."
    return None


def prepare_template(preload: Sequence[str]) -> str | None:
    """Import what kernels will share. Returns the problem, if there is one."""
    global _forkable
    for name in _IMPORTED_BY_A_FIRST_CELL:
        importlib.import_module(name)
    environment.matching({}, _READ_AT_START + (_READ_BY_NATIVE_CODE if preload else ()))  # compiled once for all
    with _noting_variables():
        problem = _import(preload)
    _forkable = threading.active_count() == 1  # a fork would lose a thread that a module has started
    return problem


class Kernel(IPythonKernel):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shell_handlers["raykernels_setenv_request"] = self._set_variables
        self._listening = False

    def start(self) -> None:
        if not self._listening:  # a prewarmed kernel listens before its app starts
            self._listening = True
            super().start()

    def finish_metadata(self, *arguments: Any) -> Any:
        """The reply is about to go, and must not overtake the cell's output."""
        if isinstance(sys.stdout, OutStream):
            sys.stdout.flush(always=True)
        return super().finish_metadata(*arguments)

    def should_handle(self, stream: Any, msg: dict[str, Any], idents: Any) -> bool:
        return not own.was_recalled(msg["header"]["msg_id"])

    def _set_variables(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        """The grant has changed."""
        os.environ.update(variables := parent["content"])
        if "OMP_NUM_THREADS" in variables:
            threads = int(variables["OMP_NUM_THREADS"])
            if "numpy" in sys.modules:
                importlib.import_module("threadpoolctl").threadpool_limits(threads)
            if "torch" in sys.modules:
                sys.modules["torch"].set_num_threads(threads)
        assert self.session
        self.session.send(stream, "raykernels_setenv_reply", {"status": "ok"}, parent, ident)


class App(IPKernelApp):
    """Stops short of running anybody's code, which `finish` does."""

    def init_extensions(self) -> None:
        assert self.shell and self.shell.extension_manager
        load_ipython_extension(self.shell)
        if not self.config.get("StoreMagics"):  # which may have it restore variables
            self.default_extensions.remove("storemagic")
            self.shell.extension_manager.load_extension("storemagic")

    def init_code(self) -> None:
        pass

    def log_connection_info(self) -> None:
        self.parent_handle = 1  # silences the advice about Ctrl-C, and is too late to start a poller
        super().log_connection_info()

    def serve_until(self, pipe: socket.socket) -> None:
        """Answer an actor that greets us ahead. The loop then stops, for startup files may run one of their own."""
        loop = IOLoop.current()
        self.kernel.start()
        loop.add_handler(pipe, lambda *_: loop.stop(), IOLoop.READ)
        loop.start()
        loop.remove_handler(pipe)

    def finish(self) -> None:
        box.adapt(self.kernel)
        agent.install(self.kernel)
        loop = asyncio.get_event_loop()
        super().init_extensions()
        super().init_code()
        asyncio.set_event_loop(loop)  # `asyncio.run` in a startup file would leave none

    def config_stamp(self) -> list[tuple[Path, int]]:
        assert self.profile_dir
        files = Path(self.profile_dir.location).glob("ipython_*config.*")
        return sorted((file, file.stat().st_mtime_ns) for file in files)


def _initialise(folder: Path) -> App:
    sys.argv = [str(Path(sys.modules["ipykernel"].__path__[0] + "_launcher.py")), "-f", str(folder / CONNECTION_FILE)]
    app = App.instance(kernel_class=Kernel, outstream_class=f"{OutStream.__module__}.OutStream")
    # The history file would be shared by every user of the node.
    app.initialize([*sys.argv[1:], "--HistoryManager.hist_file=:memory:"])
    return app


def _is_fit(claim: Claim, preload: Sequence[str]) -> bool:
    changed = {name: value for name, value in claim.theirs.items() if os.environ.get(name) != value}
    if not _forkable or changed.keys() & _read_by_preload:
        return False
    if environment.matching(changed, _READ_AT_START + (_READ_BY_NATIVE_CODE if preload else ())):
        return False
    installed = os.listdir(environment.packages(Path(claim.scratch)).site)
    return not any(name.partition(".")[0] in sys.modules for name in installed)


def _become(claim: Claim, folder: Path, app: App) -> None:
    os.environ.update(environment.for_kernel(claim, folder))
    os.chdir(claim.cwd)
    time.tzset()
    tempfile.tempdir = None
    packages = environment.packages(Path(claim.scratch))
    sys.prefix = sys.exec_prefix = str(packages.root)
    sys.executable = str(packages.python)
    before = list(sys.path)
    for name in sorted(os.listdir(packages.site)):
        if name.endswith(".pth") and name != environment.LINK_TO_BASE:
            site.addpackage(str(packages.site), name, None)
    added = [str(packages.site), *(entry for entry in sys.path if entry not in before)]
    at = before.index("") + 1 if "" in before else len(before)
    sys.path[:] = before[:at] + added + before[at:]
    importlib.invalidate_caches()
    if spawn := sys.modules.get("multiprocessing.spawn"):
        spawn.set_executable(sys.executable)
    assert app.shell
    app.shell.user_ns["_dh"][:] = [Path(claim.cwd)]
    app.shell.starting_dir = claim.cwd
    if session := os.environ.get("JPY_SESSION_NAME"):
        app.shell.user_ns["__session__"] = session


def _reseed() -> None:
    """`random` does this by itself at a fork."""
    multiprocessing.process.current_process().authkey = os.urandom(32)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _leave(app: App) -> None:
    """What an interpreter's exit does for the user, without the half second of taking itself apart."""
    atexit.unregister(app.close)
    atexit._run_exitfuncs()
    for thing in gc.get_objects():
        if issubclass(type(thing), io.IOBase) and thing not in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                thing.flush()
    children.libc.fflush(None)
    os._exit(0)


def run(pipe: socket.socket, folder: Path, preload: Sequence[str], *, forked: bool) -> None:
    _reseed()
    app = _initialise(folder)
    assert app.shell
    stamp = app.config_stamp()
    # Once through the slow first time of what every cell does.
    app.shell.run_cell("0", silent=True)
    app.shell.display_formatter.format(0)
    gc.freeze()
    if forked:
        app.serve_until(pipe)
    claim = protocol.receive(pipe)
    if not isinstance(claim, Claim):
        return
    try:
        if forked and not (_is_fit(claim, preload) and stamp == app.config_stamp()):
            return protocol.send(pipe, Unfit())
        (folder / CLAIMED).touch()
        if forked:
            _become(claim, folder, app)
        elif problem := _import(preload):
            return protocol.send(pipe, Failed(problem))
    except OSError as error:
        return protocol.send(
            pipe, Failed(f"The kernel cannot use {error.filename or claim.scratch}: {error.strerror}.")
        )
    own.connect(folder)
    app.finish()
    protocol.send(pipe, Ready())
    pipe.close()
    app.start()
    _leave(app)


if __name__ == "__main__":
    inherited = socket.socket(fileno=int(sys.argv[1]))
    inherited.set_inheritable(False)
    # IPython puts the user's namespace in place of __main__, so the code must run under its own name.
    importlib.import_module(f"{__package__}.kernel").run(inherited, Path(sys.argv[2]), sys.argv[3:], forked=False)
