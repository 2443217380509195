"""Particular races and failures, each with what its user should get."""

import asyncio
import errno
import functools
import inspect
import shutil
from unittest import mock

import pytest
from simulated.client import ENDPOINT, Client
from simulated.scenario import NODES, leftovers
from simulated.world import World

from raykernels import InvalidRequest, KernelDied, RayKernelsError, StartTimeout, State
from raykernels.checkpoints.chunks import name_of
from raykernels.client.bridge.link import Link
from raykernels.client.discovery import relay
from raykernels.cluster.controller.pool import Pool
from raykernels.wire import ops
from raykernels.wire.session import Channel


def simulated(story):
    """Run `story(world, client)` in the client's process, under a few seeds. Its kernel has run one cell."""

    async def play(world, options):
        async def begin():
            await client.start("k")
            await client.execute()
            await story(world, client, **options)

        client = Client(world, "client")
        await asyncio.wait_for(client.do(begin()), 900)

    @functools.wraps(story)
    def test(**options):
        for seed in range(3):
            World(seed, NODES).run(lambda world: play(world, options))

    del test.__wrapped__
    names = story.__code__.co_varnames[2 : story.__code__.co_argcount]
    test.__signature__ = inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names])
    return test


async def kill_controller(world):
    world.actors["controller"].process.kill()
    await relay.call(ENDPOINT, ops.ListKernels())


async def problems(world):
    return str(await world.actors["controller"].process.spawn(world.kernels.check_state()) or "")


def stored_variables(world, client):
    """The stored chunk that holds the variables of a kernel that has run one cell."""
    return world.store.folder / "checkpoints" / client.bridge.info.id / name_of(b'["client-0"]')


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


async def take_the_gpu(world):
    other = Client(world, "other")
    await other.do(other.start("other", {"GPU": 1, "CPU": 0}))
    return other


@pytest.mark.parametrize("state", ["idle", "hibernated", "dead"])
@pytest.mark.parametrize("gap", [0, 0.001, 0.005, 0.03])
@simulated
async def test_close_just_after_restart_closes(world, client, state, gap):
    if state == "hibernated":
        await client.hibernate()
    elif state == "dead":
        await relay.call(ENDPOINT, ops.StopKernel(client.bridge.info.id, "somebody stopped it"))
    restarting = client.bridge.begin_restart()
    await asyncio.sleep(gap)
    await client.close()
    assert restarting.done()
    assert not world.kernels.registry.living
    with pytest.raises(KernelDied, match="was closed"):
        await client.bridge.restart()
    await world.until(lambda: leftovers(world, []).keys() <= {"connections"}, 5, lambda: leftovers(world, []))


@simulated
async def test_a_cell_after_a_restart_during_a_slow_start_runs_once_in_the_new_kernel(world, client):
    world.start_takes = 6
    slow = Client(world, "slow")
    slow.do(slow.start("slow"))
    await asyncio.sleep(0.5)
    slow.bridge.begin_restart()
    cell = await slow.execute()
    assert cell.ok
    assert (await slow.execute()).variables == ["slow-0", "slow-1"]
    assert world.runs.count(cell.name) == 1


@simulated
async def test_a_cell_behind_a_waiting_resize_says_why_and_an_interrupt_cancels_the_resize(world, client):
    other = await take_the_gpu(world)
    await client.execute(resize={"GPU": 1})
    cell = client.send(stop_on_error=True)
    await world.until(lambda: "has GPU=0 free" in "".join(cell.notices), 3, lambda: cell.notices)
    assert "Interrupt the cell to cancel the resize" in cell.notices[-1]
    await client.interrupt()
    await cell.ended.wait()
    assert cell.replies[0]["ename"] == "KeyboardInterrupt"
    assert (await client.execute(stop_on_error=True)).variables == ["client-0", "client-1", "client-3"]
    await other.do(other.close())
    await asyncio.sleep(5)
    assert (await client.bridge.describe()).resources == {"CPU": 1}


@simulated
async def test_a_cell_behind_a_waiting_resize_runs_at_the_new_size(world, client):
    other = await take_the_gpu(world)
    await client.execute(resize={"GPU": 1})
    cell = client.send()
    await asyncio.sleep(5)
    assert not cell.ended.is_set()
    await other.do(other.close())
    await cell.ended.wait()
    assert cell.variables == ["client-0", "client-1", "client-2"]
    assert (await client.bridge.describe()).resources == {"CPU": 1, "GPU": 1}


