"""A stand-in for a node and for a kernel's process.

A cell's code is JSON: its name, how long it takes, and perhaps a resize that it asks for. The kernel's variables are
the names of the cells that it has run. Each cell prints them, so a client can see what the kernel remembers. A
variable called `socket` cannot be saved, and one called `doubt` is saved with a doubt.
"""

import asyncio
import io
import json
import os
import time

from raykernels import KernelDied
from raykernels.checkpoints.chunks import name_of
from raykernels.checkpoints.local import LocalCopy
from raykernels.model import Report
from raykernels.net.sockets import new_author
from raykernels.node.protocol import Ready
from raykernels.wire import jupyter, ops
from raykernels.wire.calls import Failure, call_of, result_of
from raykernels.wire.checkpoints import CheckpointRoom, CheckpointWritten
from raykernels.wire.jupyter import CONTENT, HEADER
from raykernels.wire.session import Channel

from .loop import CURRENT


class Slot:
    def fill(self, template):
        pass

    def empty(self):
        pass


class Files:
    """A kernel that has made no file. Its snapshot has the part all the same."""

    workdir = left = mirror = None

    async def adapt(self, launch):
        return launch

    async def select(self, max_size, only_temporary=False):
        return {}

    async def save(self, upload):
        await upload(io.BytesIO(b"files"))

    async def load(self, download):
        await download(io.BytesIO())
        return {}

    async def take_over(self):
        return []

    async def finish(self, is_closed):
        pass

    def stop(self):
        pass


class Packages:
    label = None

    async def freeze(self, process, upload):
        return None

    def expect(self, frozen, download):
        pass

    def missing(self, process):
        return {}


class Host:
    accelerators = frozenset(["GPU"])
    services, meter, fixes_gpus, files = (), None, False, Files()

    def __init__(self, world, assignment):
        info = assignment().info
        self.world, self.assignment, self.scratch = world, assignment, world.folder / f"scratch-{info.node_id}"
        self.scratch.mkdir(exist_ok=True)
        self.checkpoints = LocalCopy(self.scratch, info.id, info.node_id)
        self.packages = Packages()

    def grant_variables(self, launch, devices):
        return {"CUDA_VISIBLE_DEVICES": ",".join(devices.get("GPU", ()))}

    async def start(self, launch, devices, on_message, inside, saving):
        await asyncio.sleep(self.world.loop.delay(self.world.start_takes))
        return KernelProcess(self.world, self.assignment().info.id, on_message, inside, self.checkpoints)

    def prewarm(self):
        pass

    stop = close = prewarm


