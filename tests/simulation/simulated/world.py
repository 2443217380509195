"""A simulated Ray cluster with the real service on it: nodes, placement groups, actors, a network and a disk."""

import asyncio
import contextlib
import errno
import logging
import random
import re
import shutil
import tempfile
import uuid
from pathlib import Path
from unittest import mock

from msgspec.structs import replace

from raykernels import config, paths
from raykernels.checkpoints.local import LocalCopy
from raykernels.client import exit_watcher
from raykernels.client.bridge import traffic
from raykernels.client.discovery import relay as dialling
from raykernels.cluster.controller.kernels import Kernels
from raykernels.cluster.controller.server import Server
from raykernels.cluster.handles import Handle, Successors
from raykernels.cluster.kernel import spare
from raykernels.cluster.kernel.slots import Slots
from raykernels.cluster.relay import router
from raykernels.cluster.relay.blobs import Blobs
from raykernels.cluster.store import Store
from raykernels.net import retry
from raykernels.net.connection import ConnectionLost
from raykernels.net.rpc import ActorDied, Dispatcher, handler
from raykernels.net.tasks import TaskGroup
from raykernels.policy.admission import covers, matches
from raykernels.policy.capacity import Node, subtract
from raykernels.wire import service
from raykernels.wire.checkpoints import RemoveLocalCopy
from raykernels.wire.frames import Keys
from raykernels.wire.operating import DeleteScratch
from raykernels.wire.service import SERVICE, Principal

from . import kernel
from .loop import CURRENT, Loop, Process

CONFIG = config.Config(preemption=config.Preemption(enabled=False), pool=config.Pool(spares=1, nodes=1))
CRASHED = "The worker unexpectedly exits."
SCRATCH = "/dev/shm" if Path("/dev/shm").is_dir() else None


class Pipe:
    """Runs callbacks in another process, each a little later, and in order."""

    def __init__(self, loop):
        self.loop, self.last = loop, 0

    def send(self, process, callback, *arguments):
        self.last = max(self.loop.time() + self.loop.delay(), self.last + 1e-6)
        process.at(self.last, callback, *arguments)


class Actor(Handle):
    """As in Ray, one caller's calls arrive in order, and a call goes on when its caller dies or gives up."""

    def __init__(self, world, name, node):
        self.world, self.name, self.node = world, name, node
        self.process = Process(world.loop, name)
        self.report, self.calls = CRASHED, []
        self.answer = self.logic = None
        self._pipes, self._started, self._waiting = {}, asyncio.Event(), {}
        self.process.on_death.append(self._died)
        world.actors[name] = self

    def start(self, make, seconds):
        async def start():
            await asyncio.sleep(seconds)
            self.logic, self.answer = await make()
            self._started.set()

        self.process.spawn(start())
        return self

    async def _ask(self, send):
        caller, future = CURRENT.get(), self.world.loop.create_future()
        if self.process.dead:
            await asyncio.sleep(self.world.loop.delay())
            raise ActorDied(self.report)
        self._waiting[future] = caller
        try:
            send(caller, future)
            return await future
        finally:
            del self._waiting[future]

    async def forward(self, call, principal):
        async def serve(caller, future):
            await self._started.wait()
            answer = await self.answer(call, principal)
            caller.at(loop.time() + loop.delay(), lambda: future.done() or future.set_result(answer))

        def send(caller, future):
            pipe = self._pipes.setdefault(caller, Pipe(loop))
            pipe.send(self.process, lambda: self.calls.append(self.process.spawn(serve(caller, future))))

        loop = self.world.loop
        return await self._ask(send)

    async def death(self):
        try:
            await self._ask(lambda caller, future: None)
        except ActorDied as error:
            return error

    def kill(self):
        def die():
            self.report = self.report if self.process.dead else "It was killed by ray.kill."
            self.process.kill()

        self.world.ray.at(self.world.loop.time() + self.world.loop.delay(), die)

    def _died(self):
        world, error = self.world, ActorDied(self.report)
        del world.actors[self.name]
        for future, caller in self._waiting.items():
            caller.at(world.loop.time() + world.loop.delay(0.02), lambda f=future: f.done() or f.set_exception(error))
        for group in [group for group in world.groups.values() if group.owner is self.process]:
            group.remove()


