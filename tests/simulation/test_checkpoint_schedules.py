"""Recovery, and the store of checkpoints, under faults."""

import asyncio
import errno
import re
from unittest import mock

import pytest
from simulated.client import ENDPOINT, Client
from simulated.scenario import NODES
from simulated.world import World
from test_faults import kill_controller, problems, simulated

from raykernels import InvalidRequest, QuotaExceeded, config
from raykernels.checkpoints import retention
from raykernels.client.discovery import relay
from raykernels.wire.checkpoints import ListCheckpoints
from raykernels.wire.slots import actor_of

DEATHS = ["crash", "lose the actor", "lose the node"]


def kill(world, client, death):
    process = world.kernel_processes[-1]
    if death == "crash":
        process.actor.at(world.loop.time(), process.exit, "its process was killed by SIGSEGV")
    elif death == "lose the actor":
        process.actor.kill()
    else:
        world.lose_node(client.bridge.info.node_id)


async def is_stored(world, client, count):
    def newest():
        catalog = world.kernels.checkpoints._catalogs.get(client.bridge.info.id)
        return catalog and catalog.entries and catalog.entries[0].checkpoint.execution_count

    await world.until(lambda: newest() == count, 120, "it is not stored")


def chunks(world, client):
    return list(world.store.folder.glob(f"checkpoints/{client.bridge.info.id}/*"))


def play(story, seed=0, **settings):
    async def begin(world):
        client = Client(world, "client")
        await asyncio.wait_for(client.do(story(world, client)), 3000)

    World(seed, NODES, **settings).run(begin)


@pytest.mark.parametrize("death", DEATHS)
def test_after_a_death_at_any_moment_a_notebook_has_exactly_the_boundary_that_it_is_told(death):
    async def story(world, client):
        await client.start("k", in_notebook=True)
        await client.execute()
        await is_stored(world, client, 1)
        cells = [client.send(0.05) for _ in range(4)]
        await asyncio.sleep(world.chance.uniform(0, 0.6))
        kill(world, client, death)
        await world.until(lambda: client.bridge.link.incarnation == 2, 60, "it is not revived")
        await asyncio.gather(*(cell.ended.wait() for cell in cells))
        last = await client.execute()
        [said] = last.notices
        count = int(re.search(r"as they were after cell (\d)", said)[1])
        assert last.variables == [*(f"client-{number}" for number in range(count)), last.name]
        assert len(world.runs) == len(set(world.runs))
        assert ("not in it" in said) >= (len(world.runs) > count + 1)

    for seed in range(12):
        play(story, seed)


@pytest.mark.parametrize("death", DEATHS)
def test_a_recovery_never_goes_back_to_before_a_restart(death):
    async def story(world, client):
        await client.start("k", in_notebook=True)
        await client.execute()
        await client.execute()
        await is_stored(world, client, 2)
        await client.bridge.restart()
        await client.execute()
        kill(world, client, death)
        await world.until(lambda: client.bridge.link.incarnation == 2, 60, "it is not revived")
        assert "client-0" not in (await client.execute()).variables

    for seed in range(12):
        play(story, seed)


@pytest.mark.parametrize("ending", [*DEATHS, "restart", None])
def test_a_warning_about_a_process_is_not_shown_in_the_next_one(ending):
    async def story(world, client):
        await client.start("k", in_notebook=True)
        await client.execute()
        await is_stored(world, client, 1)
        actor = world.actors[actor_of(client.bridge.link.actor)]
        clients = actor.logic.spares[client.bridge.link.actor].supervisor.clients
        actor.process.at(world.loop.time(), lambda: clients.notice("Nearly full.", of_process=True))
        actor.process.at(world.loop.time(), clients.notice, "News.")
        await world.until(lambda: len(client.bridge.traffic.unshown) == 2, 60, "the notices do not arrive")
        if ending == "restart":
            await client.bridge.restart()
        elif ending:
            kill(world, client, ending)
            await world.until(lambda: client.bridge.link.incarnation == 2, 60, "it is not revived")
        said = "".join((await client.execute()).notices)
        assert "News." in said and ("Nearly full." in said) == (ending is None)

    play(story)


def test_a_lost_nodes_checkpoints_do_not_stay_on_a_disk_that_other_nodes_reach():
    async def story(world, client):
        await client.start("k", in_notebook=True)
        await client.execute()
        await is_stored(world, client, 1)
        [copy] = world.folder.glob("scratch-*/.checkpoints/*")
        kill(world, client, "lose the node")
        await world.until(lambda: not copy.exists(), 60, "the copy is left")
        assert "client-0" in (await client.execute()).variables

    for seed in range(6):
        play(story, seed)


def test_a_close_that_does_not_reach_the_cluster_says_that_the_checkpoints_stay():
    async def story(world, client):
        await client.start("k")
        await client.execute()
        await is_stored(world, client, 1)
        world.start_relay = lambda seconds: None
        world.actors["relay"].process.kill()
        await client.close()
        assert chunks(world, client) and "checkpoints may be kept" in world.notices[-1]

    play(story)


def test_a_kernel_that_dies_again_just_after_its_recovery_is_left_to_jupyter():
    async def story(world, client):
        await client.start("k", in_notebook=True)
        client.bridge.on_death = (left := asyncio.Event()).set
        await client.execute()
        await is_stored(world, client, 1)
        kill(world, client, "crash")
        await world.until(lambda: client.bridge.link.incarnation == 2, 60, "it is not revived")
        await client.bridge.until_ready()
        assert not left.is_set()
        kill(world, client, "crash")
        await left.wait()

    play(story)


