"""Runs a notebook's cells with no client attached, and stores their outputs and files on the head.

It sends one cell at a time, as the client `LOCAL`. So the kernel can move between any two cells: the next cell then
waits among the pending ones, which move with the kernel, and the next supervisor loads the rest from the head.
"""

from __future__ import annotations

import asyncio
import functools
import io
import logging
import tempfile
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ... import logs
from ...config import Config
from ...errors import InvalidRequest, RayKernelsError
from ...net import blobs
from ...net.retry import Backoff
from ...net.rpc import handler
from ...net.sockets import new_author
from ...net.tasks import Changes
from ...sync import results
from ...wire import jupyter
from ...wire.calls import ProtocolError, decode, encode_lossy
from ...wire.jupyter import CONTENT, HEADER, PARENT, Message
from ...wire.ops import Notice
from ...wire.outputs import CappedOutputs, Displays
from ...wire.runs import BeginRun, Run, StoreRun, blob_of
from ...wire.session import Channel
from .cells import Cells
from .clients import LOCAL, Clients
from .files import KernelFiles

log = logging.getLogger(__name__)

MAX_OUTPUT = 64 * 2**20
"""A cell keeps at most half of what the earlier ones have left of this, and at least `MIN_OUTPUT`."""
MIN_OUTPUT = 2**16
STORE_EVERY = 5


