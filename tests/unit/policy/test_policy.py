"""The controller's decisions, driven through a simulated cluster."""

import heapq
import itertools
import random
import sys
from collections import Counter

import pytest

from raykernels import Infeasible, QuotaExceeded
from raykernels.config import Amounts, Config, Quota
from raykernels.model import KernelInfo, Request, State, Usage
from raykernels.policy import admission, capacity, idle, queue
from raykernels.policy.capacity import Capacity, Node
from raykernels.policy.queue import PATIENCE, FairQueue, Ticket
from raykernels.policy.registry import Record, Registry

SHAPES = [{"CPU": 1}, {"CPU": 0.5}, {"CPU": 2, "memory": 4}, {"CPU": 1, "GPU": 1}, {"CPU": 8}]


def info(name, state=State.idle, **fields):
    return KernelInfo(id=name, name=name, namespace=fields.pop("namespace", "n"), state=state, **fields)


class World:
    """Does what the controller does with the policy's answers, with a clock of its own."""

    def __init__(self, seed, nodes, quota):
        self.chance, self.quota, self.now = random.Random(seed), quota, 0.0
        self.registry, self.capacity, self.queue = Registry(), Capacity(), FairQueue()
        self.capacity.observe(Node(str(n), {"CPU": 8, "memory": 16, "GPU": 2 * (n % 2 == 0)}) for n in range(nodes))
        for node in self.capacity.nodes.values():
            node.free = node.unheld
        self.endings, self.lasts, self.waits, self.count, self.refused = [], {}, {}, 0, 0

    def admit(self, want, lasts, namespace):
        name, self.count = str(self.count), self.count + 1
        record = Record(request=Request(namespace=namespace, resources=want), info=info(name, namespace=namespace))
        self.registry.add(record, self.quota)
        self.queue.add(Ticket(name, namespace, want, {}, self.now))
        self.lasts[name] = lasts
        return name

    def arrive(self, want, lasts, namespace):
        try:
            return self.admit(want, lasts, namespace)
        except QuotaExceeded:
            self.refused += 1
        finally:
            self.serve()

    def hold(self, node, kernel, resources):
        self.capacity.hold(node.id, kernel, resources, self.now)
        node.free = node.unheld

    def seat(self, ticket, node):
        self.queue.remove(ticket)
        self.queue.running[ticket.namespace] += 1
        self.hold(node, ticket.kernel, ticket.want)
        self.waits[ticket.kernel] = self.now - ticket.arrived
        heapq.heappush(self.endings, (self.now + self.lasts[ticket.kernel], ticket.kernel, node.id))

    def serve(self):
        for ticket in (fronts := self.queue.fronts(self.now)):
            nodes = queue.open_to(ticket, fronts, self.capacity.nodes.values(), self.now)
            if node := capacity.best_free(nodes, ticket.kernel, ticket.want, {}, self.now):
                self.seat(ticket, node)
                return self.serve()

    def run_until(self, time):
        while self.endings and self.endings[0][0] <= time:
            self.now, kernel, node_id = heapq.heappop(self.endings)
            record = self.registry.records[kernel]
            self.queue.running[record.info.namespace] -= 1
            self.hold(self.capacity.nodes[node_id], kernel, None)
            self.registry.mark_dead(record, "done", self.now)
            self.serve()
        self.now = time

    def step(self, gap, lasts):
        self.run_until(self.now + self.chance.expovariate(1 / gap))
        self.arrive(self.chance.choice(SHAPES), self.chance.uniform(0, lasts), f"user{self.chance.randrange(5)}")


@pytest.mark.parametrize("seed", range(20))
def test_never_over_quota_or_capacity_and_nothing_leaks(seed):
    world = World(seed, nodes=3, quota=Quota(kernels=4, resources=Amounts({"CPU": 12, "GPU": 2})))
    for _ in range(300):
        world.step(gap=3, lasts=100)
        used = Counter()
        for (namespace, _), record in world.registry.living.items():
            used.update(
                {(namespace, name): amount for name, amount in {**record.request.resources, "kernels": 1}.items()}
            )
        assert all(
            amount <= {"kernels": 4, "CPU": 12, "GPU": 2, "memory": 99}[name] for (_, name), amount in used.items()
        )
        for node in world.capacity.nodes.values():
            assert admission.covers(node.resources, sum(map(Counter, node.held.values()), Counter()))
    world.run_until(10**9)
    assert world.refused > 20 and len(world.waits) == 300 - world.refused
    assert not world.registry.living and not world.queue.fronts(world.now)
    assert all(node.unheld == node.resources and not node.held for node in world.capacity.nodes.values())
    for _ in range(4):
        world.arrive({"CPU": 3}, 1, "user0")
    assert len(world.registry.living) == 4