class Group:
    def __init__(self, world, name, resources, selector, owner):
        self.world, self.name, self.resources, self.selector, self.owner = world, name, resources, selector, owner
        self.node, self.ready = None, world.loop.create_future()

    async def granted(self):
        await asyncio.sleep(self.world.loop.delay())
        return self.node is not None

    def node_id(self):
        return self.node

    async def devices(self):
        return {"GPU": ["0"]} if "GPU" in self.resources else {}

    def remove(self):
        if self.world.groups.pop(self.name, None):
            self.world.grant()


class Backend:
    """What `raykernels.cluster.backend.Backend` is on a real cluster. Each process has its own."""

    def __init__(self, world):
        self.world = world
        self.controller = Successors("controller", self.find_actor)
        self.relay = Successors("relay", self.find_actor)

    async def find_actor(self, name):
        await asyncio.sleep(self.world.loop.delay())
        return self.world.actors.get(name)

    async def create_actor(self, name, node_id, *arguments, runtime_env=None):
        async def make():
            if name.startswith("template"):
                return None, Dispatcher(Template()).answer
            logic = Slots(Backend(world), None, lambda: True)
            return logic, logic.dispatcher.answer

        world = self.world
        await asyncio.sleep(world.loop.delay())
        if name in world.actors:
            return world.actors[name]
        actor = Actor(world, name, node_id).start(make, world.actor_takes + world.loop.delay(0.02))
        if node_id not in world.nodes:
            actor.process.kill()
        return actor

    async def start_idle_worker(self, node_id):
        pass

    def actor_names(self):
        return list(self.world.actors)

    def create_group(self, name, resources, selector, *, detached=False):
        group = self.world.groups[name] = Group(self.world, name, resources, selector, detached or CURRENT.get())
        self.world.grant()
        return group

    def find_group(self, name):
        if name not in self.world.groups:
            raise ActorDied(f"The group {name} is gone.")
        return self.world.groups[name]

    def remove_group(self, name):
        if group := self.world.groups.get(name):
            group.remove()

    def group_names(self):
        return list(self.world.groups)

    async def win_cpus(self, cpus, working):
        await self.world.loop.create_future()  # there is no batch work to win them from

    def free_resources(self):
        return {name: dict(free) for name, free in self.world.free().items()}

    def compose(self, wanted):
        return wanted

    def survey(self):
        free = self.free_resources()
        nodes = [Node(name, size, {"name": name}, name, free=free[name]) for name, size in self.world.nodes.items()]
        for node in nodes:
            node.draining, node.ends = node.id in self.world.draining, self.world.draining.get(node.id)
        return nodes, self.world.growth

    def dashboard(self):
        return "http://head:8265"

    def drain_node(self, node_id, ends):
        self.world.draining[node_id] = ends

    def save_config(self, config):
        self.world.config = config


class Metrics:
    def __init__(self, world):
        self.note_end = lambda info, cause: world.ends.append((info.name, cause))

    def __getattr__(self, name):
        return lambda *arguments, **options: None


class Template:
    @handler
    async def prepare(self, op: service.Prepare) -> str:
        return "template"

    @handler
    async def remove_checkpoints(self, op: RemoveLocalCopy) -> None:
        LocalCopy(Path(op.scratch), op.kernel, op.node_id).remove()

    @handler
    async def delete_scratch(self, op: DeleteScratch) -> None:
        pass

    @handler
    async def expect(self, op: service.Expect) -> None:
        pass