class KernelProcess:
    python = None

    def __init__(self, world, kernel, on_message, inside, local):
        self._local, self._cells, self._writing = local, [], None
        self.world, self.kernel, self._on_message, self._inside = world, kernel, on_message, inside
        self.variables, self.info, self._recalled = [], {"status": "ok"}, set()
        pid = len(world.kernel_processes) + 2
        self.ready = Ready(pid=pid, folder=str(world.folder / f"process-{pid}"))
        os.mkdir(self.ready.folder)
        self.exited = world.loop.create_future()
        self.actor = CURRENT.get()
        self._author, self._queue, self._interrupted = new_author(), asyncio.Queue(), asyncio.Event()
        self._task = asyncio.ensure_future(self._serve())
        world.kernel_processes.append(self)

    @property
    def alive(self):
        return not self.exited.done() and not self.actor.dead

    def exit(self, reason):
        if not self.exited.done():
            self._task.cancel()
            if self._writing:
                self._writing.cancel()
            self.exited.set_result(reason)

    async def stop(self, *, busy, gently):
        if gently:
            self.interrupt()
        self.world.loop.call_later(self.world.loop.delay(0.01), self.exit, "its process exited with code 0")
        await asyncio.shield(self.exited)

    def kill(self):
        self.exit("its process was killed by SIGKILL")

    def interrupt(self):
        self._interrupted.set()

    def send(self, channel, client, message):
        self._queue.put_nowait(lambda: self._execute(client, message))

    def tell(self, msg_type, content):
        pass

    async def ask(self, msg_type, content):
        async def answer():
            await asyncio.sleep(self.world.loop.delay(0.02))
            reply.set_result({"status": "ok", **await self._answer(content)})

        reply = self.world.loop.create_future()
        self._queue.put_nowait(answer)
        await asyncio.wait([reply, self.exited], return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            raise KernelDied(f"The kernel died: {self.exited.result()}.")
        return reply.result()

    async def _answer(self, request):
        if request["op"] in ("save_checkpoint", "wait_for_checkpoints") and self._writing:
            await asyncio.wait([self._writing])
        if request["op"] == "save_checkpoint":
            skipped = {"socket": "it is open"} if "socket" in self.variables else {}
            if skipped and not request["force"]:
                return {"written": False, "skipped": skipped}
            kept = [name for name in self.variables if name not in skipped]
            doubts = {"library": "it has changed"} if "doubt" in kept else {}
            saved = await self._write(kept, self._cells, time.time())
            return {"written": True, "saved": kept, "skipped": skipped, "doubts": doubts, "size": 1, "id": saved}
        if request["op"] == "load_checkpoint":
            [pickles] = self._local.index(request["index"]).pickles
            self.variables = json.loads(self._local.read(pickles))
            self._cells = list(request["cells"])
            if "poison" in self.variables:
                self.exit("its process was killed by SIGSEGV")
            return {"skipped": {}, "saved": self.variables}
        return {"used": False}

    async def _ask_supervisor(self, op):
        return result_of(op, await self._inside.answer(call_of(0, op)))

    async def _write(self, variables, cells, created):
        def put(value):
            data = json.dumps(value).encode()
            self._local.write(name_of(data), data)
            return name_of(data)

        index = put({"pickles": [put(variables)], "buffers": []})
        return await self._ask_supervisor(CheckpointWritten(index, Report(size=1), created, len(variables), cells))

    async def _write_in_background(self, earlier, *boundary):
        if earlier:
            await earlier
        await asyncio.sleep(self.world.loop.delay(0.05))
        if await self._ask_supervisor(CheckpointRoom()) is not None:
            await self._write(*boundary)

    async def _serve(self):
        while True:
            await (await self._queue.get())()

    async def _execute(self, client, request):
        def publish(msg_type, content):
            self._on_message(Channel.IOPUB, "", self._author.write(msg_type, content, request[HEADER]))

        header = jupyter.header_of(request[HEADER])
        await asyncio.sleep(self.world.loop.delay())
        publish("status", {"execution_state": "busy"})
        if header.msg_id in self._recalled:
            self._recalled.remove(header.msg_id)
            return publish("status", {"execution_state": "idle"})
        code = jupyter.loads(request[CONTENT])["code"]
        cell = json.loads(code)
        publish("execute_input", {"code": code, "execution_count": len(self.variables) + 1})
        self.world.runs.append(cell["name"])
        self.variables.append(cell["name"])
        self._interrupted.clear()
        if cell.get("resize"):
            op = ops.Resize(cell["resize"])
            answer = await self._inside.answer(call_of(0, op))
            self._recalled.update([] if isinstance(answer, Failure) else result_of(op, answer))
        timer = self.world.loop.call_later(cell["seconds"], self._interrupted.set)
        await (asyncio.sleep(cell["seconds"]) if cell.get("is_deaf") else self._interrupted.wait())
        finished = self.world.loop.time() >= timer.when()
        timer.cancel()
        publish("stream", {"name": "stdout", "text": json.dumps(self.variables)})
        outcome = {"status": "ok"} if finished else {"status": "error", "ename": "KeyboardInterrupt", "evalue": ""}
        self._on_message(Channel.SHELL, client, self._author.reply(request, outcome))
        self._cells = [*self._cells, header.msg_id]
        boundary = list(self.variables), self._cells, time.time()
        self._writing = asyncio.ensure_future(self._write_in_background(self._writing, *boundary))
        await asyncio.sleep(self.world.loop.delay())
        publish("status", {"execution_state": "idle"})
