"""The half of a bridge that follows its kernel's life: starting, attaching, restarting, waking and closing."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from ... import logs
from ...errors import AccessDenied, InvalidRequest, KernelDied, KernelNotFound, RayKernelsError
from ...model import KernelInfo, Report, Request, State
from ...net.connection import ConnectionLost, whoami
from ...net.retry import Backoff
from ...net.rpc import Remote
from ...net.tasks import Changes, TaskGroup, limited, outcome
from ...policy import reasons
from ...policy.lifecycle import BridgePhase as Phase
from ...policy.lifecycle import Lifecycle
from ...sync.notices import unfetched
from ...sync.workdir import Workdir
from ...wire import jupyter, ops
from ...wire.calls import Op, R, call_of, decode
from ...wire.checkpoints import LastRestore
from ...wire.session import Channel, Delivery
from .. import exit_watcher, packages
from ..discovery.clusters import Endpoint
from ..launching import Launches, Setup
from .link import Link, Moved
from .outbox import Outbox
from .ports import Forwarder
from .recovery import Recovery
from .traffic import Traffic

UNOWNED_TIMEOUT = 600
ANSWER_WITHIN = 30
"""Jupyter gives a kernel 60 s to answer. If one is still starting by now, the bridge answers in its place."""

_SETTLED = (Phase.READY, Phase.DEAD, Phase.CLOSING, Phase.CLOSED)


class _Lane:
    def __init__(self, bridge: Follower, channel: Channel) -> None:
        self._bridge, self._channel = bridge, channel

    async def call(self, op: Op[R]) -> R:
        self._bridge.check()
        if self._bridge.link.state == State.hibernated:
            raise Moved("The kernel has hibernated.")
        return await self._bridge.link.call(op, self._channel)


class Follower:
    """The owner of a bridge's phase. It changes that as it is asked to, and as the link tells it of the kernel."""

    def __init__(
        self,
        endpoint: Endpoint,
        info: KernelInfo,
        request: Request | None = None,
        setup: Setup = Setup(),  # noqa: B008
        *,
        in_notebook: bool = False,
    ) -> None:
        self.info = info
        self.request = request
        """What to create the kernel with. It is None if this client has only attached to it."""
        self._has_launch = request is not None and not setup.fork
        """Whether this client knows the kernel's `env`, folder and packages."""
        self.owned = request is not None and not request.detached
        self._in_notebook = in_notebook
        self._loop = asyncio.get_running_loop()
        self.changes = Changes()
        self._lifecycle = Lifecycle(info.id, Phase.NEW, self.changes.notify)
        self._tasks = TaskGroup(self.on_bug)
        self.link = Link(endpoint, info.id, self, request.grace if request and self.owned else UNOWNED_TIMEOUT)
        self.traffic = Traffic(in_notebook=in_notebook)
        self.notice = self.traffic.notice
        self.launches = Launches(setup, self.notice)
        call_of(0, self.launches.make({}))  # what cannot be sent is refused before anything is started
        self._progress: str | None = None
        """The last line about the packages that are being installed."""
        self.workdir = Workdir(self.remote(Channel.FILES), setup.project, self.notice) if setup.project else None
        if self.workdir:
            self.workdir.kernel_name = lambda: self.info.name
            self.traffic.explain = self.workdir.explain
        self.forwarder = Forwarder(self.remote(Channel.PORTS))
        self._outbox = Outbox(self.link, self.traffic, self.workdir, self._tasks, lambda: self._takes_messages)
        self.recovery = Recovery(self.traffic)
        self._is_new = not info.created and not setup.restore
        self._restored = Report()
        """What the checkpoint that the kernel was last launched from brought back."""
        self.error: RayKernelsError | None = None
        """Why there is no kernel. It is set on entering DEAD, and at the latest on entering CLOSED."""
        self.stopped_on_purpose = False
        self.start_on_demand = False
        """Whether the next cell revives a dead kernel."""
        self._slow = False
        """Whether the kernel is known to be slow to come, so that the bridge answers what it can in its place."""
        self._ended_early: ops.Ended | None = None
        """The kernel's end, if that was heard before the answer to its launch."""
        self._restart: asyncio.Task[None] | None = None
        self._preparing: asyncio.Task[None] | None = None
        self._waking: asyncio.Task[None] | None = None
        self.lost_processes = 0
        """How often the kernel has died or been restarted. Each time, the cells that it had been sent are lost."""
        self.on_detached: Callable[[], object] = lambda: None
        self.on_death: Callable[[], object] = lambda: None

    @property
    def phase(self) -> Phase:
        return self._lifecycle.phase

    @property
    def closed(self) -> bool:
        return self.phase == Phase.CLOSED

    @property
    def activity(self) -> tuple[str, str | None]:
        """What the kernel is doing, as far as this client knows without asking, and the reason if there is one."""
        if self.phase in (Phase.DEAD, Phase.CLOSING, Phase.CLOSED):
            return "stopped" if self.stopped_on_purpose else "dead", str(self.error or "")
        if self.link.is_down:
            return "reconnecting", self.link.problem or None
        if self.phase == Phase.HIBERNATED:
            is_waking = self._waking is not None and not self._waking.done()
            return "waiting" if self.info.reason else "waking" if is_waking else "hibernated", self.info.reason
        if self.phase == Phase.STARTING and self.info.state == State.pending and self.info.reason:
            return "waiting", self.info.reason
        return "running" if self._takes_messages else "starting", self._progress

    @property
    def _leaving(self) -> bool:
        return self.phase in (Phase.CLOSING, Phase.CLOSED)

    @property
    def _takes_messages(self) -> bool:
        """Cells that follow a restart wait here until it is done, so that they run in the new process."""
        return self.phase == Phase.READY and self._restart is None

    def _enter(self, phase: Phase, cause: str) -> None:
        if phase != self.phase:
            self._lifecycle.enter(phase, cause)
        if self.workdir and phase not in (Phase.READY, Phase.CLOSING):
            self.workdir.pause()

    def _was_closed(self) -> RayKernelsError:
        if isinstance(self.error, AccessDenied):  # which is why the gateway closes a bridge
            return self.error
        return KernelDied(f"The kernel {self.info.name!r} was closed. Start another.")

    def on_bug(self, error: BaseException) -> None:
        self.on_gone(RayKernelsError(f"raykernels lost track of the kernel {self.info.name!r}: {error!r}"))

    def check(self) -> None:
        if error := self.error:
            raise error
        self._check_link()

    def _check_link(self) -> None:
        down_since = self.link.down_since
        if down_since and self._loop.time() > down_since + max(self.link.timeout, 60):
            raise self.link.unreachable()

    def remote(self, channel: Channel) -> Remote:
        return _Lane(self, channel)

    # Starting, restarting and closing.

    def begin_start(self) -> asyncio.Task[None]:
        """Create the kernel, or bring a dead one back. The task ends once the kernel answers."""
        self._prepare_start()
        return self._tasks.spawn(self._start())

    async def start(self) -> None:
        await outcome(self.begin_start(), self._was_closed)

    def _prepare_start(self) -> None:
        self.error = self._ended_early = self._progress = None
        self.stopped_on_purpose = self.start_on_demand = self._slow = False
        self.info = replace(self.info, state=State.pending, reason=None)
        if self.phase == Phase.DEAD:
            self._is_new = self.launches.restore is None
            self.traffic.last_cell *= not self._is_new
        self.link.stop()
        self._enter(Phase.STARTING, "it was asked for")

    async def _start(self) -> None:
        assert self.request
        try:
            await self.launches.read_packages()
            request = await packages.upload_local(self.request, self.link.endpoint)
        except RayKernelsError as error:
            self.on_gone(error)
        else:
            self.link.open(request, ops.Owner(self.link.client, whoami()))
            await self._settle()
        self.check()

    def begin_attach(self) -> asyncio.Task[None]:
        """Follow a kernel that exists. The task ends once that answers, or at once if it is asleep or pending."""
        self._enter(Phase.HIBERNATED if self.info.state == State.hibernated else Phase.CONNECTING, "it was attached to")
        self.link.open()
        return self._tasks.spawn(self.reach(30))

    async def attach(self) -> None:
        await outcome(self.begin_attach(), self._was_closed)

    async def reach(self, timeout: float) -> None:
        if self.info.state in (State.idle, State.busy, State.parked):
            await self.changes.until(lambda: self.phase != Phase.CONNECTING, timeout)

    def begin_restart(self) -> asyncio.Task[None]:
        """Replace the kernel's process, or revive it. Cells that wait are dropped, and later ones wait for this."""

        def done(task: asyncio.Task[None]) -> None:
            self._restart = None
            if self._progress:
                self._progress = None
                self._slow = False
            self._tend_outbox(say=False)
            self.changes.notify()

        if self._leaving:
            raise self._was_closed()
        self._outbox.fail(KernelDied("The kernel was restarted."), quietly=True)
        if self._restart is None:  # otherwise no cell of ours has run since that one began, and it will do
            self.link.mend = self.link.down_since is not None
            self._restart = self._tasks.spawn(self._restart_or_revive())
            self._restart.add_done_callback(done)
            self.changes.notify()
        return self._restart

    async def restart(self) -> None:
        await outcome(self.begin_restart(), self._was_closed)

    async def _restart_or_revive(self) -> None:
        backoff = Backoff("restart the kernel", 0.1)
        while True:
            if self.phase == Phase.DEAD:
                self.launches.restore = None
                if not self._has_launch:
                    raise KernelDied(
                        f"{self.error} Only whoever started it can restart it, unless it is a fork. "
                        "Use restore(), or start another."
                    )
                created = self.info.created
                self._prepare_start()
                await self._start()
                if self.info.created != created:  # otherwise it had only been out of reach, and is as it was
                    return
            elif self.phase == Phase.HIBERNATED and self._has_launch:
                with logs.ignoring("have the snapshot deleted", InvalidRequest, ConnectionLost):
                    await self.link.ask(
                        ops.StopKernel(self.info.id, "it was restarted while hibernated", keeps_checkpoints=True)
                    )
                self.on_gone(KernelDied("The kernel was restarted."))
            elif self.phase != Phase.READY:
                await self._settle()
            else:
                await self.launches.read_again(raising=not self._in_notebook)
                try:
                    self.info = await self.link.call(ops.Restart(self._launch() if self._has_launch else None))
                    return
                except KernelDied as error:  # it has moved or died, and the link is about to say which
                    await self.changes.until(lambda: self.phase != Phase.READY, backoff.pause_after(error))
                except RayKernelsError:  # its new process did not start
                    await self.changes.until(lambda: self.phase != Phase.READY, 5)
                    raise

    async def _settle(self) -> None:
        """Wait until the kernel is ready or gone, and wake it if it is hibernated."""
        while self.phase not in _SETTLED:
            if self.phase == Phase.HIBERNATED:
                await self.link.ask(ops.Wake(self.info.id))
            if not await self.changes.until(lambda: self.phase in _SETTLED, 1):
                self.check()

    async def until_ready(self) -> None:
        await self._settle()
        if self.phase != Phase.READY:
            raise KernelDied(str(self.error or self._was_closed()))

    async def briefly(self, task: asyncio.Task[None], *, until_placed: bool = False) -> None:
        """Wait for a start or a restart, but only until it is known to be slow. This raises what goes wrong by then.

        With `until_placed` it also returns once a kernel that no node would refuse has its node, so that Jupyter can
        get its client ready while the process starts.
        """

        def placed() -> bool:
            ordinary = self.request and not self.request.kernel_name and not self.info.profile
            starting = self.phase == Phase.STARTING and self.info.state == State.starting
            return bool(until_placed and ordinary and self.info.isolation == "process" and starting)

        task.add_done_callback(lambda _: self.changes.notify())
        await self.changes.until(lambda: task.done() or self._slow or placed(), ANSWER_WITHIN)
        if task.done():
            await outcome(task, self._was_closed)
        elif self._slow or not placed():
            self._slow = True
            self._tend_outbox(say=True)

    async def close(self, reason: str | None = None, *, timeout: float = 10) -> None:
        """Let go of the kernel, and with a `reason` end it. A start or a restart that is under way is given up."""
        if self._leaving:
            await self.changes.until(lambda: self.closed)
            return
        attached = self.phase == Phase.READY and self.link.stream is not None
        asleep = self.phase == Phase.HIBERNATED
        self._enter(Phase.CLOSING, reason or "its client lets go of it")
        self._tasks.cancel()
        self.link.withdraw_request()
        try:
            await self.forwarder.close()
            if self.workdir and not attached:
                self.workdir.pause()
            elif self.workdir:
                await (self.workdir.fetch() if reason else self.workdir.detach())
            may_exist = self.link.dialled or self.info.created
            if reason and may_exist and (self.request or not self.error):
                await self._stop(reason, timeout)  # meanwhile the mirror fetches what the kernel writes as it exits
                if self.workdir:
                    await self.workdir.close()
                    self.workdir.kernel_ended(nothing_left=asleep and not self.info.files_left)
                elif self.info.files_left:
                    self.notice(unfetched(self.info.name, self.info.files_left.path))
            elif self.link.stream and not self.error:
                with logs.ignoring("say that this client leaves", RayKernelsError, asyncio.TimeoutError):
                    await limited(1, self.link.call(ops.Leave()))
        finally:
            if reason and self.info.state != State.dead:
                self.info = replace(self.info, state=State.dead, reason=reason, actor_name=None, reserved=False)
            self.let_go()

    async def _stop(self, reason: str, timeout: float) -> None:
        # A kernel that we take for dead may have an actor that waits for a reader, or may only be out of reach.
        limit = min(timeout, 2) if self.error else None
        op = ops.StopKernel(self.info.id, reason, self.link.incarnation if self.request else 0)
        try:
            with logs.ignoring("find the kernel that is to be stopped", KernelNotFound):
                self.info = await limited(limit, self.link.ask(op, timeout))
            exit_watcher.release(self.info.id)
        except InvalidRequest as error:
            self.notice(str(error))
        except (RayKernelsError, asyncio.TimeoutError) as error:
            if not self.error and not self.owned:
                self.notice(f"The kernel {self.info.name!r} may still be running. {error}")
            elif not self.error and self.info.checkpoints and self.traffic.cells_begun:
                self.notice(
                    f"The kernel {self.info.name!r} could not be reached, and ends by itself after its grace. Its "
                    f"checkpoints may be kept as long as those of a kernel that has died. {error}"
                )

    def let_go(self) -> None:
        """Free all that this bridge holds, without a word to the kernel."""
        if self.closed:
            return
        self._enter(Phase.CLOSING, "its client lets go of it")
        self._tasks.cancel()
        self.error = self.error or KernelDied(f"The kernel {self.info.name!r} was closed.")
        self._enter(Phase.CLOSED, "nothing of it is left here")
        self._fail_everything(self.error, quietly=True)
        self.link.close()
        if self.workdir:
            self.workdir.leave([notice.text for notice in self.traffic.unshown])
        if sockets := self.traffic.sockets:
            self.traffic.sockets = None
            sockets.close()

    # What the link tells us.

    def on_info(self, info: KernelInfo) -> None:
        if info.state == State.hibernated:
            self.link.fail_calls(Moved("The kernel has hibernated."))
        if self._leaving or self.error:
            return
        news = info.reason != self.info.reason
        self.info = info
        if self.owned:
            exit_watcher.watch(self.link.endpoint, info.id, self.link.client)
        if info.state == State.hibernated:
            self._enter(Phase.HIBERNATED, "the controller says so")
            if self.link.unacknowledged(Channel.SHELL) or self.traffic.awaits_replies:
                self._wake()  # a cell that is in its snapshot waits through a failed waking too
        if news and info.reason and info.state == State.pending:
            self._slow = True
            if not self._in_notebook:
                self.notice(info.reason)
        self.changes.notify()
        if self.phase == Phase.HIBERNATED or self._slow:
            self._tend_outbox(say=news)

    def on_attached(self, *, new_actor: bool, forgotten: bool) -> None:
        if self._leaving or self.error:
            return
        if forgotten:
            self.traffic.fail_sent(
                KernelDied("This client was away too long, or the snapshot was damaged: this cell's output is lost.")
            )
        if new_actor or forgotten or self.phase != Phase.READY:
            self._enter(Phase.STARTING if self.phase == Phase.STARTING else Phase.CONNECTING, "it has an actor")
            if self._preparing:
                self._preparing.cancel()
            self._preparing = self._tasks.spawn(self._prepare())
        else:
            self._outbox.drain()

    def _launch(self) -> ops.Launch:
        return self.launches.make(self.workdir.variables if self.workdir else {})

    async def _prepare(self) -> None:
        try:
            if starting := self.phase == Phase.STARTING:
                await self.launches.follow_profile(self.info)
            launch = self._launch()
            restore = self.launches.restore if starting else None
            if workdir := self.workdir:
                launch = replace(launch, cwd=await workdir.open(), place=workdir.place)
            if restore and self.link.incarnation == 1:
                launch = replace(launch, fork=self.launches.setup.fork)
            # The actor ignores a launch if the kernel is running. A kernel that is not ours is left to its starter.
            info = await self.link.call(replace(launch, restore=restore) if self.request else ops.Describe())
            if starting:
                self.launches.check_obeyed(info)
            if restore:
                self._restored = await self.link.call(LastRestore())
                self.launches.restore = None
                self.recovery.note_recovered()
                if self.launches.setup.restore and self.link.incarnation == 1:
                    self._say_shortfalls(self._restored)
        except Moved:
            return
        except RayKernelsError as error:
            if self.phase == Phase.STARTING:
                with logs.ignoring("stop a kernel that could not be launched", RayKernelsError):
                    stop = ops.StopKernel(self.info.id, str(error).rstrip("."), keeps_checkpoints=True)
                    await self.link.ask(stop, timeout=5)
            return self.on_gone(error)
        if self.phase not in (Phase.STARTING, Phase.CONNECTING):
            return
        self.info = info
        if self._ended_early or info.state == State.dead:
            return self._on_ended(self._ended_early or ops.Ended(info.reason or "it ended"))
        self._slow = False
        self._progress = None
        self._enter(Phase.READY, "its actor has answered")
        if starting:
            self._tasks.spawn(self.launches.advise(info, self.link))
        self._outbox.drain()

    def _say_shortfalls(self, report: Report) -> None:
        if lacking := reasons.shortfalls(report.skipped, report.doubts):
            self.notice(f"The kernel has started from its checkpoint.{lacking}")

    def on_delivery(self, delivery: Delivery) -> None:
        channel, parts, dropped = delivery
        if len(parts) > 1:
            if self.traffic.deliver(channel, jupyter.check(parts), dropped) == "execute_reply" and self.workdir:
                self.workdir.after_cell()
        elif isinstance(event := decode(parts[0], ops.Event), ops.Notice):
            self._on_notice(event)
        elif event.restarted:
            ours = self._restart is not None
            self.lost_processes += 1
            self.changes.notify()
            self.traffic.last_cell = 0
            self._is_new = True
            self.recovery.ended_lineage = event.lineage
            self.traffic.fail_sent(KernelDied("The kernel was restarted."), event.shell, quietly=ours)
        elif self.phase in (Phase.STARTING, Phase.CONNECTING):  # if its launch has failed, that answer says more
            self._ended_early = event
        else:
            self._on_ended(event)

    def _on_notice(self, notice: ops.Notice) -> None:
        if (death := self.recovery.death) and notice.text.startswith(death.cause):
            self.recovery.note_outcome(notice.text)
            self.changes.notify()
        if notice.detached:
            self._note_detached()
        elif not (notice.progress and self._in_notebook):
            self.notice(notice.text, good=notice.good, of_process=notice.of_process)
        elif not self._takes_messages:
            self._progress = notice.text
            self._slow = True
            self.changes.notify()
            self._tend_outbox(say=True)

    def _note_detached(self) -> None:
        self.info = replace(self.info, owner=None)
        self.owned = False
        exit_watcher.release(self.info.id)
        self.changes.notify()
        self.on_detached()

    def on_link_change(self) -> None:
        self.changes.notify()

    def _on_ended(self, event: ops.Ended) -> None:
        if not self.error:
            self.stopped_on_purpose = event.expected
            error = KernelDied(
                f"The kernel {self.info.name!r} {'ended' if event.expected else 'died'}: {event.reason}."
            )
            self.on_gone(error, replace(self.info, reason=event.reason))

    def on_gone(self, error: RayKernelsError, info: KernelInfo | None = None) -> None:
        if self.error:
            return
        had_started = self.phase != Phase.STARTING
        self.error = error
        self.stopped_on_purpose |= self.phase == Phase.HIBERNATED
        if self.workdir and not self._leaving:
            self.workdir.kernel_ended(nothing_left=self.phase == Phase.HIBERNATED and not self.info.files_left)
        reason = (info and info.reason) or str(error)
        self.info = replace(self.info, state=State.dead, actor_name=None, reserved=False, reason=reason)
        exit_watcher.release(self.info.id)
        quietly = self._leaving or self._restart is not None
        if not self._leaving:
            self._enter(Phase.DEAD, str(error))
        if self._preparing and self._preparing is not asyncio.current_task():
            self._preparing.cancel()
        self.traffic.note_death()
        self.lost_processes += 1
        self.recovery.note_outcome(f"It could not come back yet. {error}")
        is_news = had_started and not quietly
        if is_news and self._in_notebook and not self.stopped_on_purpose:
            self.launches.restore = self.recovery.plan(error, self.info, is_new=self._is_new)
        if self.launches.restore and self.launches.restore.death and not quietly:
            return self._recover(error, at_once=had_started)
        if not self._fail_everything(error, quietly=quietly) and is_news and self._in_notebook:
            self.notice(f"{error} This is a new one.{self.recovery.advice}")
        if is_news:
            self.on_death()

    def _recover(self, error: RayKernelsError, *, at_once: bool) -> None:
        """Revive a notebook's kernel from its checkpoint. Jupyter is not told, or it would restart the kernel empty."""

        def revive() -> None:
            if self.phase == Phase.DEAD and self._restart is None:
                self.begin_start()

        self.start_on_demand = True
        if at_once:
            self._fail_everything(KernelDied(f"{error} It is coming back from its last checkpoint."), quietly=False)
            self._loop.call_soon(revive)
        else:
            self._fail_everything(
                KernelDied(f"The kernel has died, and could not come back yet. {error}"), quietly=False
            )

    def _fail_everything(self, error: RayKernelsError, *, quietly: bool) -> bool:
        """Answer whoever waits for the kernel. Returns whether a cell that it had been sent was among them."""
        self.link.fail_calls(error)
        told = self.traffic.fail_sent(error, quietly=quietly)
        if self._restart is None or self._leaving:  # otherwise what waits in the outbox is for the next process
            self._outbox.fail(error, quietly=self._leaving, everything=True)
        self.traffic.fail_conversations(error)
        return told

    # Messages that wait for the kernel.

    def _tend_outbox(self, *, say: bool) -> None:
        """Get a kernel for the messages that wait, or tell them why there is none."""
        outbox, asleep, down = self._outbox, self.phase == Phase.HIBERNATED, self.link.down_since
        if outbox.flowing:
            return outbox.drain()
        if asleep or self.error or self._slow:
            outbox.answer_without_kernel()
        if self._restart is None or self._leaving:
            if self.phase == Phase.DEAD and self.start_on_demand:
                if outbox.has_cells:
                    self.begin_start()
                return
            if self.error:
                return outbox.fail(self.error, everything=True)
            if asleep and outbox.needs_kernel:
                self._wake()
        reason = self._progress or (self.info.reason if asleep or self._slow else None)
        if broken := bool(down and self._loop.time() > down + 5):
            reason = f"The link is down, and the cell will run when it is back. {self.link.problem}"
        if say and reason:
            outbox.say(reason, good=not broken)

    def _wake(self) -> None:
        async def wake() -> None:
            try:
                await self.link.ask(ops.Wake(self.info.id))
            except RayKernelsError as error:
                if self._restart is None:
                    self._outbox.fail(error)
                    self.traffic.say_to_sent(str(error))

        if self._waking is None or self._waking.done():
            self._waking = self._tasks.spawn(wake())
            self._waking.add_done_callback(lambda _: self.changes.notify())
            self.changes.notify()
