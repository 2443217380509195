"""One kernel as this machine has it. The Python API, the provisioner, the launcher and the magics all use this."""

from __future__ import annotations

import asyncio
import contextlib
import getpass
import socket
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...errors import InvalidRequest, KernelDied, RayKernelsError
from ...model import KernelInfo, Request, State
from ...net.rpc import Remote, spawn
from ...net.tasks import within
from ...sync.workdir import Workdir
from ...wire import codec, jupyter, ops
from ...wire.calls import Op, R, decode
from ...wire.journal import Part
from ...wire.jupyter import CONTENT, HEADER, Message
from ...wire.session import Channel, Delivery
from .. import exit_watcher, packages
from ..discovery.clusters import Endpoint
from .link import Link, Moved
from .outbox import Outbox
from .ports import Forwarder
from .sockets import JupyterSockets
from .traffic import Conversation, Traffic

UNOWNED_TIMEOUT = 600
SHUTDOWN_FOLLOWS_WITHIN = 0.5
"""Jupyter interrupts a kernel just before it shuts it down, which must not reach one that is to live on."""


class _Lane:
    def __init__(self, bridge: Bridge, channel: Channel) -> None:
        self._bridge, self._channel = bridge, channel

    async def call(self, op: Op[R]) -> R:
        self._bridge.check()
        return await self._bridge.link.call(op, self._channel)


