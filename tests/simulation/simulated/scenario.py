"""One schedule: two operations on a kernel at nearly the same time, and one fault at one await. Then the checks."""

import asyncio
import errno
import itertools
from collections import Counter

from raykernels import RayKernelsError
from raykernels.policy.lifecycle import BridgePhase
from raykernels.wire.session import Channel
from raykernels.wire.slots import actor_of

from .client import Client
from .world import World

OPERATIONS = ("start", "close", "restart", "interrupt", "execute", "resize", "hibernate", "wake", "attach")
OPERATIONS += ("checkpoint", "restore")
PAIRS = list(itertools.product(OPERATIONS, OPERATIONS, (1, 2)))
"""The first operation, the second, and how many clients they come from."""
HARMLESS = ("cut a client", "cut an actor", "kill the controller", "kill the relay", "stall", "full disk", "read-only")
"""These faults must cost a kernel none of its variables."""
FAULTS = (*HARMLESS, "kill an actor", "crash a kernel", "lose a node")
NODES = {"a": {"CPU": 2}, "b": {"CPU": 2, "GPU": 1}}
HANG = 200


class Scenario:
    """The seed decides all but what is given: `step` is the await at which the fault comes, counted from zero."""

    def __init__(self, seed, *, step=None, fault=None):
        self.first, self.second, self.client_count = PAIRS[seed % len(PAIRS)]
        self.world = World(seed, NODES, shared_actor=seed % 3 == 2)
        chance = self.chance = self.world.chance
        self.fault, self.step = chance.choice(FAULTS), int(chance.expovariate(1 / 80))
        self.fault, self.step = fault or self.fault, self.step if step is None else step
        self.steps, self.state = 0, "new"
        self.clients, self.late_cells = [], []

    def run(self):
        self.world.run(lambda world: self._play())
        return self

    def _client(self):
        self.clients.append(Client(self.world, f"client{len(self.clients)}"))
        return self.clients[-1]

    async def _play(self):
        world, chance, pair = self.world, self.chance, (self.first, self.second)
        world.start_takes = chance.choice([0.03, 0.03, 0.5])
        owner = other = self._client()
        if self.first != "start":
            await owner.do(owner.start("k"))
            await owner.do(owner.execute())
            if self.client_count == 2:
                other = self._client()
                await other.do(other.attach("k"))
            await self._bring_into("hibernated" if "wake" in pair else None, owner)
        actors = (owner, other) if self.first == "start" or chance.random() < 0.5 else (other, owner)
        world.note(f"{pair} from {self.client_count} clients, with {self.fault!r} at step {self.step}")
        world.loop.on_step = self._on_step
        first = actors[0].do(self._operate(self.first, actors[0], first=True))
        await asyncio.sleep(chance.choice([0, 0.002, 0.01, 0.05, 0.2]) * chance.random())
        client = self._client() if self.first == "start" and self.client_count == 2 else actors[1]
        second = client.do(self._operate(self.second, client))
        done, _ = await asyncio.wait([first, second], timeout=HANG)
        world.loop.on_step = None
        assert first in done, f"{self.first} hangs"
        assert second in done, f"{self.second} hangs"
        await self._check(owner, first.result(), second.result())

    async def _bring_into(self, state, owner):
        state = state or self.chance.choice(["idle", "idle", "busy", "busy", "parked", "hibernated", "dead"])
        self.state = state
        if state == "busy":
            owner.do(owner.execute(self.chance.choice([0.05, 1])))
            await asyncio.sleep(0.01)
        elif state == "parked":
            actor = self.world.actors[actor_of(owner.bridge.link.actor)]
            supervisor = actor.logic.spares[owner.bridge.link.actor].supervisor
            await self.world.until(lambda: supervisor.idle_since, 5, "it is still busy")
            await actor.process.spawn(supervisor.park("CPU", cause="the test says so"))
        elif state == "hibernated":
            await owner.do(owner.hibernate())
        elif state == "dead":
            self._crash(self.world.kernel_processes[-1])
            await asyncio.sleep(self.chance.choice([0, 0.5]))

    async def _operate(self, operation, client, *, first=False):
        """Returns whether it succeeded. Any error but one of raykernels' own is a failure of the test."""
        self.world.note(f"{operation} begins")
        try:
            if client.bridge is None and operation not in ("start", "attach"):
                await client.attach("k")
            await self._perform(operation, client, first)
        except RayKernelsError as error:
            self.world.note(f"{operation} raised {error!r}")
            return False
        self.world.note(f"{operation} returned")
        return True

    async def _perform(self, operation, client, first):
        chance = self.chance
        if operation == "start" and first:
            await client.start("k")
        elif operation in ("start", "attach"):
            new = self._client()
            start = operation == "start"
            await new.do(new.start(chance.choice(["k", "j"]), {"CPU": 2}) if start else new.attach("k"))
            await new.do(new.execute())
        elif operation == "restart":
            restarting = client.bridge.begin_restart()
            following = client.send()
            await client.bridge.restart()
            assert restarting.done()
            self.late_cells.append(following)
        elif operation == "execute":
            client.send(chance.choice([0.01, 0.3]))
            await client.execute()
        elif operation == "resize":
            resources = chance.choice([{"CPU": 0.5}, {"CPU": 2}, {"GPU": 1}, {"GPU": 1}])
            if chance.random() < 0.5:
                await client.resize(resources)
            else:
                client.send(resize=resources)
                await client.execute()
        elif operation == "wake":
            await client.bridge.until_ready()
        else:
            await getattr(client, operation)()

    def _crash(self, process):
        process.actor.at(self.world.loop.time(), process.exit, "its process was killed by SIGSEGV")

    def _on_step(self, process):
        if process.name != "test":
            self.steps += 1
            if self.steps == self.step + 1:
                self._inject()

    @property
    def injected(self):
        return self.steps > self.step

    def _inject(self):
        world, chance, fault = self.world, self.chance, self.fault
        world.note(f"fault: {fault}")
        claimed = [
            a for a in world.actors.values() if any(s.supervisor for s in getattr(a.logic, "spares", {}).values())
        ]
        actors = claimed or [actor for name, actor in world.actors.items() if name.startswith("kernel")]
        if fault.startswith("cut"):
            prefix = "client" if fault == "cut a client" else "kernel"
            for transport in [t for t in world.transports if t.process.name.startswith(prefix)]:
                transport.cut()
        elif fault.startswith("kill the"):
            world.actors[fault.split()[-1]].process.kill()
        elif fault == "stall":
            process = chance.choice([world.actors["controller"], world.actors["relay"], *actors, *self.clients]).process
            process.stopped = True
            world.ray.at(world.loop.time() + chance.uniform(0.1, 6), process.resume)
        elif fault in ("full disk", "read-only"):
            world.disk_error = errno.ENOSPC if fault == "full disk" else errno.EROFS
            world.ray.at(world.loop.time() + 3, setattr, world, "disk_error", None)
            if chance.random() < 0.5:
                world.ray.at(world.loop.time() + 3 * chance.random(), lambda: world.actors["controller"].process.kill())
        elif fault == "kill an actor" and actors:
            chance.choice(actors).process.kill()
        elif fault == "crash a kernel" and (living := [p for p in world.kernel_processes if p.alive]):
            self._crash(chance.choice(living))
        elif fault == "lose a node":
            world.lose_node(chance.choice(list(world.nodes)))

    async def _check(self, owner, *succeeded):
        world, pair = self.world, (self.first, self.second)
        cells = [cell for client in self.clients for cell in client.cells]
        await world.until(
            lambda: all(cell.ended.is_set() for cell in cells),
            HANG,
            lambda: f"no reply to {[cell.name for cell in cells if not cell.ended.is_set()]}",
        )
        await world.until(lambda: not world.disk_error, 10, "the disk is still broken")
        closed = any(operation == "close" and ok for operation, ok in zip(pair, succeeded, strict=True))
        harmless = not self.injected or self.fault in HARMLESS
        if (
            closed
            and (self.client_count == 1 or {"restart", "restore"}.isdisjoint(pair))
            and owner.bridge.phase != BridgePhase.NEW
        ):
            kernel = owner.bridge.info.id
            await world.until(
                lambda: not any(process.alive and process.kernel == kernel for process in world.kernel_processes),
                1 if harmless else 60,
                "the kernel runs although it was closed",
            )
        revived = any(operation == "restart" and ok for operation, ok in zip(pair, succeeded, strict=True))
        if harmless and "close" not in pair and (self.state != "dead" or revived) and not self._name_was_taken(owner):
            await self._check_variables(owner, cells)
        await self._close_all()
        for cell in cells:
            assert len(cell.replies) <= 1, f"{cell.name} got two replies"
            assert not cell.ok or cell.name in world.runs, f"{cell.name} got a reply without running"
        twice = [name for name, count in Counter(world.runs).items() if count > 1]
        assert not twice, f"{twice} ran twice"

    def _name_was_taken(self, owner):
        return "is in use" in str(owner.bridge.error)

    async def _check_variables(self, owner, cells):
        """The kernel still runs cells, and remembers each that it should."""
        pair = (self.first, self.second)
        links = [client.bridge.link for client in self.clients if client.bridge and not client.bridge.error]
        if "interrupt" in pair:  # one that is still on its way would hit the last cell
            await owner.do(owner.bridge.until_ready())
            await self.world.until(
                lambda: not any(link.unacknowledged(Channel.CONTROL) for link in links), HANG, "unsent"
            )
        last = await asyncio.wait_for(owner.do(owner.execute()), HANG)
        assert last.ok, f"the kernel no longer runs cells: {last.error or last.replies}"
        kernel = owner.bridge.info.id
        ours = [
            cell
            for client in self.clients
            if client.bridge and client.bridge.info.id == kernel
            for cell in client.cells
        ]
        if "restore" in pair:
            assert last.variables[-1] == last.name
            assert set(last.variables) <= set(self.world.runs), "it has the variables of a cell that never ran"
            if "restart" not in pair and self.first != "start":
                assert "client0-0" in last.variables, "it went back to before its first checkpoint"
        elif "restart" not in pair:
            lost = [cell.name for cell in ours if cell.ok and cell.name not in last.variables]
            assert not lost, f"the variables of {lost} are lost"
            if "interrupt" not in pair and not {"full disk", "read-only"} & {self.fault}:
                failed = [(cell.name, cell.error or cell.replies) for cell in ours if not cell.ok]
                assert not failed, f"cells failed for no reason: {failed}"
        elif pair.count("restart") == 1 and "interrupt" not in pair:
            for cell in self.late_cells:
                assert cell.ok, f"{cell.name} followed a restart, and failed: {cell.error or cell.replies}"
                assert cell.name in last.variables, f"{cell.name} followed a restart, and ran in the old process"
                assert self.first == "start" or "client0-0" not in last.variables, "the restart kept the variables"

    async def _close_all(self):
        world = self.world
        for client in self.clients:
            if client.bridge:
                await asyncio.wait_for(client.do(client.close()), HANG)
        await world.until(lambda: not leftovers(world, self.clients), HANG, lambda: leftovers(world, self.clients))


