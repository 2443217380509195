"""What a node does when many kernels start on it together."""

import asyncio

import pytest
from simulated.client import Client
from simulated.world import World

from raykernels.config import Pool, Seconds


async def start_together(world, count):
    clients = [Client(world, f"client{len(world.kernel_processes)}-{number}") for number in range(count)]
    await asyncio.gather(*(client.start(client.name, {"CPU": 0.1}) for client in clients))
    return clients


@pytest.mark.parametrize(("most", "kept"), [(32, 6), (4, 4), (0, 1)])
def test_it_keeps_spares_for_another_such_burst_until_they_have_lingered(most, kept):
    async def story(world):
        await start_together(world, 6)
        await asyncio.sleep(60)
        assert world.kernels.pool.spare_counts() == {"a": kept}
        await world.until(lambda: world.kernels.pool.spare_counts() == {"a": 1}, 120, "they are kept for ever")

    World(0, {"a": {"CPU": 4}}, pool=Pool(spares=1, burst=most, linger=Seconds(100))).run(story)


def test_each_kernel_learns_how_many_came_just_before_it_and_are_still_there():
    async def story(world):
        def neighbours(clients):
            slots = [slot for actor in world.actors.values() for slot in getattr(actor.logic, "spares", {}).values()]
            known = {slot.supervisor.id: slot.supervisor.assignment for slot in slots if slot.supervisor}
            return sorted(known[client.bridge.info.id].new_neighbours for client in clients)

        clients = await start_together(world, 5)
        assert neighbours(clients) == [0, 1, 2, 3, 4]
        await asyncio.gather(*(client.close() for client in clients[:3]))
        await asyncio.sleep(5)
        assert neighbours(await start_together(world, 1)) == [2]
        await asyncio.sleep(31)
        assert neighbours(await start_together(world, 1)) == [0]

    World(0, {"a": {"CPU": 4}}).run(story)