class Relay:
    """The real router and the real stored files, without the socket and the credentials."""

    def __init__(self, world):
        self.process, self.controller = CURRENT.get(), Backend(world).controller
        self.local = Dispatcher(Blobs(world.store))
        self.router = router.Router("cluster", self._answer, TaskGroup())

    async def _answer(self, call, principal):
        answer = self.local.answer if call.name in self.local else self.controller.forward
        return await answer(call, principal)

    @handler
    async def where(self, op: service.WhereIsRelay) -> service.RelayEndpoint:
        return service.RelayEndpoint("relay", "relay", Keys("", "actors"), "cluster")

    @handler
    async def drop_actor(self, op: service.DropActor) -> None:
        self.router.drop_actor(op.name)


class Transport:
    """A connection to the relay. What is on its way when it is cut is lost."""

    name = address = "simulated"

    def __init__(self, world, keys):
        self.world, self.process, self.is_cut = world, CURRENT.get(), False
        self._principal = SERVICE if keys.secret == "actors" else Principal()
        self._up, self._down = Pipe(world.loop), Pipe(world.loop)

    def open(self, on_frame, on_lost):
        def to_peer(frame):
            self._down.send(self.process, lambda frame=bytes(frame): self.is_cut or on_frame(frame))
            return not self.is_cut

        self._on_lost, actor = on_lost, self.world.actors.get("relay")
        self._relay = actor and actor.logic
        self._peer = router.Peer(self, to_peer, self._principal)
        self.world.transports.append(self)
        if self._relay is None:
            return self.cut()
        self._relay.process.on_death.append(self.cut)

    def send(self, frame):
        if not self.is_cut:
            self._up.send(self._relay.process, lambda: self.is_cut or self._relay.router.receive(self._peer, frame))

    def cut(self):
        self.is_cut = True
        self._down.send(self.process, self._on_lost, ConnectionLost("The connection was cut."))

    def close(self):
        self.world.transports.remove(self)


class Problems(logging.Handler):
    """Keeps the log. An error in it is a bug, since the service logs foreseen failures as warnings or less."""

    def __init__(self, loop):
        super().__init__()
        self.loop, self.lines, self.errors = loop, [], []

    def emit(self, record):
        process, text = CURRENT.get(), re.sub(r"\S*/rk-simulated-\w+/", "", self.format(record))
        self.lines.append(f"{self.loop.time() % 1e6:10.4f} {process.name if process else '':20} {text}")
        if record.levelno >= logging.ERROR:
            self.errors.append(self.lines[-1])


