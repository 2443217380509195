"""A notebook's Ray kernels: those it has started or chosen, and the one that it may itself be running on."""

from __future__ import annotations

import ast
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from IPython.display import publish_display_data

from .. import compat, display  # noqa: F401  (a running process of release 0.1 imports this file late)
from ..errors import InvalidRequest, KernelNotFound
from ..model import KernelInfo
from ..node.inkernel import own
from ..wire import ops

if TYPE_CHECKING:
    from ..client.kernel import Kernel
    from .mirror import Mirror

_BAR_MIN_BYTES = 8 * 2**20
_BAR_INTERVAL = 0.1


def show(text: str, html: str) -> None:
    publish_display_data({"text/plain": text, "text/html": html})


class Notebook:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.current: Mirror | None = None
        self.mirrors: dict[str, Mirror] = {}
        """Each kernel's mirror, under the kernel's name."""

    def adopt(self, kernel: Kernel) -> Mirror:
        from .mirror import Mirror

        mirror = Mirror(self.shell, kernel)
        self.mirrors[kernel.name] = mirror
        return mirror

    def find(self, name: str | None, namespace: str | None = None, cluster: str | None = None) -> Mirror | None:
        """Return the mirror of the named kernel, else of the current one. None means the kernel that we run in."""
        if name is None:
            if self.current is None and not own.inside():
                raise InvalidRequest("No kernel is chosen. Run `%raykernel start`, or `%raykernel use NAME`.")
            return self.current
        known = self.mirrors.get(name)
        if known and known.alive and not namespace and not cluster:
            return known
        if own.inside() and not cluster:
            me: KernelInfo = own.ask(ops.Describe())
            if name == me.name and namespace in (None, me.namespace):
                return None
        from ..client import loop
        from ..client.api import get

        try:
            kernel = get(name, namespace, cluster=cluster)
        except KernelNotFound:
            if known and not (known.kernel._bridge.closed or namespace or cluster):
                return known  # It has died, and can still be restarted or asked for its logs.
            raise
        if known and known.alive and known.kernel.id == kernel.id:
            loop.run(kernel._core._close(None))
            return known
        return self.adopt(kernel)

    def other(self, name: str | None, doing: str) -> Mirror:
        if mirror := self.find(name):
            return mirror
        raise InvalidRequest(f"This notebook runs on that kernel itself, so there is nothing to {doing}.")

    def push(self, mirror: Mirror, names: Sequence[str]) -> None:
        from ..client import objects

        for name in names:
            objects.check_variable(name)
            if name not in self.shell.user_ns:
                raise InvalidRequest(f"This notebook has no variable {name!r}.")
        with _ProgressBar(self.shell, f"Sending {', '.join(names)}") as bar:
            objects.push(mirror.kernel._bridge, {name: self.shell.user_ns[name] for name in names}, bar.update)

    def pull(self, mirror: Mirror, names: Sequence[str]) -> None:
        """Fetch variables. Each is assigned as it arrives, so that a misspelt name wastes no long transfer."""
        from ..client import objects

        for name in names:
            with _ProgressBar(self.shell, f"Fetching {name}") as bar:
                self.shell.user_ns[name] = objects.pull(mirror.kernel._bridge, name, bar.update)

    def run_here(self, code: str) -> Any:
        """Run a `%%raykernel` cell that names this very kernel, and return the value of its last expression."""
        __tracebackhide__ = True
        shell = self.shell
        source = shell.transform_cell(code)
        name = shell.compile.cache(source, shell.displayhook.prompt_count, raw_code=code)
        tree = ast.parse(source, name)
        last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, name, "exec"), shell.user_ns)
        return last and eval(compile(ast.Expression(last), name, "eval"), shell.user_ns)


class _ProgressBar:
    """Shows a large transfer's progress in one output, or on one line of a terminal."""

    def __init__(self, shell: Any, what: str) -> None:
        self._what = what
        self._in_jupyter = hasattr(shell, "kernel")
        self._transient: Mapping[str, str] = {"display_id": uuid.uuid4().hex}
        self._drawn: float | None = None

    def __enter__(self) -> _ProgressBar:
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn and not self._in_jupyter:
            print()

    def update(self, done: int, total: int) -> None:
        now = time.monotonic()
        if total < _BAR_MIN_BYTES or (self._drawn and done < total and now - self._drawn < _BAR_INTERVAL):
            return
        text = display.progress_text(self._what, done, total)
        if self._in_jupyter:
            data = {"text/plain": text, "text/html": display.progress_html(self._what, done, total)}
            publish_display_data(data, transient=self._transient, update=self._drawn is not None)
        else:
            print(f"\r{text:<60}", end="", flush=True)
        self._drawn = now
