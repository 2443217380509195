"""One kernel process, as its actor sees it: a nanny to talk to, and four Jupyter sockets."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import shutil
import signal
import stat
import uuid
from collections.abc import Callable
from typing import Any

import zmq

from ... import logs
from ...errors import InvalidRequest, IsolationUnavailable, KernelDied, StartTimeout
from ...net.retry import Backoff
from ...net.rpc import Dispatcher
from ...net.sockets import AsyncSocket, new_author, new_socket
from ...net.tasks import TaskGroup, limited, within
from ...units import format_duration, format_size
from ...wire import jupyter
from ...wire.calls import MAX_CALL, Call, ProtocolError, decode, encode
from ...wire.journal import Part
from ...wire.jupyter import CONTENT, HEADER, PARENT, Message, Signer
from ...wire.session import Channel
from .. import protocol
from ..linux import cgroup_limit
from ..protocol import Claim, Exited, Failed, Interrupt, Limits, Peek, Progress, Ready, SandboxSpec

ANSWER_WITHIN = 120
EXIT_WITHIN = 2.5
"""As long as Jupyter gives a kernel to shut down."""
MAX_OWN_CALLS = 32
_OURS = b"actor"

OnMessage = Callable[[Channel, str, Message], None]
"""Called with the channel, the client that a reply is for, and the message."""


class TemplateGone(KernelDied):
    """The fork server, or the prewarmed kernel that it gave us, has exited. None of the user's code has run."""


class WheelsNeeded(InvalidRequest):
    """An arriving kernel's node lacks what `%pip` had installed, and its claim named no archive of wheels."""


def describe_exit(exited: protocol.Line | None) -> str:
    if not isinstance(exited, Exited):
        return "its nanny process was killed"
    if exited.used:
        figures = f"{format_size(exited.used)} of memory, and its limit is {format_size(exited.limit)}"
        return f"it used {figures}. Ask for more with memory=, or --memory"
    if exited.code >= 0:
        reason = f"its process exited with code {exited.code}"
    else:
        name = signal.Signals(-exited.code).name if -exited.code in set(signal.Signals) else f"signal {-exited.code}"
        hints = {"SIGKILL": ", perhaps by the system for lack of memory", "SIGSEGV": " (a crash in native code)"}
        reason = f"its process was killed by {name}{hints.get(name, '')}"
    last = exited.last_words.strip().splitlines()[-1:]
    return f"{reason}; its last words were {last[0][-300:]!r}" if last and exited.code else reason


async def _next_line(reader: asyncio.StreamReader) -> protocol.Line | None:
    with logs.ignoring("read from the nanny", OSError):
        if line := await reader.readline():
            return protocol.parse(line)
    return None


class PrewarmedSlot:
    """Holds at most one prewarmed kernel, which an actor connects to before it is needed."""

    def __init__(self) -> None:
        self._prewarmed: Process | None = None

    def fill(self, template: str | None) -> None:
        """Connect to one of that template's, unless one is here. None is for a kernel that none can become."""
        self._prewarmed = self.take(template) or (Process(template, ahead=True) if template else None)

    def empty(self) -> None:
        self.take(None)

    def take(self, template: str | None) -> Process | None:
        """Take the prewarmed kernel if it is of that template. One of another template is ended."""
        prewarmed, self._prewarmed = self._prewarmed, None
        if prewarmed and prewarmed.template != template:
            prewarmed.kill()
            return None
        return prewarmed