class World:
    def __init__(self, seed, nodes, **settings):
        self.chance = random.Random(seed)
        self.loop = Loop(self.chance)
        self.nodes, self.config = dict(nodes), replace(CONFIG, **settings)
        self.actors, self.groups, self.transports, self.kernel_processes = {}, {}, [], []
        self.runs, self.notices = [], []
        """The name of each cell that has begun to run, and what clients outside notebooks were told."""
        self.start_takes, self.disk_error = 0.03, None
        self.actor_takes = 0
        self.draining, self.ends = {}, []
        """When each node that is being drained is to go; the name of each kernel that has ended, with the cause."""
        self.growth = []
        """The types of node that an autoscaler may add. None is ever added."""
        self.ray, self.log = Process(self.loop, "ray"), Problems(self.loop)

    def run(self, story):
        """Play `story(world)` to its end, and return its result."""
        self.folder = Path(tempfile.mkdtemp(prefix="rk-simulated-", dir=SCRATCH))
        self.store = Store(str(self.folder / "state"))
        self.loop.set_exception_handler(lambda _, about: self.log.errors.append(repr(about)))
        with self._patched():
            try:
                self.start_relay()
                self.start_controller()
                result = self.loop.run_until_complete(Process(self.loop, "test").spawn(story(self)))
                assert not self.log.errors, "\n".join(self.log.errors)
                return result
            finally:
                logging.getLogger("raykernels").removeHandler(self.log)
                self.loop.finish()
                shutil.rmtree(self.folder)

    @contextlib.contextmanager
    def _patched(self):
        def unless_broken(function):
            def checked(*arguments, **options):
                if self.disk_error and not (self.disk_error == errno.ENOSPC and function is unlink):
                    raise OSError(self.disk_error, errno.errorcode[self.disk_error])
                return function(*arguments, **options)

            return checked

        def transport(address, keys):
            return Transport(self, keys)

        def forget_and_check(slots, name, forget=Slots._forget):
            """The actor may serve other kernels, so closing a slot must free all that it had."""
            supervisor, process = name in slots.spares and slots.spares[name].supervisor, CURRENT.get()
            forget(slots, name)

            def check():
                calls = self.actors[process.name].calls
                tasks = [] if slots.spares else [t for t in process.tasks if not t.done() and t not in calls]
                groups = [group for group in self.groups if name in group]
                running = supervisor and supervisor.process and supervisor.process.alive
                if tasks or groups or running:
                    self.log.errors.append(f"{name} has closed, and still has {tasks} {groups} {running}")

            self.loop.call_later(0.001, check)

        logger, unlink = logging.getLogger("raykernels"), Path.unlink
        patches = [
            mock.patch("time.time", self.loop.time),
            mock.patch("time.monotonic", self.loop.time),
            mock.patch("uuid.uuid4", lambda: uuid.UUID(int=self.chance.getrandbits(128))),
            mock.patch.object(retry, "jitter", self.chance),
            mock.patch.object(router, "random", self.chance),
            mock.patch.object(paths, "private_dir", unless_broken(paths.private_dir)),
            mock.patch.object(Path, "unlink", unless_broken(unlink)),
            mock.patch.object(dialling, "CurveTransport", transport),
            mock.patch.multiple(spare, CurveTransport=transport, PrewarmedSlot=kernel.Slot, _store_warning=str),
            mock.patch.object(Slots, "_forget", forget_and_check),
            mock.patch.object(spare, "Host", lambda assignment, *_: kernel.Host(self, assignment)),
            mock.patch.multiple(exit_watcher, watch=lambda *_: None, release=lambda *_: None),
            mock.patch.object(traffic, "say", self.notices.append),
            mock.patch.multiple(logger, handlers=[self.log], propagate=False),
        ]
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.DEBUG)
            yield

    def note(self, text):
        logging.getLogger("raykernels").info("*** %s", text)

    def start_relay(self, seconds=0):
        async def make():
            relay = Relay(self)
            return relay, Dispatcher(relay).answer

        actor = Actor(self, "relay", None).start(make, seconds)
        actor.process.on_death.append(lambda: self.start_relay(self.chance.uniform(0.5, 1.5)))

    def start_controller(self, seconds=0):
        async def make():
            server = Server(Kernels(Backend(self), self.config, "build", self.store, Metrics(self)))
            await server.start()
            return server, server.answer

        actor = Actor(self, "controller", None).start(make, seconds)
        actor.process.on_death.append(lambda: self.start_controller(self.chance.uniform(0.5, 1.5)))

    @property
    def kernels(self):
        """The controller's state, or None while it starts."""
        server = self.actors["controller"].logic
        return server and server.kernels

    def free(self):
        free = dict(self.nodes)
        for group in self.groups.values():
            if group.node in free:
                free[group.node] = subtract(free[group.node], group.resources)
        return free

    def grant(self):
        """Place the groups that wait, as Ray would."""
        for group in [group for group in self.groups.values() if group.node is None]:
            for name, free in self.free().items():
                suits = name not in self.draining and matches(group.selector, {"name": name, "ray.io/node-id": name})
                if suits and covers(free, group.resources):
                    group.node = name
                    self.ray.at(self.loop.time() + 0.02, group.ready.set_result, None)
                    break

    def lose_node(self, name):
        del self.nodes[name]
        for actor in [actor for actor in self.actors.values() if actor.node == name]:
            actor.report = "It died because its node has died."
            actor.process.kill()

    async def until(self, condition, timeout, what):
        deadline, pause = self.loop.time() + timeout, 0.01
        while not (value := condition()):
            assert self.loop.time() < deadline, f"after {timeout}s: {what() if callable(what) else what}"
            await asyncio.sleep(pause := min(pause * 1.5, 2))
        return value