@simulated
async def test_a_resize_that_its_caller_gives_up_does_not_happen_later(world, client):
    other = await take_the_gpu(world)
    resizing = asyncio.ensure_future(client.resize({"GPU": 1}, timeout=600))
    await asyncio.sleep(2)
    resizing.cancel()
    await asyncio.sleep(2)
    await other.do(other.close())
    await asyncio.sleep(5)
    assert (await client.bridge.describe()).resources == {"CPU": 1}


@pytest.mark.parametrize("pause", [0, 5])
@simulated
async def test_the_cells_after_a_refused_resize_fail_once_with_the_reason(world, client, pause):
    world.disk_error = errno.ENOSPC
    await client.execute(resize={"GPU": 1})
    await asyncio.sleep(pause)
    cell = client.send(stop_on_error=True)
    await asyncio.sleep(0.1)
    await client.execute(stop_on_error=True)
    assert world.runs == ["client-0", "client-1"]
    assert cell.replies[0]["ename"] == "NotResized"
    assert "could not store" in cell.replies[0]["evalue"]
    assert (await client.execute(stop_on_error=True)).ok


@pytest.mark.parametrize("error", [errno.ENOSPC, errno.EROFS])
@simulated
async def test_a_kernel_whose_record_was_never_written_outlives_the_controller(world, client, error):
    world.disk_error = error
    late = Client(world, "late")
    await late.do(late.start("late"))
    await late.do(late.execute())
    await late.do(late.bridge.detach())
    assert errno.errorcode[error] in await problems(world)
    await kill_controller(world)
    assert (await late.do(late.execute())).variables == ["late-0", "late-1"]
    assert (await relay.call(ENDPOINT, ops.Find("n", "late"))).owner is None
    world.disk_error = None
    await world.until((world.store.folder / f"records/{late.bridge.info.id}.json").exists, 5, "it is not retried")
    await world.until(lambda: not world.kernels.records.check(world.kernels.registry.records, []), 5, "it lasts")


@simulated
async def test_a_read_only_state_dir_refuses_clearly_and_recovers(world, client):
    world.disk_error = errno.EROFS
    with pytest.raises(InvalidRequest, match=r"EROFS. Make its state_dir, .*, writable"):
        await client.hibernate()
    assert (await client.execute()).ok
    world.disk_error = None
    await client.hibernate()
    world.disk_error = errno.EROFS
    await kill_controller(world)
    assert "stays hibernated" in str((await client.execute()).error)
    world.disk_error = None
    assert (await client.execute()).variables == ["client-0", "client-1", "client-3"]


@pytest.mark.parametrize("hibernated", [False, True])
@simulated
async def test_a_truncated_record_is_named_and_costs_nothing(world, client, hibernated):
    if hibernated:
        await client.hibernate()
    await world.kernels.records.flush()
    truncate(file := world.store.folder / f"records/{client.bridge.info.id}.json")
    await kill_controller(world)
    assert f"{file.name} is damaged" in await problems(world)
    assert (await client.execute()).variables == ["client-0", "client-1"]


@simulated
async def test_a_kernel_with_both_records_damaged_says_so_and_its_snapshot_stays(world, client):
    await client.hibernate()
    for file in world.store.folder.glob("*/*.[jr][se][oc]*"):
        truncate(file)
    await kill_controller(world)
    await world.until(lambda: client.bridge.error, 10, "it is not told")
    assert "is damaged" in str(client.bridge.error)
    await asyncio.sleep(60)
    assert stored_variables(world, client).exists()


@pytest.mark.parametrize(("part", "told"), [("launch", "working folder"), ("link", "unread output")])
@simulated
async def test_a_truncated_part_of_a_snapshot_is_named_and_the_variables_are_kept(world, client, part, told):
    await client.hibernate()
    truncate(world.store.folder / f"snapshots/{client.bridge.info.id}.{part}")
    assert f".{part} has" in await problems(world)
    assert (await client.execute()).variables == ["client-0", "client-1"]
    assert sum(told in notice and "damaged" in notice for notice in world.notices) == 1