class Unattended:
    def __init__(
        self, kernel: str, cells: Cells, clients: Clients, files: KernelFiles, config: Callable[[], Config]
    ) -> None:
        self._kernel, self._cells, self._clients, self._files, self._config = kernel, cells, clients, files, config
        self.on_progress: Callable[[], None] = lambda: None
        self.on_end: Callable[[str], None] = lambda reason: None
        """Is given the reason for which the kernel is to end."""
        self._author = new_author()
        self._run: Run | None = None
        self._displays: Displays = {}
        self._outputs = CappedOutputs(0)
        self._room = MAX_OUTPUT
        self._reply: dict[str, Any] | None = None
        self._is_idle = self._is_unstored = self._is_stopping = self._is_finished = False
        self._storing = asyncio.Lock()
        self._changes = Changes()

    @property
    def progress(self) -> tuple[int, int] | None:
        return (self._run.done, len(self._run.cells)) if self._run else None

    @handler
    async def begin(self, op: BeginRun) -> None:
        if self._run or not op.run.cells:
            raise InvalidRequest("A kernel runs one notebook, and that must have a cell.")
        mirror = self._files.mirror
        before = await asyncio.to_thread(results.stamps, mirror) if mirror else None
        run = Run(notebook=op.run.notebook, cells=op.run.cells, before=before)
        await self._clients.upload(blob_of(self._kernel, "run"), io.BytesIO(encode_lossy(run)))
        self._adopt(run)
        self._send_next()

    def _adopt(self, run: Run) -> None:
        self._run = run
        self._clients.local = self._on_message
        self._room -= len(encode_lossy([cell.outputs for cell in run.cells]))
        self._expect_cell()

    def _expect_cell(self) -> None:
        self._outputs = CappedOutputs(max(self._room // 2, MIN_OUTPUT), self._displays)
        self._reply = None
        self._is_idle = False

    @property
    def _msg_id(self) -> str:
        assert self._run
        return f"{self._kernel}-run-{self._run.done}"

    def _send_next(self) -> None:
        assert self._run
        cell = self._run.cells[self._run.done]
        content = {"code": cell.code, "silent": False, "allow_stdin": False, "stop_on_error": not cell.may_fail}
        request = self._author.write("execute_request", content, msg_id=self._msg_id)
        self._cells.from_client(Channel.SHELL, LOCAL, request)
        self.on_progress()

    def _on_message(self, channel: Channel, message: Message) -> None:
        assert self._run
        if self._run.done == len(self._run.cells):
            return
        if len(message) == 1:
            notice: Notice = decode(message[0], Notice)
            message = self._author.notice(notice.text, b"{}", good=notice.good)
        elif jupyter.header_of(message[PARENT]).msg_id != self._msg_id:
            return
        msg_type, content = jupyter.header_of(message[HEADER]).msg_type, jupyter.loads(message[CONTENT])
        if msg_type == "execute_reply":
            self._reply = content
        elif msg_type == "status":
            self._is_idle = content.get("execution_state") == "idle"
        elif msg_type == "execute_input" and isinstance(count := content.get("execution_count"), int):
            self._run.cells[self._run.done].execution_count = count
        else:
            self._outputs.add(msg_type, content)
        self._is_unstored = True
        self._changes.notify()
        if self._reply and self._is_idle and not self._is_stopping:
            self._end_cell(self._reply)

    def _end_cell(self, reply: dict[str, Any]) -> None:
        assert self._run
        run = self._run
        cell = run.cells[run.done]
        cell.outputs = self._outputs.result()
        self._room -= len(encode_lossy(cell.outputs))
        run.done += 1
        self._expect_cell()
        if reply.get("status") != "ok" and not cell.may_fail:
            failure = f"{reply.get('ename', 'Aborted')}: {reply.get('evalue', '')}"[:1000]
            self._stop(f"Cell {run.done} of {len(run.cells)} failed with {failure}", "a cell of its notebook failed")
        elif run.done == len(run.cells):
            self._stop(None, "its notebook has run to its end")
        else:
            self._send_next()

    def _stop(self, error: str | None, reason: str) -> None:
        assert self._run
        self._run.error = error
        self._is_stopping = True
        asyncio.get_running_loop().call_soon(self.on_end, reason)

    def note_restart(self) -> None:
        """End the run, since its later cells would not have the variables of the earlier ones."""
        if self._run and not self._is_stopping:
            error = f"The kernel was restarted in cell {self._run.done + 1} of {len(self._run.cells)}."
            self._stop(error, "it was restarted in the middle of its notebook")

    # Storing and loading.

    async def keep_storing(self) -> None:
        """Store the outputs as they come, so that they outlast the node. This takes a tenth of the time at most."""
        while await self._changes.until(lambda: self._is_unstored):
            began = time.monotonic()
            with logs.ignoring(f"store the run of the kernel {self._kernel}", RayKernelsError):
                await self.store()
            await asyncio.sleep(max(STORE_EVERY, 9 * (time.monotonic() - began)))

    async def store(self, *, with_files: bool = False) -> None:
        if (run := self._run) is None:
            return
        async with self._storing:
            if with_files and run.before is not None and (mirror := self._files.mirror):
                most = int(self._config().hibernation.max_files_size)
                with tempfile.TemporaryFile() as archive:
                    run.left = await asyncio.to_thread(results.pack, mirror, run.before, most, archive)
                    archive.seek(0)
                    await self._clients.upload(blob_of(self._kernel, "files"), archive)
                run.has_files = True
            cells = list(run.cells)
            if run.done < len(cells):
                cells[run.done] = replace(cells[run.done], outputs=self._outputs.result())
            self._is_unstored = False
            try:
                data = encode_lossy(replace(run, cells=cells))
                await self._clients.upload(blob_of(self._kernel, "run"), io.BytesIO(data))
            except BaseException:
                self._is_unstored = True
                raise

    @handler
    async def store_all(self, op: StoreRun) -> None:
        if self._is_stopping:
            await self._changes.until(lambda: self._is_finished)
        else:
            await self.store(with_files=True)

    async def finish(self, reason: str, timeout: float) -> None:
        """Store the outcome. The kernel's process must have ended, for this `reason`, so that its files are whole."""
        assert self._run
        run = self._run
        if not self._is_stopping:
            run.error = f"The kernel ended in cell {run.done + 1} of {len(run.cells)}: {reason}."
            self._outputs.add("error", {"ename": "KernelDied", "evalue": run.error, "traceback": [run.error]})
        self._is_stopping = True
        run.has_files = False
        backoff = Backoff(f"store the run of the kernel {self._kernel}", 1, 30, timeout=timeout)
        try:
            with logs.ignoring(f"store the run of the kernel {self._kernel}", RayKernelsError, OSError):
                await backoff.retry(self.store, RayKernelsError)  # The outputs go first, since the files may be large.
                run.has_ended = True
                await backoff.retry(functools.partial(self.store, with_files=True), RayKernelsError, OSError)
        finally:
            self._is_finished = True
            self._changes.notify()

    async def load(self) -> None:
        """Go on with the run of a kernel that has just arrived."""
        try:
            await blobs.download(self._clients, blob_of(self._kernel, "run"), stored := io.BytesIO())
            run: Run = decode(stored.getvalue(), Run)
        except (ProtocolError, InvalidRequest) as error:
            log.warning("The stored run of the kernel %s is damaged: %s", self._kernel, error)
            asyncio.get_running_loop().call_soon(self.on_end, "the stored copy of its notebook was damaged")
            return
        self._adopt(run)
        for output in run.cells[run.done].outputs if run.done < len(run.cells) else ():
            self._outputs.add(output["output_type"], output)

    def check_cell_has_come(self) -> None:
        """End the run if its next cell has not moved with the kernel, as after the loss of its node and the head."""
        if self._run and not (self._is_stopping or self._cells.busy or self._cells.waiting):
            error = f"The kernel was lost in cell {self._run.done + 1} of {len(self._run.cells)}."
            self._stop(error, "it was lost in the middle of its notebook")
