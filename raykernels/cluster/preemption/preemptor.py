"""The node actor that makes room among batch work. It alone pauses and kills workers on its node."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterable

import psutil
from ray.util.metrics import Counter

from ... import logs
from ...config import Preemption
from ...errors import InvalidRequest, RayKernelsError
from ...net.rpc import Dispatcher, handler
from ...net.tasks import within
from ...node.linux import pauses
from ...policy import batch, eviction, holders
from ...policy.batch import Demand, Worker
from ...policy.eviction import Step
from ...units import format_duration, format_resources
from ...wire.calls import decode
from ...wire.service import Configure
from .. import actors
from ..preemption_ops import Borrow, EndLoan, Evict, MeasurePreemptible, PlanEviction, Preemptible, WasOutrun
from ..private.workers import Raylet, remove_group, task_name, tell_driver

log = logging.getLogger(__name__)

_TICK = 0.1
"""How often borrowers are measured, and so the least time that a worker runs between two pauses."""
_TELL_EVERY = 60


class _Loan:
    def __init__(self, label: str, process: psutil.Process, cpus: float, lenders: list[Worker]) -> None:
        self.label, self.process, self.cpus, self.lenders = label, process, cpus, _jobs(lenders)
        self.meter = pauses.CpuMeter(process)
        self.demand = Demand(cpus, 0, 0)
        self.starved = False
        self.pauses = 0
        self.paused: set[str] = set()

    def measure(self) -> None:
        before, self.demand = self.demand, Demand(self.cpus, *self.meter.read())
        self.starved = batch.starved(self.demand, before)

    def story(self) -> list[str]:
        lines = [f"Borrowed CPU={self.cpus:g} from {_named(self.lenders)}."]
        if self.pauses:
            count = "1 pause" if self.pauses == 1 else f"{self.pauses} pauses"
            lines.append(f"It took {count} of workers of {_named(self.paused)} to give it those CPUs.")
        return lines


class Preemptor(actors.Served):
    def __init__(self, settings: bytes) -> None:
        super().__init__()
        self.dispatcher = Dispatcher(self)
        self._settings: Preemption = decode(settings, Preemption)
        self._raylet = Raylet()
        self._workers: dict[int, tuple[Worker, psutil.Process]] = {}
        self._listing: asyncio.Task[list[Worker]] | None = None
        self._loans: dict[str, _Loan] = {}
        self._watching: asyncio.Task[None] | None = None
        self._rotation, self._easing = batch.Rotation(), batch.Easing()
        self._paused: dict[int, list[pauses.Pause]] = {}
        self._resumed = asyncio.Event()
        self._told: dict[tuple[str, str], float] = {}
        self._count = Counter("raykernels_preemptions_total", "Batch workers paused or evicted.", ("kind",))
        with logs.ignoring("list the node's workers", RayKernelsError):
            self._workers = self._raylet.workers()  # the first call is slow, and the next is on a kernel's way up

    @handler
    async def configure(self, op: Configure) -> None:
        if op.config.preemption != self._settings:
            self._settings = op.config.preemption
            self._resume()

    @handler
    async def measure(self, op: MeasurePreemptible) -> Preemptible:
        if not self._settings.enabled:
            return Preemptible()
        try:
            # While workers are paused, what is known is at most one pause old.
            workers = self._known() if self._paused else await self._list()
        except RayKernelsError as error:
            log.warning("%s", error)
            return Preemptible()
        for worker in workers:
            if worker.wish not in (None, *batch.CONSENTS):
                self._tell(
                    worker.job, "wish", f"{batch.VARIABLE}={worker.wish!r} counts as never. Use never, pause or evict."
                )
        cpus = sum(worker.cpus for worker in batch.lenders(workers, self._settings))
        groups = await asyncio.to_thread(self._raylet.groups)
        evictable = eviction.evictable(eviction.candidates(workers, groups, self._settings), self._settings)
        return Preemptible(round(cpus, 4), evictable, holders.of_batch(workers, groups, self._settings))

    @handler
    async def borrow(self, op: Borrow) -> None:
        if op.pid <= 1:
            raise InvalidRequest(f"Process {op.pid} is not a kernel.")
        earlier = self._loans.pop(op.id, None)
        try:
            process = psutil.Process(op.pid)
        except psutil.NoSuchProcess:
            return log.info("The kernel %s borrows nothing, since its process has exited.", op.label)
        log.info("The kernel %s borrows %g CPUs.", op.label, op.cpus)
        pauses.favour(process)
        loan = self._loans[op.id] = _Loan(op.label, process, op.cpus, batch.lenders(self._known(), self._settings))
        if earlier:
            loan.lenders, loan.pauses, loan.paused = loan.lenders | earlier.lenders, earlier.pauses, earlier.paused
        if self._watching is None or self._watching.done():
            self._watching = self.tasks.spawn(self._watch())

    @handler
    async def end_loan(self, op: EndLoan) -> list[str]:
        if (loan := self._loans.pop(op.id, None)) is None:
            return []
        if not self._loans:
            self._resume()
        return loan.story()

    @handler
    async def plan(self, op: PlanEviction) -> Step:
        need, workers = op.need, await self._list()
        free = await asyncio.to_thread(self._raylet.free, workers)
        workers = await self._candidates(workers)
        if step := eviction.next_step(need, free, workers, self._settings):
            return step
        short = eviction.lacking(need, eviction.usable(need, free, workers))
        raise RayKernelsError(
            f"Evicting batch work cannot free {format_resources(short)} on this node: what may be evicted holds "
            f"{format_resources(eviction.evictable(workers, self._settings))}. A job allows it with "
            f"{batch.VARIABLE}=evict in its runtime_env."
        )

    @handler
    async def evict(self, op: Evict) -> list[str]:
        if not op.step.victims:
            return []
        # The caller's placeholders must be in the raylet's queue first, and Ray has no word for that. They were sent
        # before this call was, and the listing is a round trip through the same raylet.
        await asyncio.sleep(_TICK)
        workers = {worker.pid: worker for worker in await self._candidates(await self._list())}
        story = []
        for victim in op.step.victims:
            worker = workers.get(victim.pid)
            if not worker or worker.turn != victim.turn or batch.consent(worker, self._settings) != "evict":
                continue
            what = f"{'actor' if worker.actor else 'task'} {worker.name} (pid {worker.pid})"
            if worker.is_whole_group:
                await asyncio.to_thread(remove_group, worker.group)
                what, done = f"the placement group of {what}", "Removed"
                then = "Ray Tune and Ray Train begin again from a checkpoint, if their FailureConfig allows."
            else:
                for process in list(pauses.family(self._workers[worker.pid][1])):
                    with logs.ignoring(f"kill the process {process.pid}", psutil.Error):
                        process.kill()
                done, then = "Killed", f"Ray runs it again if it has {'restarts' if worker.actor else 'retries'} left."
            self._count.inc(tags={"kind": "evict"})
            held = f"held {format_resources(worker.resources)} for about {format_duration(worker.age)}"
            story.append(f"Evicted {what} of {_named([worker.job])}, which had {held}.")
            self._tell(
                worker.job,
                what,
                f"{done} {what}, which had {held}, to make room for the kernel {op.label}. {then} "
                f"{batch.VARIABLE}=pause or never in the job's runtime_env forbids this.",
            )
        return story

    @handler
    async def was_outrun(self, op: WasOutrun) -> bool:
        workers = await self._list()
        if any(op.token in worker.resources for worker in workers):
            return False
        return bool(eviction.lacking(op.resources, await asyncio.to_thread(self._raylet.free, workers)))

    async def _candidates(self, workers: list[Worker]) -> list[Worker]:
        groups = await asyncio.to_thread(self._raylet.groups) if any(worker.group for worker in workers) else []
        return eviction.candidates(workers, groups, self._settings)

    def _known(self) -> list[Worker]:
        return [worker for worker, _ in self._workers.values()]

    async def _list(self) -> list[Worker]:
        async def ask() -> list[Worker]:
            self._workers = await asyncio.to_thread(self._raylet.workers)
            return self._known()

        if self._listing is None or self._listing.done():
            self._resume()
            self._listing = self.tasks.spawn(ask())
        return await asyncio.shield(self._listing)

    async def _watch(self) -> None:
        while self._loans:
            await asyncio.sleep(_TICK)
            if self._measure() and self._settings.enabled:
                try:
                    await self._pause_once()
                except RayKernelsError as error:
                    log.warning("%s", error)
                finally:
                    self._resume()
                self._measure()  # so that the next reading is of a node on which everything runs

    def _measure(self) -> list[_Loan]:
        """Measure each borrower, and return the loans of those that wait for a CPU."""
        self._loans = {key: loan for key, loan in self._loans.items() if _alive(loan.process)}
        for loan in self._loans.values():
            loan.measure()
        return [loan for loan in self._loans.values() if loan.starved]

    async def _pause_once(self) -> None:
        """Stop as many workers as it takes, until `max_pause` is over or the kernels want less."""
        workers = await self._list()
        waiting = self._rotation.order(batch.lenders(workers, self._settings))
        starving = [loan for loan in self._loans.values() if loan.starved]
        wanted = sum(loan.demand.wanted for loan in self._loans.values())
        self._resumed.clear()
        end = time.monotonic() + self._settings.max_pause
        if not self._stop_some(waiting, starving):
            await within(0.5, self._resumed)  # batch is not the cause, so do not list it ten times a second
            return
        self._measure()
        idle = pauses.IdleMeter()
        while not await within(min(_TICK, end - time.monotonic()), self._resumed) and time.monotonic() < end - 0.01:
            starving, idle_cores = self._measure(), idle.read()
            if sum(loan.demand.wanted for loan in self._loans.values()) < wanted / 2:
                return
            if starving:
                self._easing.starved(time.monotonic())
                self._stop_some(waiting, starving)
            else:
                self._continue(self._easing.surplus(len(self._paused), idle_cores, time.monotonic()))

    def _stop_some(self, waiting: list[Worker], starving: list[_Loan]) -> bool:
        running = [worker for worker in waiting if worker.pid not in self._paused]
        if not starving or (self._listing and not self._listing.done()):
            return False
        left = needed = batch.threads_to_stop([loan.demand for loan in starving], sum(w.cpus for w in running))
        for worker in running:
            if left <= 0:
                break
            _, process = self._workers.get(worker.pid, (None, None))
            # Since it was listed, a task's worker may have gone on to work that must not be paused.
            if not process or (not worker.actor and task_name(process) != worker.name):
                continue
            if threads := pauses.runnable_threads(process):
                self._paused[worker.pid] = pauses.pause_family(process)
                left -= threads
                self._record_pause(worker, starving)
        return left < needed

    def _record_pause(self, worker: Worker, starving: list[_Loan]) -> None:
        self._rotation.paused(worker)
        self._count.inc(tags={"kind": "pause"})
        for loan in starving:
            loan.pauses += 1
            loan.paused.add(worker.job)
        self._tell(
            worker.job,
            "pause",
            f"Workers of this job, such as {worker.name} (pid {worker.pid}), are paused in turn, for up to "
            f"{format_duration(self._settings.max_pause)} each, while the kernel {starving[0].label} waits for a CPU. "
            f"No work is lost. {batch.VARIABLE}=never in the job's runtime_env forbids this.",
        )

    def _continue(self, count: int) -> None:
        """Continue the `count` workers that were paused last."""
        for _ in range(count):
            for pause in self._paused.popitem()[1]:
                pause.end()

    def _resume(self) -> None:
        self._continue(len(self._paused))
        self._resumed.set()

    def _tell(self, job: str, topic: str, text: str) -> None:
        now = time.monotonic()
        self._told = {key: at for key, at in self._told.items() if now - at < _TELL_EVERY}
        if (job, topic) not in self._told:
            self._told[job, topic] = now
            log.info("Job %s: %s", job, text)
            self.tasks.spawn(asyncio.to_thread(tell_driver, job, f"raykernels: {text}"))


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _jobs(workers: Iterable[Worker]) -> set[str]:
    return {worker.job for worker in workers}


def _named(jobs: Iterable[str]) -> str:
    names = sorted(jobs)
    return f"Ray job{'s' * (len(names) > 1)} {', '.join(names)}" if names else "batch work"
