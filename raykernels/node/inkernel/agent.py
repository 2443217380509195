"""What raykernels does inside an IPython kernel: it answers `raykernels_request` on the shell channel.

A request waits its turn behind cells, as any shell message does, but leaves no trace in the namespace, the
history or the execution count. Templates import this module, so the work is imported when it is asked for.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ...errors import RayKernelsError
from ..protocol import REPLY, REQUEST
from . import checkpoints, outside
from .baseline import Baseline

if TYPE_CHECKING:
    from .transfer import Transfers

Content = dict[str, Any]


def install(kernel: Any) -> None:
    """Call this once the kernel's folder, variables and import path are set."""
    outside.install(kernel.shell)
    kernel.shell_handlers[REQUEST] = _Agent(kernel).answer


class _Agent:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._baseline = Baseline.now()
        self._checkpoints = checkpoints.current = checkpoints.Checkpoints(kernel, self._baseline)

    def answer(self, stream: Any, ident: Any, message: Content) -> None:
        content = dict(message["content"])
        try:
            reply = {"status": "ok", **self._operation(content.pop("op", None), message["buffers"])(**content)}
        except BaseException as error:  # Whoever asked is waiting, also after an interrupt.
            text = str(error) if isinstance(error, RayKernelsError) else f"{type(error).__name__}: {error}"
            reply = {"status": "error", "evalue": text}
        buffers = reply.pop("buffers", None)
        self._kernel.session.send(stream, REPLY, reply, message, ident, buffers=buffers)

    def _operation(self, name: object, buffers: Sequence[memoryview]) -> Callable[..., Content]:
        match name:
            case "save" | "restore":
                from .. import snapshot

                return functools.partial(getattr(snapshot, name), self._kernel.shell, self._baseline)
            case "save_checkpoint":
                return self._checkpoints.save
            case "load_checkpoint":
                return self._checkpoints.load
            case "wait_for_checkpoints":
                return self._checkpoints.wait
            case "gpu_counted":
                from .running import gpu_counted

                return lambda: {"used": gpu_counted()}
            case "gpu_used":
                from .running import gpu_used

                return lambda: {"used": gpu_used()}
            case "join_ray":
                from .private_ray import join

                return join
            case "push":
                self._checkpoints.note_change()
                return functools.partial(self._transfers.push, buffers)
            case "pull" | "piece" | "drop":
                return getattr(self._transfers, name)
        raise RayKernelsError(f"This kernel does not know the request {name!r}. Upgrade it with `raykernels up`.")

    @functools.cached_property
    def _transfers(self) -> Transfers:
        from .transfer import Transfers

        return Transfers(self._kernel.shell.user_ns)
