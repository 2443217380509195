"""The kernel process: ipykernel, initialised in advance and given to a user by a claim.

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
import sysconfig
import tempfile
import threading
import time
import tokenize
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # a file in the notebook's folder must not stand in for a module that we need

from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from jupyter_core import paths as jupyter_paths
from tornado.ioloop import IOLoop

from ... import load_ipython_extension
from ...packages import layers
from ...packages.overlay import LINK_TO_BASE, Overlay
from .. import environment, protocol
from ..protocol import Claim, Failed, Ready, Unfit
from ..sandbox import box
from . import agent, own, packages, sizing
from .output import OutStream
from .shutdown import Shutdown, expect_the_kill

CLAIMED = "claimed"
_CHILDREN_EXIT_WITHIN = 0.5
_NO_HISTORY_FILE = "--HistoryManager.hist_file=:memory:"

_READ_AT_START = (
    *("PYTHON*", "IPYTHON*", "JUPYTER_*", "PYDEVD_*", "DEBUGPY_*", "HOME", "LANG*", "LC_*", "LD_*"),
    *("MALLOC_*", "GLIBC_*", "OPENSSL_*"),
)
_READ_BY_NATIVE_CODE = (
    *("*_NUM_THREADS", "OMP_*", "KMP_*", "MKL_*", "OPENBLAS_*", "NPY_*", "ARROW_*", "POLARS_*"),
    *("CUDA_*", "NCCL_*", "PYTORCH_*", "TORCH_*", "TF_*", "XLA_*"),
)
_IMPORTED_BY_A_FIRST_CELL = (
    *("ipykernel.debugger", "IPython.extensions.storemagic", "raykernels.jupyter.magics", "IPython.core.oinspect"),
    *("IPython.core.debugger", "IPython.core.completerlib", "IPython.core.history", "tornado.platform.asyncio"),
    *("faulthandler", "importlib.readers"),
)

_read_by_preload: set[str] = set()
_forkable = True


@contextlib.contextmanager
def _noting_variables() -> Iterator[None]:
    """Record the names of the environment variables that are read meanwhile."""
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
            return f"preload could not import {name!r}: {problem}. Fix the name, or add it to packages."
    return None


def _native_code_can_fork() -> bool:
    """A fork would lose a library's threads, and cannot use a GPU that its parent has opened."""
    from .running import gpu_used

    if not (child := os.fork()):  # a pool of threads that is ready for forks, as OpenBLAS's is, stops at one
        os._exit(0)
    os.waitpid(child, 0)
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just stopped
            names.append((thread / "comm").read_text())
    return (
        sum(not name.startswith("jemalloc") for name in names) == 1 and not gpu_used()
    )  # jemalloc does without its own