@pytest.mark.parametrize("seed", range(10))
def test_a_large_request_is_not_starved_by_small_ones(seed):
    world = World(seed, nodes=1, quota=Quota())
    for second in range(1000):
        world.run_until(second)
        world.arrive({"CPU": 1}, world.chance.uniform(4, 10), "many")
        if second == 20:
            large = world.arrive({"CPU": 8}, 1, "one")
    assert world.waits[large] <= PATIENCE + 11


def test_the_namespace_that_runs_fewest_goes_first():
    world = World(0, nodes=1, quota=Quota())
    greedy = [world.arrive({"CPU": 4}, 5 + number, "greedy") for number in range(6)]
    modest = world.arrive({"CPU": 4}, 5, "modest")
    world.run_until(100)
    assert world.waits[modest] < world.waits[greedy[2]]


def test_the_cost_of_an_event_does_not_grow_with_the_kernels():
    """10,000 kernels on 500 nodes, with a queue behind them. The cost is counted in calls, not timed."""

    def calls_per_event(count):
        world, calls, share = World(0, nodes=500, quota=Quota()), itertools.count(), 8 * 500 / count
        for number, node in zip(range(count), itertools.cycle(world.capacity.nodes.values())):
            world.admit({"CPU": share}, 1 + number, f"user{number % 5}")
            world.seat(world.queue.fronts(0)[0], node)
        for number in range(count // 2):
            world.admit({"CPU": share}, 10**6, f"user{number % 5}")
        sys.setprofile(lambda *_: next(calls))
        try:
            for second in range(1, 6):
                world.run_until(second)
                world.arrive({"CPU": share}, 10**6, "user0")
        finally:
            sys.setprofile(None)
        assert len(world.waits) == count + 5
        return next(calls)

    assert calls_per_event(10_000) < 1.1 * calls_per_event(1000)


def test_a_request_that_the_autoscaler_could_serve_is_feasible():
    request, small = Request(namespace="n", resources={"GPU": 1, "memory": 2**30}), [Node("head", {"CPU": 1})]
    admission.check_feasible(request, small, None)
    admission.check_feasible(request, small, [Node("type", {"CPU": 4, "GPU": 1})])
    with pytest.raises(Infeasible, match="autoscaler"):
        admission.check_feasible(request, small, [Node("type", {"CPU": 4})])


def test_only_the_longest_idle_kernels_park_and_only_if_that_is_enough():
    node = Node("n", {"CPU": 4}, held={name: {"CPU": 1} for name in ("old", "new", "fresh", "busy")})
    kernels = [
        info("new", idle_since=90),
        info("old", idle_since=1),
        info("fresh", idle_since=100),
        info("busy", State.busy),
    ]
    assert [[kernel.id for kernel in capacity.to_park(node, cpus, kernels, 100)] for cpus in (1, 2, 3)] == [
        ["old"],
        ["old", "new"],
        [],
    ]


def test_the_kernel_furthest_over_its_reservation_goes():
    big = info("big", usage=Usage(0, 9 * 2**30), resources={"memory": 10 * 2**30})
    assert capacity.furthest_over([big, info("over", usage=Usage(0, 2**30))], 2**34).id == "over"
    assert capacity.furthest_over([big, info("tiny", usage=Usage(0, 2**25))], 2**34) is None


def test_idle_steps():
    def due(seconds, **request):
        return [
            step.name for step in idle.due(seconds, {"CPU": 1, "GPU": 1}, Request(namespace="n", **request), Config())
        ]

    assert [due(59), due(60), due(7200)] == [[], ["PARK"], ["PARK", "PARK_GPUS", "HIBERNATE"]]
    assert due(10**6, idle_timeout=0) == ["PARK", "PARK_GPUS"] and due(10**6, isolation="node") == []