class Bridge:
    """Create it on the client's loop. Only `send` and `subscribe` may be called from other threads."""

    def __init__(
        self,
        endpoint: Endpoint,
        info: KernelInfo,
        request: Request | None = None,
        env: Mapping[str, str] | None = None,
        workdir: Path | None = None,
        *,
        in_notebook: bool = False,
    ) -> None:
        self.info, self.request, self._env = info, request, dict(env or {})
        self.owned = request is not None and not request.detached
        self.link = Link(endpoint, info.id, self, request.grace if request and self.owned else UNOWNED_TIMEOUT)
        self.traffic = Traffic(in_notebook=in_notebook)
        self.notice = self.traffic.notice
        self.error: RayKernelsError | None = None
        """Why there is no kernel now."""
        self.stopped_on_purpose = self.start_on_demand = self.closed = False
        self.waiting = asyncio.Event()
        """Set once the kernel is known to be waiting for something."""
        self.placed = asyncio.Event()
        """Set once it has its place, if it is of a kind that no node refuses."""
        self.on_shutdown: Callable[[bool], object] = self._obey_shutdown
        self.on_death: Callable[[], object] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._workdir = Workdir(self.remote(Channel.FILES), workdir, self.notice) if workdir else None
        if self._workdir:
            self._workdir.kernel_name = lambda: self.info.name
        self._forwarder = Forwarder(self.remote(Channel.PORTS))
        self._in_notebook = in_notebook
        self._restarting = self._ending = False
        self._settled = asyncio.Event()
        """It is ready, or there is an error."""
        self._queue = Outbox(self.link, self.traffic, self._workdir)
        self._ended_early: ops.Ended | None = None
        """Heard before it was ready."""
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._interrupt_later: asyncio.TimerHandle | None = None

    # Its life.

    async def start(self) -> None:
        """Create the kernel, or bring a dead one back. Returns once it answers."""
        assert self.request
        self.error, self._queue.ready, self._ending = None, False, False
        self.stopped_on_purpose = self.start_on_demand = False
        self.info = replace(self.info, state=State.pending, reason=None)
        self._ended_early = None
        self._settled.clear()
        self.waiting.clear()
        try:
            request = await packages.upload_local(self.request, self.link.endpoint)
        except RayKernelsError as error:
            self.on_gone(error)
        else:
            self.link.open(request, ops.Owner(self.link.client, _whoami()))
            while not await within(1, self._settled):
                if self.info.state == State.hibernated:  # it had only been out of reach
                    self._once("wake", self._wake)
        self.check()

    async def attach(self) -> None:
        self.link.open()
        if self.info.state in (State.idle, State.busy, State.parked):
            await within(30, self._settled)

    async def restart(self) -> None:
        if self.closed:
            raise KernelDied(f"The kernel {self.info.name!r} was closed. Start another.")
        self.link.mend = self.link.down_since is not None
        self._restarting = True
        try:
            self._fail_queue(KernelDied("The kernel was restarted."), quietly=True)
            while not await self._restart_process():
                if self.request is None:
                    raise KernelDied(f"{self.error} Only whoever started it can restart it; start another.")
                created = self.info.created
                await self.start()
                if self.info.created != created:  # else it had only been out of reach, and is as it was
                    break
        finally:
            self._restarting = False

    async def _restart_process(self) -> bool:
        """False if there is none to restart."""
        while not self.error:
            if self.info.state == State.hibernated and self.request:
                await self.link.ask(ops.StopKernel(self.info.id, "it was restarted while hibernated"))
                self.on_gone(KernelDied("The kernel was restarted."))
            await self._settle()
            if not self.error:
                with contextlib.suppress(KernelDied):
                    self.info = await self.link.call(ops.Restart())
                    return True
                await asyncio.sleep(0.1)  # it is moving, or we are about to hear that it has died
        return False

    async def _settle(self) -> None:
        """Until it is ready, or there is an error. It may fall asleep meanwhile."""
        while not self._settled.is_set():
            if self.info.state == State.hibernated:
                await self.link.ask(ops.Wake(self.info.id))
            if not await within(1, self._settled) and not self.error:
                self.check()

    async def until_ready(self) -> None:
        await self._settle()
        if self.error:
            raise KernelDied(str(self.error))

    async def describe(self) -> KernelInfo:
        if not self.closed and not self.error:
            with contextlib.suppress(RayKernelsError, asyncio.TimeoutError):
                if self._queue.flowing:
                    self.info = await asyncio.wait_for(self.link.call(ops.Describe()), 5)
                else:
                    self.info = await self.link.ask(ops.Find(self.info.namespace, self.info.id), timeout=1)
        return replace(self.info, link=self.link.info())

    async def change(self, op: Op[R]) -> R:
        """Hibernate or resize it."""
        self.check()
        if self._workdir and self._queue.ready:
            await self._workdir.flush()
        result = await self.link.ask(op)
        info = await self.link.ask(ops.Find(self.info.namespace, self.info.id))
        if info.state != State.dead and not self.error:  # the link tells of a death, after the last output
            if info.actor_name != self.link.actor:
                self._unready()
            self.on_info(info)
        return result

    async def detach(self) -> None:
        self.check()
        self.info = await self.link.ask(ops.DetachKernel(self.info.id))
        self.owned = False
        exit_watcher.release(self.info.id)

    async def follow(self, callback: Callable[[dict[str, Any]], None]) -> list[ops.Cell]:
        """The recent cells. `callback` gets each iopub message after them: none is missed, and none comes twice."""
        if not self._queue.ready:
            self.subscribe(callback)
            return await self.link.ask(ops.KernelHistory(self.info.id))
        followed = False

        def after_the_mark(message: dict[str, Any]) -> None:
            nonlocal followed
            if followed:
                callback(message)
            followed = followed or message["content"].get("mark") == self.link.client

        self.subscribe(after_the_mark)
        return await self.link.call(ops.MarkedHistory())

    async def forward(self, port: int, local_port: int = 0) -> str:
        await self.until_ready()
        return await self._forwarder.forward(port, local_port)

    async def close(self, reason: str | None = None, *, timeout: float = 10) -> None:
        """Let go of the kernel, and with a `reason` end it."""
        if self.closed or self._ending:
            return
        self._ending = True
        if self._interrupt_later:
            self._interrupt_later.cancel()
        try:
            await self._forwarder.close()
            if self._workdir:
                if not self._queue.flowing:
                    self._workdir.pause()
                elif not reason and self.request:
                    await self._workdir.flush()
                await self._workdir.close()
            if reason and not self.error and self.link.dialled:
                with contextlib.suppress(RayKernelsError):
                    self.info = await self.link.ask(ops.StopKernel(self.info.id, reason), timeout)
                    exit_watcher.release(self.info.id)
            elif reason and self.request and self.info.created:
                # Its actor may be waiting for a reader, or it may only have been out of reach.
                with contextlib.suppress(RayKernelsError, asyncio.TimeoutError):
                    await asyncio.wait_for(self.link.ask(ops.StopKernel(self.info.id, reason)), min(timeout, 2))
            elif self.link.stream and not self.error:
                with contextlib.suppress(RayKernelsError, asyncio.TimeoutError):
                    await asyncio.wait_for(self.link.call(ops.Leave()), 1)
        finally:
            self.closed = True
            if reason and self.info.state != State.dead:
                self.info = replace(self.info, state=State.dead, reason=reason, actor_name=None, reserved=False)
            self.error = self.error or KernelDied(f"The kernel {self.info.name!r} was closed.")
            self._fail_everything(self.error, quietly=True)
            self.link.close()
            if sockets := self.traffic.sockets:
                self.traffic.sockets = None
                sockets.close()

    def check(self) -> None:
        if self.error:
            raise self.error
        if self.link.down_since and self._loop.time() > self.link.down_since + max(self.link.timeout, 60):
            raise self.link.unreachable()

    def remote(self, channel: Channel) -> Remote:
        return _Lane(self, channel)

    def _once(self, name: str, work: Callable[[], Any]) -> None:
        if name not in self._tasks or self._tasks[name].done():
            self._tasks[name] = spawn(work())

    # What the link tells us.

    def on_info(self, info: KernelInfo) -> None:
        news, self.info = info.reason != self.info.reason, info
        if self.owned:
            exit_watcher.watch(self.link.endpoint, info.id, self.link.client)
        if info.state == State.hibernated:
            self._unready()
            self.link.fail_calls(Moved("The kernel has hibernated."))
            unsent = self.link.ledger.acknowledged[Channel.SHELL] < self.link.ledger.journals[Channel.SHELL].end
            if unsent or self.traffic.awaits_replies:  # a cell that it took to bed waits through a failed waking too
                self._once("wake", self._wake)
        if news and info.reason and info.state == State.pending:
            self.waiting.set()
            if not self._in_notebook:
                self.notice(info.reason)
        ordinary = self.request and not self.request.kernel_name and not info.profile and info.isolation == "process"
        if ordinary and info.state == State.starting:
            self.placed.set()
        if info.state == State.hibernated or self.waiting.is_set():
            self._tend_queue(say=news)

    def stand_in(self) -> None:
        """The kernel is slow to come, so answer what we can in its stead."""
        self.waiting.set()
        self._tend_queue(say=True)

    def _unready(self) -> None:
        self._queue.ready = False
        self._settled.clear()
        if self._workdir:
            self._workdir.pause()

    def on_attached(self, *, new_actor: bool, forgotten: bool) -> None:
        if forgotten:
            self.traffic.fail_sent(KernelDied("This client was away too long, and the kernel has dropped its output."))
        if (new_actor or forgotten or not self._queue.ready) and not self.error:
            self._unready()
            if preparing := self._tasks.pop("prepare", None):
                preparing.cancel()
            self._once("prepare", self._prepare)
        else:
            self._queue.drain()

    async def _prepare(self) -> None:
        try:
            cwd = await self._workdir.open() if self._workdir else None
            # The actor ignores this if the kernel is running. A kernel that is not ours is left to its starter.
            self.info = await self.link.call(ops.Launch(self._env, cwd) if self.request else ops.Describe())
        except Moved:
            return
        except RayKernelsError as error:
            if self.request and self.info.state == State.starting:
                with contextlib.suppress(RayKernelsError):
                    await self.link.ask(ops.StopKernel(self.info.id, str(error).rstrip(".")), timeout=5)
            return self.on_gone(error)
        if self._ended_early or self.info.state == State.dead:
            return self._on_ended(self._ended_early or ops.Ended(self.info.reason or "it ended"))
        self._queue.ready = True
        self._settled.set()
        self.waiting.clear()
        self._queue.drain()

    def on_delivery(self, delivery: Delivery) -> None:
        channel, parts, dropped = delivery
        if len(parts) > 1:
            if self.traffic.deliver(channel, jupyter.check(parts), dropped) == "execute_reply" and self._workdir:
                self._workdir.after_cell()
        elif isinstance(event := decode(parts[0], ops.Event), ops.Notice):
            self.notice(event.text)
        elif event.restarted:
            self.traffic.fail_sent(KernelDied("The kernel was restarted."), event.shell, quietly=self._restarting)
        elif self._queue.ready:
            self._on_ended(event)
        else:  # if its launch has failed, the answer to that says more
            self._ended_early = event

    def _on_ended(self, event: ops.Ended) -> None:
        self.info, self.stopped_on_purpose = replace(self.info, reason=event.reason), event.expected
        self.on_gone(
            KernelDied(f"The kernel {self.info.name!r} {'ended' if event.expected else 'died'}: {event.reason}.")
        )

    def on_gone(self, error: RayKernelsError, info: KernelInfo | None = None) -> None:
        if self.error:
            return
        had_started, self.error = self.info.state not in (State.pending, State.starting), error
        self.stopped_on_purpose |= self.info.state == State.hibernated
        reason = info.reason if info else self.info.reason if had_started else None
        self.info = replace(self.info, state=State.dead, actor_name=None, reserved=False, reason=reason or str(error))
        exit_watcher.release(self.info.id)
        quietly = self._ending or self._restarting
        if not self._fail_everything(error, quietly=quietly) and had_started and self._in_notebook and not quietly:
            self.notice(f"{error} This is a new one.")
        if had_started and not quietly:
            self.on_death()

    def _fail_everything(self, error: RayKernelsError, *, quietly: bool) -> bool:
        self._unready()
        self._settled.set()
        self.link.fail_calls(error)
        told = self.traffic.fail_sent(error, quietly=quietly)
        self._fail_queue(error, quietly=self._ending)
        for conversation in list(self.traffic.conversations.values()):
            conversation.inbox.put(error)
        return told

    # Messages to the kernel.

    def listen(self, connection: Mapping[str, Any]) -> dict[str, Any]:
        """Bind the Jupyter ports, for the rest of this bridge's life."""
        if self.traffic.sockets is None:
            self.traffic.sockets = JupyterSockets(connection, self._from_client, self._hold_output)
        return self.traffic.sockets.connection

    def _hold_output(self, hold: bool) -> None:
        self.link.ledger.held = {Channel.IOPUB} if hold else set()
        if self.link.stream and not hold:
            self.link.stream.wake()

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
        self.check()
        key, conversations = msg_id or uuid.uuid4().hex, self.traffic.conversations
        message = self.traffic.author.write(msg_type, content, metadata=metadata, msg_id=key)
        message += [memoryview(buffer).cast("B") for buffer in buffers]
        conversation = conversations[key] = Conversation(key, lambda: conversations.pop(key, None), self.check)
        self._loop.call_soon_threadsafe(self._from_client, channel, message)
        return conversation

    def subscribe(self, callback: Callable[[dict[str, Any]], None]) -> Callable[[], None]:
        def unsubscribe() -> None:
            with contextlib.suppress(ValueError):
                self.traffic.subscribers.remove(callback)

        self.traffic.subscribers.append(callback)
        return unsubscribe

    def interrupt(self, *, may_be_shutdown: bool = False) -> None:
        if may_be_shutdown and not self.owned:
            self._interrupt_later = self._interrupt_later or self._loop.call_later(
                SHUTDOWN_FOLLOWS_WITHIN, self.interrupt
            )
            return
        self._interrupt_later = None
        self._fail_queue(KeyboardInterrupt("The cell was interrupted before it started."))
        if self._queue.ready:
            self.link.send(Channel.CONTROL, self.traffic.author.write("interrupt_request", {}))

    def _obey_shutdown(self, restart: bool) -> None:
        spawn(self.restart() if restart else self.close("a client shut it down" if self.owned else None))

    def _from_client(self, channel: Channel, message: Message) -> None:
        header = jupyter.header_of(message[HEADER])
        if header.msg_type == "interrupt_request":
            self.interrupt(may_be_shutdown=message[jupyter.IDENTITIES] != jupyter.NO_IDENTITIES)
            self.traffic.deliver(channel, self.traffic.author.reply(message, {"status": "ok"}))
        elif header.msg_type == "shutdown_request":
            restart = bool(jupyter.loads(message[CONTENT]).get("restart"))
            if self._interrupt_later:
                self._interrupt_later.cancel()
                self._interrupt_later = None
            self.traffic.deliver(channel, self.traffic.author.reply(message, {"status": "ok", "restart": restart}))
            self.on_shutdown(restart)
        elif not codec.fits(message):
            self.traffic.fail(message, InvalidRequest(f"A message may hold {codec.MAX_MESSAGE // 2**20} MiB at most."))
        elif self._queue.offer(channel, message, header):
            self._tend_queue(say=header.msg_type == "execute_request")

    def _tend_queue(self, *, say: bool) -> None:
        """Get a kernel for the messages that wait, or tell them why there is none."""
        queue, asleep, down = self._queue, self.info.state == State.hibernated, self.link.down_since
        if queue.flowing:
            return queue.drain()
        if asleep or self.error or self.waiting.is_set():
            queue.stand_in()
        if self.error and self.start_on_demand:
            return self._once("start", self.start) if queue.has_cells else None
        if self.error:
            return self._fail_queue(self.error)
        if asleep and any(item.channel == Channel.SHELL for item in queue):
            self._once("wake", self._wake)
        reason = self.info.reason if asleep or self.waiting.is_set() else None
        if down and self._loop.time() > down + 5:
            reason = f"The link is down, and the cell will run when it is back. {self.link.problem}"
        if say and reason:
            queue.say(reason)

    async def _wake(self) -> None:
        try:
            await self.link.ask(ops.Wake(self.info.id))
            await within(10, self._settled)
        except RayKernelsError as error:
            self._fail_queue(error)

    def _fail_queue(self, error: BaseException, *, quietly: bool = False) -> None:
        self._queue.fail(error, quietly=quietly, keep_others=not self.error)


def _whoami() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (OSError, KeyError):
        return socket.gethostname()