def prepare_template(preload: Sequence[str]) -> str | None:
    """Import the modules that a template's kernels will share. Return what went wrong, or None."""
    global _forkable
    for name in _IMPORTED_BY_A_FIRST_CELL:
        importlib.import_module(name)
    environment.matching({}, _READ_AT_START + (_READ_BY_NATIVE_CODE if preload else ()))  # compiled once for all
    list(tokenize.generate_tokens(io.StringIO("0").readline))  # and so is the tokenizer's pattern
    sysconfig.get_config_vars()  # read once for all
    layers.look_ahead()
    sizing.install()
    with _noting_variables():
        problem = _import(preload)
    _forkable = threading.active_count() == 1 and (not preload or _native_code_can_fork())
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
        """Flush the cell's output, so that the reply which is about to be sent does not overtake it."""
        if isinstance(sys.stdout, OutStream):
            sys.stdout.flush(always=True)
        return super().finish_metadata(*arguments)

    def should_handle(self, stream: Any, msg: dict[str, Any], idents: Any) -> bool:
        return not own.was_recalled(msg["header"]["msg_id"])

    async def _progressively_terminate_all_children(self) -> None:
        """ipykernel waits up to 29 s, even for a child that has exited, and so is killed with its files unwritten."""
        expect_the_kill()
        terminating = asyncio.ensure_future(super()._progressively_terminate_all_children())
        await asyncio.wait([terminating], timeout=_CHILDREN_EXIT_WITHIN)
        terminating.cancel()  # the nanny kills those that are left

    def _set_variables(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        """Set the variables of a new grant, and tell the libraries that read them only at import."""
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
    """An IPKernelApp whose `initialize` runs no extension or startup file. `finish` runs those, after the claim."""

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
        """Answer an actor that connects early, until `pipe` is readable. Startup files need the loop stopped."""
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


def _initialise(folder: Path, arguments: Sequence[str]) -> App:
    launcher = sys.modules["ipykernel"].__path__[0] + "_launcher.py"
    sys.argv = [launcher, "-f", str(folder / environment.CONNECTION_FILE), *arguments]
    app = App.instance(kernel_class=Kernel, outstream_class=f"{OutStream.__module__}.OutStream")
    # The usual history file would be shared by every user of the node.
    names_history = any(argument.startswith("--HistoryManager.hist_file") for argument in arguments)
    app.initialize([*sys.argv[1:], *([] if names_history else [_NO_HISTORY_FILE])])
    return app


def _is_fit(claim: Claim, overlay: Overlay, preload: Sequence[str]) -> bool:
    """Whether this prewarmed kernel can become what a new interpreter would be for the claim."""
    changed = {name: value for name, value in claim.theirs.items() if os.environ.get(name) != value}
    if not _forkable or changed.keys() & _read_by_preload or set(claim.arguments) - {_NO_HISTORY_FILE}:
        return False
    if environment.matching(changed, _READ_AT_START + (_READ_BY_NATIVE_CODE if preload else ())):
        return False
    installed = [name for folder in overlay.sites for name in os.listdir(folder)]
    return not any(name.partition(".")[0] in sys.modules for name in installed)


def _become(claim: Claim, folder: Path, overlay: Overlay, app: App) -> None:
    """Decide again what the interpreter and IPython decided as they started."""
    os.environ.update(environment.for_kernel(claim, folder, overlay))
    os.chdir(claim.cwd)
    time.tzset()
    tempfile.tempdir = None
    _enter(overlay)
    sys.path[:0] = environment.source_folders(claim)
    importlib.invalidate_caches()
    assert app.shell
    app.shell.user_ns["_dh"][:] = [Path(claim.cwd)]
    app.shell.starting_dir = claim.cwd
    if session := os.environ.get("JPY_SESSION_NAME"):
        app.shell.user_ns["__session__"] = session


def _enter(overlay: Overlay) -> None:
    """Make this interpreter the overlay's, also for the modules that noted its prefix when they were imported."""
    prefix = str(overlay.root)
    sys.prefix = sys.exec_prefix = prefix
    sys.executable = str(overlay.python)
    site.PREFIXES[:] = [prefix]
    sysconfig.get_config_vars().update(base=prefix, platbase=prefix)
    jupyter_paths.ENV_JUPYTER_PATH[:] = [f"{prefix}/share/jupyter"]
    jupyter_paths.ENV_CONFIG_PATH[:] = [f"{prefix}/etc/jupyter"]
    if spawn := sys.modules.get("multiprocessing.spawn"):
        spawn.set_executable(sys.executable)
    before = list(sys.path)
    for folder in overlay.sites:
        sys.path.append(str(folder))
        for name in sorted(os.listdir(folder)):
            if name.endswith(".pth") and name != LINK_TO_BASE:
                site.addpackage(str(folder), name, None)
    added = [entry for entry in sys.path if entry not in before]
    at = before.index("") + 1 if "" in before else len(before)
    sys.path[:] = before[:at] + added + before[at:]


def _reseed() -> None:
    """Give a fork its own random numbers and keys. The `random` module does that by itself."""
    multiprocessing.process.current_process().authkey = os.urandom(32)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def run(pipe: socket.socket, folder: Path, preload: Sequence[str], *, forked: bool) -> None:
    """Be a kernel. A forked one gets ready before its claim comes, and a new interpreter's is already on its way."""
    _reseed()
    claim = None if forked else protocol.receive(pipe)
    app = _initialise(folder, claim.arguments if isinstance(claim, Claim) else ())
    assert app.shell
    stamp = app.config_stamp()
    # The first cell and the first display are slow, so they are done ahead.
    app.shell.run_cell("0", silent=True)
    app.shell.display_formatter.format(0)
    gc.freeze()
    shutdown = Shutdown(preloaded=bool(preload))
    if forked:
        app.serve_until(pipe)
        claim = protocol.receive(pipe)
    if not isinstance(claim, Claim):
        return
    try:
        overlay = packages.prepare(claim, pipe, folder) if forked else packages.current()
        if forked and not (_is_fit(claim, overlay, preload) and stamp == app.config_stamp()):
            return protocol.send(pipe, Unfit())
        (folder / CLAIMED).touch()
        if forked:
            _become(claim, folder, overlay, app)
        app.connection_file = environment.connection_file(claim, folder)
    except packages.FAILURES as error:
        return protocol.send(pipe, packages.failure(error, claim))
    sys.argv[2:] = [app.connection_file, *claim.arguments]
    if problem := _import([*preload, *claim.preload]):
        return protocol.send(pipe, Failed(problem))
    own.connect(folder)
    packages.install(app.kernel, overlay)
    app.finish()
    protocol.send(pipe, Ready(layers=layers.names_of(overlay), missing=packages.missing(claim, overlay)))
    pipe.close()
    app.start()
    atexit.unregister(app.close)  # it waits for ZMQ, whose sockets go with the process anyway
    shutdown.exit()


if __name__ == "__main__":
    inherited = socket.socket(fileno=int(sys.argv[1]))
    inherited.set_inheritable(False)
    sizing.install()
    # IPython puts the user's namespace in place of __main__, so the code must run under its own name.
    importlib.import_module(f"{__package__}.kernel").run(inherited, Path(sys.argv[2]), sys.argv[3:], forked=False)
