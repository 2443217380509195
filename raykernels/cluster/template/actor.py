"""The template actor: holds a fork server in one environment, which Ray has set up around it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import tempfile
from pathlib import Path

from ...checkpoints.local import LocalCopy
from ...config import Config
from ...errors import RayKernelsError
from ...net.rpc import Dispatcher, handler
from ...node import environment
from ...node.spawn.template import Template
from ...wire.checkpoints import RemoveLocalCopy
from ...wire.operating import DeleteScratch
from ...wire.service import Expect, Prepare
from ..actors import Served


class TemplateActor(Served):
    def __init__(self, preload: list[str], inherited: list[str], variables: dict[str, str], in_folder: bool) -> None:
        super().__init__()
        self._preload, self._cwd = preload, os.getcwd() if in_folder else "/"
        self._variables = {**variables, **environment.matching(os.environ, [*environment.INHERITED, *inherited])}
        # Sandboxes are forked from it too. A kernel that may have the token gets it with its claim.
        for name in environment.matching(self._variables, ["RAY_AUTH_*", "RAY_TLS_*", "RAY_REDIS_*", "REDIS_PASSWORD"]):
            del self._variables[name]
        if in_folder:
            self._variables["RAYKERNELS_WORKING_DIR"] = self._cwd
        self._template: Template | None = None
        self._lock = asyncio.Lock()
        self.dispatcher = Dispatcher(self)

    @handler
    async def prepare(self, op: Prepare) -> str:
        async with self._lock:
            if self._template is None or not self._template.alive:
                self._template = await asyncio.to_thread(
                    Template, self._preload, op.prewarm_count, self._variables, self._cwd
                )
            self._template.keep_ahead(op.prewarm_count)
            return self._template.socket

    @handler
    async def remove_checkpoints(self, op: RemoveLocalCopy) -> None:
        await asyncio.to_thread(LocalCopy(Path(op.scratch), op.kernel, op.node_id).remove)

    @handler
    async def delete_scratch(self, op: DeleteScratch) -> None:
        def delete() -> None:
            # Several nodes may have the same scratch, and only one of them gets to move a folder. The temporary
            # folder's clean-up follows no link, and copes with folders that were made read-only.
            root = environment.scratch_root(Config(scratch_dir=op.scratch_dir))
            with tempfile.TemporaryDirectory(prefix=".deleted-", dir=root) as doomed:
                for number, folder in enumerate(environment.scratches_of(root, op.namespace)):
                    with contextlib.suppress(FileNotFoundError):
                        folder.rename(Path(doomed, str(number)))

        try:
            await asyncio.to_thread(delete)
        except OSError as error:
            raise RayKernelsError(f"{error.filename} cannot be deleted: {error.strerror}.") from None

    @handler
    async def expect(self, op: Expect) -> None:
        if self._template and self._template.alive:
            self._template.expect()
