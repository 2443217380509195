"""An event loop with a virtual clock, on which several simulated processes run and can be stopped or killed."""

import asyncio
import contextvars
import heapq

CURRENT = contextvars.ContextVar("process", default=None)


class Process:
    """Each task and timer belongs to the process that made it. While that is stopped, none of them runs."""

    def __init__(self, loop, name):
        self.loop, self.name = loop, name
        self.stopped = self.dead = False
        self.delayed, self.tasks, self.on_death = [], [], []
        self.context = contextvars.Context()
        self.context.run(CURRENT.set, self)
        loop.processes.append(self)

    def spawn(self, work):
        return self.context.copy().run(self.loop.create_task, work)

    def at(self, when, callback, *arguments):
        self.loop.call_at(when, callback, *arguments, context=self.context.copy())

    def resume(self):
        self.stopped = self.dead
        if not self.stopped:
            self.loop._ready.extend(self.delayed)
            self.delayed = []

    def kill(self):
        """As SIGKILL does: no `finally` block of the process runs."""
        if not self.dead:
            self.stopped = self.dead = True
            for callback in self.on_death:
                contextvars.Context().run(callback)


class Loop(asyncio.BaseEventLoop):
    def __init__(self, chance):
        super().__init__()
        self.chance, self.now, self.processes, self.tasks = chance, 1_000_000.0, [], []
        self.on_step = None
        """Called each time that a task of some process is about to go on from an await."""

    def time(self):
        return self.now

    def delay(self, usual=0.001):
        """Most things take about their usual time, and a few take a hundred times as long."""
        return usual * self.chance.random() * (100 if self.chance.random() < 0.05 else 2)

    def create_task(self, work, **options):
        task = super().create_task(work, **options)
        self.tasks.append(task)  # the collector must not end a killed process's tasks, at a time of its own choosing
        if process := CURRENT.get():
            process.tasks.append(task)
        return task

    def run_in_executor(self, executor, function, *arguments):
        def run():
            try:
                result = function(*arguments)
            except Exception as error:
                return future.done() or future.set_exception(error)
            return future.done() or future.set_result(result)

        future = self.create_future()
        self.call_later(self.delay(), run)
        return future

    def _write_to_self(self):
        pass

    def _run_once(self):
        timers = self._scheduled
        while timers and timers[0]._cancelled:
            heapq.heappop(timers)._scheduled = False
        if not self._ready and not self._stopping:
            self.now = max(self.now, timers[0]._when)
        assert self.now < 1_000_000 + 3600, "the story has not ended in an hour"
        self.now += 1e-6  # a loop that polls the clock must see it move
        while timers and timers[0]._when <= self.now:
            timers[0]._scheduled = False
            self._ready.append(heapq.heappop(timers))
        for _ in range(len(self._ready)):
            handle = self._ready.popleft()
            process = handle._context.get(CURRENT)
            if self.on_step and process and isinstance(getattr(handle._callback, "__self__", None), asyncio.Task):
                self.on_step(process)
            if process and process.stopped:
                process.delayed.append(handle)
            elif not handle._cancelled:
                handle._run()

    def finish(self):
        """Cancel all that is left, also in killed processes."""
        self.on_step = None
        self.set_exception_handler(lambda loop, context: None)
        for _ in range(100):
            for process in self.processes:
                process.dead, process.on_death = False, []
                process.resume()
            if not [task.cancel() for task in self.tasks if not task.done()]:
                break
            self.stop()
            self.run_forever()
        for task in self.tasks:
            task.cancelled() or task.exception()
        self.close()
