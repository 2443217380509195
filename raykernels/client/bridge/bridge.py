"""One kernel as this machine has it. The Python API, the provisioner, the launcher and the magics all use this."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ... import logs
from ...errors import InvalidRequest, KernelDied, RayKernelsError
from ...model import Checkpoint, KernelInfo, Report, Request
from ...net.retry import Backoff
from ...net.tasks import limited, outcome
from ...policy.lifecycle import BridgePhase as Phase
from ...sync.project import mirror_holding
from ...wire import jupyter, ops
from ...wire.calls import Op, R
from ...wire.checkpoints import RestoreCheckpoint, SaveCheckpoint, UndoCell
from ...wire.forks import Forkable, SaveFork
from ...wire.journal import Part
from ...wire.jupyter import CONTENT, HEADER, Message
from ...wire.live import FollowCells, Followed, queued_cell
from ...wire.session import Channel
from .. import stored
from .follower import Follower
from .outbox import check_message
from .sockets import JupyterSockets
from .traffic import Conversation

SHUTDOWN_FOLLOWS_WITHIN = 0.5
"""Jupyter interrupts a kernel just before it shuts it down, which must not reach one that is to live on."""


class Bridge(Follower):
    """Create it on the client's loop. Only `send`, `subscribe` and `check` may be called from other threads."""

    _interrupt_later: asyncio.TimerHandle | None = None
    _described_actor: str | None = None
    on_shutdown: Callable[[bool], object] | None = None
    """Takes over a Jupyter client's shutdown_request, and is told whether that asks for a restart."""

    async def describe(self) -> KernelInfo:
        if not self._leaving and not self.error:
            with logs.ignoring("ask about the kernel", RayKernelsError, asyncio.TimeoutError):
                if self._outbox.flowing:
                    info = await limited(5, self.link.call(ops.Describe()))
                else:
                    info = await self.link.ask(ops.Find(self.info.namespace, self.info.id), timeout=1)
                if not self.error and self.phase != Phase.STARTING:
                    self.info = info
                    self._described_actor = info.actor_name
        # An actor that does not know that its name was given out may be used for somebody else's kernel.
        actor = self.info.actor_name if self.info.actor_name == self._described_actor else None
        return replace(self.info, link=self.link.info(), actor_name=actor)

    async def change(self, op: ops.HibernateKernel | ops.ResizeKernel) -> Report:
        """Hibernate or resize the kernel. If this is cancelled, a resize that still waits is given up."""
        if not (isinstance(op, ops.ResizeKernel) and self._can_be_revived):
            self.check()
        if self.workdir and self.phase == Phase.READY:
            await self.workdir.flush()
        actor = self.link.actor
        if isinstance(op, ops.ResizeKernel):
            op = replace(op, token=op.token or uuid.uuid4().hex)
        try:
            report = await outcome(self._tasks.spawn(self.link.ask(op)), self._was_closed)
        except asyncio.CancelledError:
            if isinstance(op, ops.ResizeKernel):
                self._tasks.spawn(self.link.ask(ops.CancelResize(op.id, op.token)))
            raise
        if report.moved or isinstance(op, ops.HibernateKernel):
            await self.changes.until(lambda: self.phase != Phase.READY or self.link.actor != actor, 5)
        await self.describe()
        return report

    @property
    def _can_be_revived(self) -> bool:
        return self.phase == Phase.DEAD and isinstance(self.error, KernelDied) and not self.stopped_on_purpose

    async def checkpoint(self, op: SaveCheckpoint) -> Checkpoint:
        return await self._call_wherever_it_runs(op)

    async def undo(self, op: UndoCell) -> str:
        return await self._call_wherever_it_runs(op)

    async def save_fork(self) -> Forkable:
        await self.until_ready()
        if self.workdir:
            await self.workdir.before_cell()
        return await self._call_wherever_it_runs(SaveFork())

    async def restore(self, checkpoint: str | None) -> Report:
        """Take the kernel back to a checkpoint. One that has died is revived, and detached if it was not ours."""
        if self.phase != Phase.DEAD:
            try:
                return await self._call_wherever_it_runs(RestoreCheckpoint(checkpoint))
            except KernelDied:
                if self.phase != Phase.DEAD:
                    raise
        info, last_cell = self.info, self.traffic.last_cell
        self.request = self.request or Request(
            namespace=info.namespace, name=info.name, profile=info.profile, detached=True
        )
        self.launches.restore = RestoreCheckpoint(checkpoint, last_cell=last_cell, stored_launch=not self._has_launch)
        await self.start()
        if self.info.created == info.created:  # It had only been out of reach, and is as it was.
            return await self._call_wherever_it_runs(RestoreCheckpoint(checkpoint))
        return self._restored

    async def _call_wherever_it_runs(self, op: Op[R]) -> R:
        """Ask the kernel's actor, and ask the next one if the kernel moves or hibernates before it has answered."""
        backoff = Backoff(f"ask the kernel for {op.wire_name}", 0.1, tries=10)
        while True:
            await self.until_ready()
            try:
                return await self.link.call(op)
            except KernelDied as error:  # The link is about to say whether it has moved or died.
                if (pause := backoff.pause_after(error)) is None:
                    raise
                await self.changes.until(lambda: self.phase != Phase.READY, pause)

    async def sync(self) -> None:
        """Return once the project and the kernel's copy of it agree."""
        await self.until_ready()
        info = self.info
        if self.workdir is None:
            if info.workdir and info.scratch and mirror_holding(Path(info.workdir), Path(info.scratch)):
                raise InvalidRequest(
                    "Only the process that started this kernel syncs its files. Use upload() and download() here."
                )
            return
        while True:
            actor = self.link.actor
            problem = await self.workdir.flush()
            if self.phase == Phase.READY and self.link.actor == actor:
                break
            await self.until_ready()  # it has moved or hibernated meanwhile
        if problem:
            raise RayKernelsError(f"The kernel's files and yours still differ: {problem}. Mend that, and try again.")

    async def detach(self) -> None:
        self.check()
        await self.link.ask(ops.DetachKernel(self.info.id))
        self._note_detached()

    async def follow(self, callback: Callable[[dict[str, Any]], None]) -> list[ops.Cell]:
        """The recent cells. `callback` gets each iopub message after them: none is missed, and none comes twice."""
        if self.phase != Phase.READY:
            self.subscribe(callback)
            return await self.link.ask(ops.KernelHistory(self.info.id))
        self._subscribe_after(self.link.client, callback)
        return await self.link.call(ops.MarkedHistory())

    async def follow_cells(self, callback: Callable[[dict[str, Any]], None]) -> tuple[Followed, Callable[[], None]]:
        """As `follow`, with the whole history and the cells that wait. It also returns how to stop following."""
        await self.changes.until(lambda: self.phase != Phase.CONNECTING)
        mark = uuid.uuid4().hex
        is_running = self.phase == Phase.READY
        unsubscribe = self._subscribe_after(mark, callback) if is_running else self.subscribe(callback)
        try:
            if is_running:
                followed = await self.link.call(FollowCells(mark))
            else:
                followed = await stored.history(self.link.ask, self.info.id)
        except BaseException:
            unsubscribe()
            raise
        ours = filter(jupyter.is_shown, [*self.traffic.unanswered, *(item.message for item in self._outbox)])
        known = {cell.id for cell in (*followed.cells, *followed.queued)}
        followed.queued += [cell for cell in map(queued_cell, ours) if cell.id not in known]
        return followed, unsubscribe

    def _subscribe_after(self, mark: str, callback: Callable[[dict[str, Any]], None]) -> Callable[[], None]:
        is_past = False

        def after_the_mark(message: dict[str, Any]) -> None:
            nonlocal is_past
            if is_past:
                callback(message)
            is_past = is_past or message["content"].get("mark") == mark

        return self.subscribe(after_the_mark)

    async def forward(self, port: int, local_port: int = 0) -> str:
        await self.until_ready()
        return await self.forwarder.forward(port, local_port)

    def listen(self, connection: Mapping[str, Any]) -> dict[str, Any]:
        """Bind the Jupyter ports, for the rest of this bridge's life."""
        if self.traffic.sockets is None:
            self.traffic.sockets = JupyterSockets(connection, self._from_client, self.link.set_backpressure)
        return self.traffic.sockets.connection

    def send(
        self,
        channel: Channel,
        msg_type: str,
        content: dict[str, Any],
        *,
        buffers: Sequence[Part] = (),
        metadata: dict[str, Any] | None = None,
        msg_id: str | None = None,
    ) -> Conversation:
        if self._restart is None:
            self.check()
        key, conversations = msg_id or uuid.uuid4().hex, self.traffic.conversations
        message = self.traffic.author.write(msg_type, content, metadata=metadata, msg_id=key)
        message += [memoryview(buffer).cast("B") for buffer in buffers]
        conversation = conversations[key] = Conversation(key, lambda: conversations.pop(key, None), self._check_link)
        self._loop.call_soon_threadsafe(self._from_client, channel, message)
        return conversation

    def subscribe(self, callback: Callable[[dict[str, Any]], None]) -> Callable[[], None]:
        def unsubscribe() -> None:
            with contextlib.suppress(ValueError):
                self.traffic.subscribers.remove(callback)

        self.traffic.subscribers.append(callback)
        return unsubscribe

    def interrupt(self, *, may_be_shutdown: bool = False) -> None:
        if self._leaving:
            return
        if may_be_shutdown and not self.owned:
            self._interrupt_later = self._interrupt_later or self._loop.call_later(
                SHUTDOWN_FOLLOWS_WITHIN, self.interrupt
            )
            return
        self._cancel_interrupt()
        self._outbox.fail(KeyboardInterrupt("The cell was interrupted before it started."))
        if self.phase == Phase.READY or self.traffic.awaits_replies:
            self.link.send(Channel.CONTROL, self.traffic.author.write("interrupt_request", {}))

    def _cancel_interrupt(self) -> None:
        if self._interrupt_later:
            self._interrupt_later.cancel()
            self._interrupt_later = None

    def _obey_shutdown(self, restart: bool) -> None:
        self._tasks.spawn(self.restart() if restart else self.close("a client shut it down" if self.owned else None))

    def _from_client(self, channel: Channel, message: Message) -> None:
        header = jupyter.header_of(message[HEADER])
        if header.msg_type == "interrupt_request":
            self.interrupt(may_be_shutdown=message[jupyter.IDENTITIES] != jupyter.NO_IDENTITIES)
            self.traffic.deliver(channel, self.traffic.author.reply(message, {"status": "ok"}))
        elif header.msg_type == "shutdown_request":
            restart = bool(jupyter.loads(message[CONTENT]).get("restart"))
            self._cancel_interrupt()
            self.traffic.deliver(channel, self.traffic.author.reply(message, {"status": "ok", "restart": restart}))
            (self.on_shutdown or self._obey_shutdown)(restart)
        elif problem := check_message(message, header):
            self.traffic.fail(message, problem)
        elif not self._outbox.put(channel, message, header):
            self._tend_outbox(say=header.msg_type == "execute_request")