@simulated
async def test_a_kernel_that_is_revived_on_another_node_has_its_last_checkpoint(world, client):
    await is_stored(world, client, 1)
    world.disk_error = errno.ENOSPC
    await client.execute()
    await world.until(lambda: "only on its node" in str(world.notices), 30, "it is not told")
    while (await client.checkpoints())[0].execution_count < 2:  # The notice may be about the first.
        await asyncio.sleep(0.1)
    kill(world, client, "crash")
    await world.until(lambda: client.bridge.error, 30, "it has not died")
    await asyncio.sleep(5)
    world.disk_error = None
    await client.resize({"CPU": 1}, {"name": "b" if client.bridge.info.node_id == "a" else "a"})
    await client.restore()
    assert (await client.execute()).variables == ["client-0", "client-1", "client-2"]


@simulated
async def test_a_store_that_is_full_harms_no_kernel_is_reported_once_and_catches_up(world, client):
    await is_stored(world, client, 1)
    world.disk_error = errno.ENOSPC
    for _ in range(5):
        assert (await client.execute()).ok
        await asyncio.sleep(5)
    assert sum("only on its node" in notice for notice in world.notices) == 1
    assert "ENOSPC" in await problems(world)
    world.disk_error = None
    await is_stored(world, client, 6)


@simulated
async def test_automatic_checkpoints_leave_room_in_state_dir_and_a_hibernation_may_use_it(world, client):
    await is_stored(world, client, 1)
    stock = retention.room_on_disk
    with mock.patch.object(retention, "room_on_disk", lambda at: 0 if at.name == "checkpoints" else stock(at)):
        await client.execute()
        await world.until(lambda: "state_dir has room for 0" in str(world.notices), 30, "it is not told")
        await client.hibernate()
        await is_stored(world, client, 2)


@simulated
async def test_a_stated_number_is_kept_and_the_other_chunks_are_collected(world, client):
    for count in range(2, 10):
        await client.execute()
        await is_stored(world, client, count)
    await asyncio.sleep(5)
    assert [one.execution_count for one in await client.checkpoints()] == [9, 8, 7, 6, 5]
    assert len(chunks(world, client)) == 2 * 5
    assert len(list(world.folder.glob("scratch-*/.checkpoints/*/*-*[0-9]"))) == 2 * 5


@simulated
async def test_a_store_that_was_emptied_is_filled_again_by_the_next_checkpoint(world, client):
    await is_stored(world, client, 1)
    for file in chunks(world, client):
        file.unlink()
    await client.checkpoint()
    kill(world, client, "lose the node")
    await world.until(lambda: client.bridge.error, 30, "it has not died")
    await client.restore()
    assert (await client.execute()).variables == ["client-0", "client-1"]


@simulated
async def test_a_name_belongs_to_its_last_checkpoint_and_outlives_the_kernel_and_the_controller(world, client):
    await client.checkpoint("prepared")
    other = Client(world, "other")
    await other.do(other.start("other", restore="prepared"))
    await other.do(other.execute())
    await other.do(other.checkpoint("prepared"))
    await other.do(other.close())
    await client.close()
    await kill_controller(world)
    assert [one.execution_count for one in await relay.call(ENDPOINT, ListCheckpoints("n"))] == [2]
    assert not chunks(world, client)
    third = Client(world, "third")
    await third.do(third.start("third", restore="prepared"))
    assert (await third.do(third.execute())).variables == ["client-0", "other-0", "third-0"]


@simulated
async def test_a_checkpoint_that_is_not_there_is_refused_and_the_kernel_goes_on(world, client):
    with pytest.raises(InvalidRequest, match="no checkpoint 'absent'"):
        await client.restore("absent")
    assert (await client.execute()).variables == ["client-0", "client-1"]


def test_checkpoints_expire_and_those_of_a_dead_kernel_first():
    async def story(world, client):
        await client.start("k")
        await client.execute()
        await client.checkpoint("named")
        await client.execute()
        await is_stored(world, client, 2)
        kill(world, client, "lose the actor")
        await asyncio.sleep(50)
        assert (await client.checkpoints())[0].execution_count == 2
        await asyncio.sleep(130)
        assert [one.name for one in await client.checkpoints()] == ["named"]
        await asyncio.sleep(200)
        assert not chunks(world, client)
        with pytest.raises(InvalidRequest, match="has no checkpoint"):
            await client.restore()

    play(story, checkpoints=config.Checkpoints(keep_dead=100, keep_named=300))


def test_the_quota_costs_old_automatic_checkpoints_first_and_then_refuses():
    async def story(world, client):
        await client.start("k")
        for count in range(1, 5):
            await client.execute()
            await is_stored(world, client, count)
        await asyncio.sleep(5)
        assert 0 < sum(file.stat().st_size for file in chunks(world, client)) <= 300
        await client.checkpoint("first")
        await client.execute()
        await client.checkpoint("second")
        await client.execute()
        with pytest.raises(QuotaExceeded, match="may store 300"):
            await client.checkpoint("third")
        assert (await client.execute()).ok

    play(story, checkpoints=config.Checkpoints(quota=300))