def leftovers(world, clients):
    """Whatever is still held, although every kernel has been closed."""
    kernels = world.kernels
    if kernels is None:
        return {"controller": "starting"}
    spares = {spare.host.actor.name for node in kernels.pool._nodes.values() for spare in node.spares}
    found = {
        "groups": list(world.groups),
        "processes": [process.ready.pid for process in world.kernel_processes if process.alive],
        "actors": [name for name in world.actors if name.startswith("kernel") and name not in spares],
        "records": list(kernels.registry.living),
        "quota": kernels.registry._charged,
        "capacity": [node.held for node in kernels.placer.capacity.nodes.values() if node.held],
        "running": {name: count for name, count in kernels.placer.queue.running.items() if count},
        "queue": list(kernels.placer._waiters),
        "files": [file.name for folder in ("snapshots", "uploads") for file in world.store.folder.glob(f"{folder}/*")],
        "checkpoints": [each.kernel for each in kernels.checkpoints._catalogs.values() if each.entries],
        "client tasks": [task for client in clients for task in client.process.tasks if not task.done()],
        "connections": [each.process.name for each in world.transports if each.process.name.startswith("client")],
    }
    if any("could not be deleted yet" in notice for notice in world.notices):
        # While nothing can be written, a new controller cannot learn that a dead kernel had been closed.
        found["checkpoints"] = [each for each in found["checkpoints"] if kernels.entries[each].record.is_closed]
    return {name: value for name, value in found.items() if value}


def run(seed, **options):
    return Scenario(seed, **options).run()