class Process:
    """With `ahead`, this connects to a prewarmed kernel at once, so that `start` only has to claim it."""

    def __init__(self, template: str, *, ahead: bool = False) -> None:
        self.template = template
        self._on_message: OnMessage = lambda channel, client, message: None
        self._on_progress: Callable[[Progress], None] = lambda progress: None
        self._installing = False
        self._inside = Dispatcher()
        self._limits: Callable[[], Limits] = Limits
        self._limits_set = Limits()
        self._answers: asyncio.Queue[protocol.Line | None] = asyncio.Queue()
        self._killed = self._wanted = False
        self._pinned: list[int] = []
        self._own_calls = 0
        self._author = new_author()
        self._streams: dict[Channel, AsyncSocket] = {}
        self._asked: dict[str, asyncio.Future[Message]] = {}
        self._ours = self._author.session.encode()
        self._subscribed, self._gone = asyncio.Event(), asyncio.Event()
        self._writer: asyncio.StreamWriter | None = None
        self._server: asyncio.Server | None = None
        self.exited: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Resolves to why the process ended, once it and all its descendants are gone."""
        self.killed_because: str | None = None
        self.has_ray = False
        """Whether it has started a node of a private Ray."""
        self.ready = Ready()
        self.info: dict[str, Any] = {}
        """The content of its kernel_info_reply."""
        self._tasks = TaskGroup()
        self._connecting = self._tasks.spawn(self._connect_ahead()) if ahead else None

    async def start(
        self,
        claim: Claim,
        sandbox_spec: SandboxSpec | None,
        on_message: OnMessage,
        inside: Dispatcher,
        limits: Callable[[], Limits],
        on_progress: Callable[[Progress], None],
        install_within: float,
    ) -> None:
        """Claim a kernel from the template, and return once it answers. Packages may take `install_within` seconds."""
        self._wanted = True
        try:
            prewarmed = await self._connecting if self._connecting else None
            if prewarmed is None:
                await self._reach(sandbox_spec)
            self._on_message, self._inside, self._limits = on_message, inside, limits
            self._say(claim)
            self.follow_limits()  # its start already runs its user's code
            self._on_progress = on_progress
            await self._become_ready(ANSWER_WITHIN if sandbox_spec else None, install_within)
            self._server = await asyncio.start_unix_server(
                self._serve_inside, f"{self.ready.folder}/{protocol.ACTOR_SOCKET}"
            )
            if self.ready.connection != prewarmed:  # else it has answered already
                await limited(ANSWER_WITHIN, self._wait_until_answers())
        except BaseException as error:
            self.kill()
            if isinstance(error, asyncio.TimeoutError):
                raise KernelDied(f"The kernel did not answer within {ANSWER_WITHIN}s of its start.") from None
            raise

    async def _reach(self, sandbox_spec: SandboxSpec | None) -> None:
        try:
            reader, self._writer = await asyncio.open_unix_connection(
                self.template + protocol.SANDBOXED * bool(sandbox_spec)
            )
        except OSError:
            raise TemplateGone from None
        self._tasks.spawn(self._watch(reader))
        if self._killed:
            self._writer.close()
        elif sandbox_spec:
            self._say(sandbox_spec)

    def _say(self, line: protocol.Line) -> None:
        if not self._writer or self._killed or self._writer.is_closing():
            return
        # When a write of its own fails, asyncio stops reading too, and the nanny may just have said why it left.
        data, transport = protocol.line(line), self._writer.transport
        with logs.ignoring("write to the nanny", ConnectionError):
            if not transport.get_write_buffer_size():
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(transport.get_extra_info("socket").fileno(), data) :]
            self._writer.write(data)

    @property
    def python(self) -> str | None:
        """The version of an IPython kernel's interpreter."""
        language = self.info.get("language_info")
        is_ipython = self.info.get("implementation") == "ipython" and isinstance(language, dict)
        return str(self.info["language_info"].get("version"))[:20] if is_ipython else None

    async def _become_ready(self, within: float | None = None, install_within: float = 0) -> None:
        answer = await limited(within, self._answers.get())
        if isinstance(answer, Progress):
            try:
                answer = await limited(install_within, self._answers.get())
            except asyncio.TimeoutError:
                raise StartTimeout(
                    f"The kernel's packages were not installed in {format_duration(install_within)}. Check that the "
                    "node reaches their index, or allow a longer timeout."
                ) from None
        if answer is None:
            raise TemplateGone
        if isinstance(answer, Failed) and answer.needs_wheels:
            raise WheelsNeeded("The kernel's packages could not be found.")
        if isinstance(answer, Failed):
            raise (IsolationUnavailable if answer.unavailable else InvalidRequest)(answer.reason)
        if not isinstance(answer, Ready):
            raise KernelDied(f"The kernel did not start: {describe_exit(answer)}.")

    async def _connect_ahead(self) -> dict[str, Any]:
        """Connect to a prewarmed kernel, and return its connection info. A new interpreter would have other info."""
        await self._reach(None)
        self._say(Peek())
        await self._become_ready()
        try:
            await limited(ANSWER_WITHIN, self._wait_until_answers())
            if not self._wanted:  # the first time of everything is slow
                await self.ask("execute_request", {"code": "0", "silent": True})
        except (KernelDied, asyncio.TimeoutError):
            raise TemplateGone from None
        return self.ready.connection

    async def _pin(self, path: str) -> str:
        """A name for the socket at `path` that a sandbox cannot turn into a link to somebody else's."""
        backoff = Backoff(f"find the kernel's socket {path}", 0.01, 0.01)
        while not self.exited.done():
            if os.path.lexists(path):
                self._pinned.append(descriptor := os.open(path, os.O_PATH | os.O_NOFOLLOW))
                if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    raise KernelDied("The kernel did not start: one of its sockets is not a socket.")
                return f"/proc/self/fd/{descriptor}"
            await backoff.wait("the kernel has yet to make it")
        raise KernelDied(f"The kernel died: {self.exited.result()}.")

    async def _connect(self) -> None:
        connection = self.ready.connection
        self._subscribed.clear()
        while self._streams:
            self._streams.popitem()[1].close()
        self._signer = Signer(connection["key"].encode())
        identity = uuid.uuid4().hex.encode()  # shell and stdin must share one
        for channel in (Channel.IOPUB, Channel.STDIN, Channel.CONTROL, Channel.SHELL):
            path = f"{connection['ip']}-{connection[f'{channel.name.lower()}_port']}"
            path = await self._pin(path) if self.ready.sandbox else path
            options = {"subscribe": b""} if channel == Channel.IOPUB else {"routing_id": identity, "sndhwm": 0}
            socket = new_socket(
                zmq.SUB if channel == Channel.IOPUB else zmq.DEALER, rcvhwm=0, reconnect_ivl=5, **options
            )
            socket.connect(f"ipc://{path}")
            self._streams[channel] = AsyncSocket(socket, functools.partial(self._on_frames, channel))

    async def _wait_until_answers(self) -> None:
        await self._connect()
        # Output that is published before our subscription arrives is lost, so ask until some is heard.
        self.info = await self.ask("kernel_info_request", {})
        while not await within(0.05, self._subscribed):
            await self.ask("kernel_info_request", {})

    def _on_frames(self, channel: Channel, frames: list[Part]) -> None:
        message = self._signer.open(frames, skip=channel != Channel.IOPUB)
        if message is None:
            return
        if channel == Channel.IOPUB:
            self._subscribed.set()
            if self._ours not in bytes(message[PARENT]):
                self._on_message(channel, "", message)
        elif frames[0] != _OURS:
            self._streams[Channel.IOPUB].drain()  # what it printed comes before its reply
            self._on_message(channel, bytes(frames[0]).decode(errors="replace"), message)
        elif (waiting := self._asked.get(jupyter.header_of(message[PARENT]).msg_id)) and not waiting.done():
            waiting.set_result(message)

    def send(self, channel: Channel, client: str, message: Message) -> None:
        if channel in self._streams:
            self.follow_limits()
            identities = [client.encode(), *jupyter.identities_of(message)]
            self._streams[channel].send(self._signer.seal(message, identities))

    def follow_limits(self) -> None:
        """Before each message too, so that a cell never runs under the limit that it had before a resize."""
        if (limits := self._limits()) != self._limits_set:
            self._limits_set = limits
            self._say(limits)

    def tell(self, msg_type: str, content: dict[str, Any]) -> None:
        """Send a request of our own, whose reply does not matter."""
        self.send(Channel.SHELL, _OURS.decode(), self._author.write(msg_type, content))

    async def ask(self, msg_type: str, content: dict[str, Any]) -> dict[str, Any]:
        """Send a request of our own, which waits behind earlier cells, and return the reply. Clients see neither."""
        request = self._author.write(msg_type, content)
        msg_id = jupyter.header_of(request[HEADER]).msg_id
        reply = self._asked[msg_id] = asyncio.get_running_loop().create_future()
        try:
            self.send(Channel.SHELL, _OURS.decode(), request)
            await asyncio.wait([reply, self.exited], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._asked[msg_id]
        if not reply.done():
            raise KernelDied(f"The kernel died: {self.exited.result()}.")
        return jupyter.loads(reply.result()[CONTENT])

    def interrupt(self) -> None:
        if self.ready.interrupt_by_message:
            self.send(Channel.CONTROL, _OURS.decode(), self._author.write("interrupt_request", {}))
        else:
            self._say(Interrupt())

    async def stop(self, *, busy: bool, gently: bool) -> None:
        """Wait until it is gone. `gently` gives it a moment to run its exit handlers and flush its files."""
        if gently:
            if busy:
                self.interrupt()
            self.send(Channel.CONTROL, _OURS.decode(), self._author.write("shutdown_request", {"restart": False}))
            await within(EXIT_WITHIN, self._gone)
        self.kill()
        await within(10, self._gone)

    def kill(self) -> None:
        self._killed = True
        if self._writer and not self._writer.is_closing():
            # Only our half is closed: the nanny closes its own when the last process has gone.
            with logs.ignoring("close the socket to the nanny", OSError):
                (self._writer.write_eof if self.ready.pid else self._writer.close)()

    async def _watch(self, reader: asyncio.StreamReader) -> None:
        while isinstance(said := await _next_line(reader), Ready | Progress):
            if isinstance(said, Ready):
                self.ready = said
                self._answers.put_nowait(said)
                continue
            self._on_progress(said)
            if not (said.warning or self._installing):  # the first line shows that it has begun to install
                self._installing = True
                self._answers.put_nowait(said)
        self._answers.put_nowait(said)
        if isinstance(said, Exited) and said.code:
            # Its last output may still be in ZMQ's hands.
            await asyncio.gather(*(socket.disconnected(1) for socket in self._streams.values()))
        for stream in self._streams.values():
            stream.drain(everything=True)
        while self._streams:
            self._streams.popitem()[1].close()
        for handle in (self._server, self._writer):
            if handle:
                handle.close()
        # ZMQ may dial once more as it closes, and by then the number must not be another file's.
        for descriptor in self._pinned:
            asyncio.get_running_loop().call_later(1, os.close, descriptor)
        if said is None and self.ready.home:
            await asyncio.to_thread(shutil.rmtree, self.ready.home, ignore_errors=True)
            asyncio.get_running_loop().call_later(0.5, cgroup_limit.remove, os.path.basename(self.ready.home))
        self.exited.set_result(self.killed_because or describe_exit(said))
        self._gone.set()

    async def _serve_inside(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._own_calls += 1
        try:
            with contextlib.closing(writer):
                if self._own_calls <= MAX_OWN_CALLS:
                    await self._answer_inside(reader, writer)
        finally:
            self._own_calls -= 1

    async def _answer_inside(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with logs.ignoring("answer a call from inside the kernel", OSError, ProtocolError):
            request = b""
            while len(request) < MAX_CALL and (data := await reader.read(65536)):
                request += data
            writer.write(encode(await self._inside.answer(decode(request, Call))))
            await writer.drain()
