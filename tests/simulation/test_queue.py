"""Many requests for a cluster that is too small for them."""

import asyncio
import contextlib
from collections import Counter
from unittest import mock

import pytest
from simulated.client import Client
from simulated.scenario import leftovers
from simulated.world import Backend, World

from raykernels import QuotaExceeded
from raykernels.cluster.controller.placer import GROUP_PREFIX
from raykernels.config import Amounts, Pool, Quota, Seconds
from raykernels.policy.admission import covers
from raykernels.policy.queue import OVERDUE_AFTER

GIB = 2**30
SHAPES = [{"CPU": 1}, {"CPU": 0.5}, {"CPU": 2, "memory": 4 * GIB}, {"CPU": 1, "GPU": 1}, {"CPU": 8}]


def cluster(seed, count, **settings):
    nodes = {str(n): {"CPU": 8, "memory": 16 * GIB, **({} if n % 2 else {"GPU": 2})} for n in range(count)}
    world = World(seed, nodes, park_after=Seconds(0), **settings)
    world.start_takes = 0.001  # these tests time the queue
    return world


def arrive(world, clients, want, lasts, namespace):
    """A task that starts a kernel, keeps it for a while and closes it. Its result is how long the start took."""

    async def visit():
        began = world.loop.time()
        try:
            await client.start(client.name, want, namespace=namespace, timeout=3600)
            waited = world.loop.time() - began
            await asyncio.sleep(lasts)
            return waited
        finally:
            await client.close()

    clients.append(client := Client(world, f"client{len(clients)}"))
    return client.do(visit())


@pytest.mark.parametrize("seed", range(3))
def test_never_over_quota_or_capacity_and_nothing_leaks(seed):
    async def story(world):
        clients, visits, chance = [], [], world.chance
        for _ in range(100):
            await asyncio.sleep(chance.expovariate(1 / 0.2))
            visits.append(
                arrive(world, clients, chance.choice(SHAPES), chance.uniform(0, 6), f"u{chance.randrange(5)}")
            )
            used = Counter()
            for (namespace, _), record in world.kernels.registry.living.items():
                used.update({(namespace, name): n for name, n in {**record.request.resources, "kernels": 1}.items()})
            assert all(n <= {"kernels": 4, **quota.resources}.get(name, n) for (_, name), n in used.items())
            for node in world.kernels.placer.capacity.nodes.values():
                assert covers(node.resources, sum(map(Counter, node.held.values()), Counter()))
        outcomes = Counter(map(type, await asyncio.gather(*visits, return_exceptions=True)))
        assert outcomes.keys() == {float, QuotaExceeded}
        assert outcomes[QuotaExceeded] > 6
        await world.until(lambda: not leftovers(world, clients), 60, lambda: leftovers(world, clients))
        await asyncio.gather(*(arrive(world, clients, {"CPU": 3}, 1, "u0") for _ in range(4)))

    quota = Quota(kernels=4, resources=Amounts({"CPU": 12, "GPU": 2}))
    cluster(seed, 3, quotas={"default": quota}).run(story)


@pytest.mark.parametrize("seed", range(2))
def test_a_large_request_is_not_starved_by_small_ones(seed):
    async def story(world):
        clients, large = [], None
        for second in range(200):
            arrive(world, clients, {"CPU": 1}, world.chance.uniform(4, 10), "many")
            large = arrive(world, clients, {"CPU": 8}, 1, "one") if second == 10 else large
            await asyncio.sleep(1)
            with contextlib.suppress(AttributeError, asyncio.InvalidStateError):
                return large.result()

    assert cluster(seed, 1).run(story) <= OVERDUE_AFTER + 11


def test_the_namespace_that_runs_fewest_goes_first():
    async def story(world):
        clients, greedy = [], []
        for number in range(6):
            greedy.append(arrive(world, clients, {"CPU": 4}, 5 + number, "greedy"))
            await asyncio.sleep(0.3)
        modest = arrive(world, clients, {"CPU": 4}, 5, "modest")
        assert await modest + 4 * 0.3 < await greedy[2]

    cluster(0, 1).run(story)


@pytest.mark.parametrize("growth", [[], None], ids=["fixed", "autoscaling"])
def test_waiting_groups_are_not_made_again_and_again_while_a_kernel_awaits_its_actor(growth):
    async def story(world):
        clients, visits = [], []
        for _ in range(4):
            visits.append(arrive(world, clients, {"CPU": 8}, 1, "n"))
            await asyncio.sleep(0.5)
        await asyncio.sleep(5)
        assert len([call for call in create.mock_calls if call.args[1].startswith(GROUP_PREFIX)]) <= 3
        if growth is None:
            assert len([group for group in world.groups.values() if group.node is None]) == 2
        waits = await asyncio.gather(*visits)
        assert waits == sorted(waits)

    world = cluster(0, 1, pool=Pool(spares=0))
    world.actor_takes, world.growth = 8, growth
    with mock.patch.object(Backend, "create_group", autospec=True, side_effect=Backend.create_group) as create:
        world.run(story)
