"""The controller's decisions, one at a time. `tests/simulation` drives the controller itself."""

import itertools
import sys

import pytest

from raykernels import Infeasible
from raykernels.config import Config, Quota
from raykernels.model import KernelInfo, Request, State, Usage
from raykernels.policy import admission, capacity, idle, queue
from raykernels.policy.capacity import Capacity, Node
from raykernels.policy.queue import FairQueue, Ticket
from raykernels.policy.registry import Record, Registry


def info(name, state=State.idle, **fields):
    return KernelInfo(id=name, name=name, namespace=fields.pop("namespace", "n"), state=state, **fields)


def test_the_cost_of_a_decision_does_not_grow_with_the_kernels():
    """10,000 kernels on 500 nodes, with a queue behind them. The cost is counted in calls, not timed."""

    def calls_per_event(count):
        registry, nodes, waiting, want = Registry(), Capacity(), FairQueue(), {"CPU": 8 * 500 / count}
        nodes.observe(Node(str(number), {"CPU": 8}) for number in range(500))

        def admit(name):
            namespace = f"user{int(name) % 5}"
            request = Request(namespace=namespace, resources=want)
            registry.add(Record(request=request, info=info(name, namespace=namespace)), Quota())
            return Ticket(name, namespace, want, {}, 0)

        for number in range(count):
            nodes.account(str(number % 500), admit(str(number)).kernel, want, 0)
        for number in range(count, count + count // 2):
            waiting.add(admit(str(number)))
        calls = itertools.count()
        sys.setprofile(lambda *_: next(calls))
        try:
            registry.mark_dead(registry.records["7"], "done", 1)
            nodes.account("7", "7", None, 1)
            waiting.add(admit(str(2 * count)))
            [ticket] = fronts = waiting.fronts(1)
            chosen = capacity.best_free(queue.open_to(ticket, fronts, nodes.nodes.values(), 1), "new", want, {}, 1)
            waiting.remove(ticket)
        finally:
            sys.setprofile(None)
        assert chosen.id == "7"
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
