"""A user's program, with a real bridge to a kernel."""

import asyncio
import json

from raykernels import KernelInfo, RayKernelsError, State
from raykernels.client.bridge.bridge import Bridge
from raykernels.client.discovery import relay
from raykernels.client.discovery.access import Access
from raykernels.client.discovery.clusters import Endpoint
from raykernels.client.launching import Setup
from raykernels.model import Request
from raykernels.wire import jupyter, ops
from raykernels.wire.checkpoints import ListCheckpoints, SaveCheckpoint
from raykernels.wire.frames import Keys
from raykernels.wire.session import Channel

from .loop import Process

ENDPOINT = Endpoint("the cluster", Access(relays=("relay:1",), keys=Keys("", "administrator")))


class Cell:
    """Collects what a client hears about one cell, in place of its conversation's inbox."""

    def __init__(self, name):
        self.name, self.replies, self.notices = name, [], []
        self.error = self.variables = None
        self.ended = asyncio.Event()

    @property
    def ok(self):
        return [reply["status"] for reply in self.replies] == ["ok"]

    def put(self, item):
        if isinstance(item, RayKernelsError):
            self.error = self.error or item
            return self.ended.set()
        message = jupyter.as_dict(item[1])
        if message["msg_type"] == "execute_reply":
            self.replies.append(message["content"])
            self.ended.set()
        elif jupyter.is_notice(message):
            self.notices.append(message["content"]["text"])
        elif message["msg_type"] == "stream":
            self.variables = json.loads(message["content"]["text"])


class Client:
    def __init__(self, world, name):
        self.world, self.name, self.process = world, name, Process(world.loop, name)
        self.bridge, self.cells = None, []

    def do(self, work):
        """Run a coroutine in this client's process."""
        return self.process.spawn(work)

    async def start(self, name, resources=None, *, in_notebook=False, restore=None, **fields):
        fields = {"namespace": "n", "timeout": 20, **fields}
        request = Request(name=name, resources=resources or {"CPU": 1}, **fields)
        identity = f"{self.world.chance.getrandbits(128):032x}"
        info = KernelInfo(id=identity, name=name, namespace=request.namespace, state=State.pending)
        self.bridge = Bridge(ENDPOINT, info, request, Setup(restore=restore), in_notebook=in_notebook)
        await self.bridge.start()

    async def attach(self, name):
        self.bridge = Bridge(ENDPOINT, await relay.call(ENDPOINT, ops.Find("n", name)))
        await self.bridge.attach()

    def send(self, seconds=0.01, *, stop_on_error=False, **more):
        cell = Cell(f"{self.name}-{len(self.cells)}")
        code = json.dumps({"name": cell.name, "seconds": seconds, **more})
        request = {"code": code, "stop_on_error": stop_on_error}
        self.bridge.send(Channel.SHELL, "execute_request", request).inbox = cell
        self.cells.append(cell)
        return cell

    async def execute(self, *arguments, **options):
        cell = self.send(*arguments, **options)
        await cell.ended.wait()
        return cell

    async def hibernate(self):
        return await self.bridge.change(ops.HibernateKernel(self.bridge.info.id))

    async def checkpoint(self, name=None):
        return await self.bridge.checkpoint(SaveCheckpoint(name))

    async def checkpoints(self):
        return await self.bridge.link.ask(ListCheckpoints("n", self.bridge.info.id))

    async def restore(self, checkpoint=None):
        return await self.bridge.restore(checkpoint)

    async def resize(self, resources, selector=None, timeout=5):
        return await self.bridge.change(ops.ResizeKernel(self.bridge.info.id, resources, selector, timeout=timeout))

    async def interrupt(self):
        self.bridge.interrupt()

    async def close(self):
        await self.bridge.close("it was closed")