@simulated
async def test_truncated_variables_are_named_and_hold_nothing(world, client):
    await client.hibernate()
    shutil.rmtree(next(world.folder.glob("scratch-*/.checkpoints")))
    file = stored_variables(world, client)
    whole = file.read_bytes()
    truncate(file)
    assert f"damaged, in the folder {file.parent.name}" in str((await client.execute()).error)
    assert f"{file.name} has" in await problems(world)
    await world.until(lambda: not world.groups, 5, "it holds resources")
    file.write_bytes(whole)
    assert (await client.execute()).variables == ["client-0", "client-2"]


@simulated
async def test_a_bug_in_a_background_task_leaves_no_caller_waiting(world, client):
    class Broken(Link):
        async def _dial(self):
            raise ZeroDivisionError

    other = Client(world, "other")
    starting = other.do(other.start("other"))
    await asyncio.sleep(0)
    other.bridge.link.__class__ = Broken
    with pytest.raises(RayKernelsError, match="ZeroDivisionError"):
        await starting
    assert "ZeroDivisionError" in world.log.errors.pop()


@simulated
async def test_a_client_that_attaches_to_a_pending_kernel_can_close_it(world, client):
    waiting, closer = Client(world, "waiting"), Client(world, "closer")
    await take_the_gpu(world)
    starting = waiting.do(waiting.start("waiting", {"GPU": 1}))
    await asyncio.sleep(1)
    await closer.attach("waiting")
    assert closer.bridge.info.state == State.pending
    await closer.close()
    with pytest.raises(KernelDied, match="it was closed"):
        await starting


@simulated
async def test_a_refusal_is_forgotten_once_the_kernel_has_been_resized(world, client):
    world.disk_error = errno.ENOSPC
    await client.execute(resize={"GPU": 1})
    await world.until(lambda: "was not resized" in str(world.notices), 5, "it is not refused")
    await client.resize({"CPU": 2})
    assert (await client.execute(stop_on_error=True)).ok


@simulated
async def test_a_cancelled_resize_stays_cancelled_under_the_next_controller(world, client):
    await take_the_gpu(world)
    await client.execute(resize={"GPU": 1})
    await asyncio.sleep(2)
    await client.interrupt()
    while not world.kernels.entries[client.bridge.info.id].cancelled_resizes:
        await asyncio.sleep(0.001)
    await kill_controller(world)
    assert (await asyncio.wait_for(client.execute(stop_on_error=True), 10)).ok


@simulated
async def test_what_cannot_be_stored_about_a_hibernated_kernel_is_undone_or_said(world, client):
    await client.hibernate()
    world.disk_error = errno.EROFS
    with pytest.raises(InvalidRequest, match="could not store"):
        await client.resize({"CPU": 2})
    assert (await client.bridge.describe()).resources == {"CPU": 1}
    await client.close()
    assert "its snapshot could not be deleted yet" in world.notices[-1]


@simulated
async def test_checkpoints_that_a_close_could_not_delete_are_named_and_deleted_later(world, client):
    await client.execute(name="x")
    await world.until(lambda: world.kernels.checkpoints.count_of("n"), 60, "no checkpoint is stored")
    world.disk_error = errno.EROFS
    await client.close()
    assert "its checkpoints could not be deleted yet" in world.notices[-1]
    world.disk_error = None
    await world.until(lambda: not world.kernels.checkpoints.count_of("n"), 120, "they are still there")


@simulated
async def test_a_file_call_of_a_closing_client_ends_when_the_kernel_hibernates(world, client):
    async def fetch():
        await relay.call(ENDPOINT, ops.HibernateKernel(client.bridge.info.id))
        with pytest.raises(KernelDied, match="has hibernated"):
            await client.bridge.remote(Channel.FILES).call(ops.Describe())

    client.bridge.workdir = mock.Mock(fetch=fetch, close=mock.AsyncMock())
    await asyncio.wait_for(client.close(), 10)


@simulated
async def test_a_runtime_env_that_ray_never_sets_up_fails_at_the_timeout(world, client):
    async def never(*arguments):
        await asyncio.Event().wait()

    began = world.loop.time()
    with mock.patch.object(Pool, "_start_template", never), pytest.raises(StartTimeout, match="runtime_env"):
        await Client(world, "other").start("slow", runtime_env={"uv": ["absent"]}, timeout=30)
    assert 30 <= world.loop.time() - began < 35
