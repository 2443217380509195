"""What an operator does to running kernels: draining a node, taking the service down, and changing its config."""

import asyncio
import errno
import functools
import time

import pytest
from msgspec.structs import replace
from simulated.client import ENDPOINT, Client
from simulated.scenario import leftovers
from simulated.world import Backend, World

from raykernels import AccessDenied, InvalidRequest, KernelDied, KernelNotFound, QuotaExceeded, State, config
from raykernels.client.discovery import relay
from raykernels.config import Seconds
from raykernels.model import Grant, Request
from raykernels.wire import operating, ops
from raykernels.wire.calls import call_of, result_of
from raykernels.wire.checkpoints import ListCheckpoints
from raykernels.wire.service import Configure, Principal

NODES = {"a": {"CPU": 4, "GPU": 1}, "b": {"CPU": 4, "GPU": 1}}
ask = functools.partial(relay.call, ENDPOINT)


def simulated(**settings):
    """Run `story(world)` under a few seeds."""

    def decorate(story):
        @pytest.mark.parametrize("seed", range(3))
        def test(seed):
            World(seed, NODES, **settings).run(story)

        return test

    return decorate


async def started(world, name, *cells, resources=None, **fields):
    client = Client(world, name)
    await client.start(name, resources, **fields)
    for cell in cells:
        await client.execute(name=cell)
    while (await client.bridge.describe()).state == State.busy:  # a kernel replies before it says that it is idle
        await asyncio.sleep(0.01)
    return client


async def node_of(name):
    return (await ask(ops.Find("n", name))).node_id


async def drained(node):
    """Wait as `raykernels drain` does, and return what has become of each kernel by its name."""
    while any(each.outcome == "waiting" for each in (await ask(operating.DrainProgress(node))).kernels):
        await asyncio.sleep(0.5)
    return {each.name: each for each in (await ask(operating.DrainProgress(node))).kernels}


async def configure(world, text):
    await Backend(world).controller.call(Configure(config_of(world, text), "ada@desk"))


def config_of(world, text):
    return replace(config.parse(config.tomllib.loads(text)), pool=world.config.pool, preemption=world.config.preemption)


async def as_user(world, namespace, op):
    principal = Principal(namespace=namespace, grant=Grant(f"key-of-{namespace}"))
    return result_of(op, await Backend(world).controller.forward(call_of(0, op), principal))


async def kill_controller(world):
    world.actors["controller"].process.kill()
    await ask(ops.ListKernels())


def told(world, text):
    return [notice for notice in world.notices if text in notice]


@simulated()
async def test_a_drain_moves_an_idle_kernel_at_once_and_a_busy_one_after_its_cell(world):
    idle, busy = await started(world, "idle", "x"), await started(world, "busy", in_notebook=True)
    assert {await node_of("idle"), await node_of("busy")} == {"a"}
    running = busy.send(900, name="long")
    await asyncio.sleep(1)
    await ask(operating.DrainNode("a", 3000))
    await asyncio.sleep(20)
    assert (await node_of("idle"), await node_of("busy")) == ("b", "a")
    assert "is being drained" in running.notices[0]
    progress = {each.name: each.detail for each in (await ask(operating.DrainProgress("a"))).kernels}
    assert progress == {"idle": "b", "busy": "It is running a cell."}
    later = busy.send(name="later")
    await later.ended.wait()
    assert running.ok
    assert later.variables == ["long", "later"]
    assert "Its node, a, was drained" in later.notices[-1]
    assert [each.outcome for each in (await drained("a")).values()] == ["moved", "moved"]
    assert (await idle.execute(name="y")).variables == ["x", "y"]
    await world.until(lambda: all(actor.node != "a" for actor in world.actors.values()), 5, "an actor keeps the node")
    assert not list(world.folder.glob("scratch-a/.checkpoints/*"))
    await asyncio.gather(idle.close(), busy.close())
    await world.until(lambda: not leftovers(world, [idle, busy]), 60, lambda: leftovers(world, [idle, busy]))


@simulated(park_after=Seconds(5), park_gpus_after=Seconds(5))
async def test_a_parked_kernel_that_cannot_be_saved_runs_until_the_deadline(world):
    client = await started(world, "k", "x", "socket", resources={"CPU": 1, "GPU": 1})
    await asyncio.sleep(10)
    assert (await ask(ops.Find("n", "k"))).state == State.parked
    await ask(operating.DrainNode(node := await node_of("k"), 100))
    began = time.time()
    assert (await asyncio.wait_for(client.execute(name="y"), 10)).variables == ["x", "socket", "y"]
    await asyncio.sleep(30)
    info = await ask(ops.Find("n", "k"))
    assert (info.state, info.node_id, info.reserved) == (State.idle, node, False)
    assert "would lose socket" in info.reason
    [warning] = told(world, "Save your work")
    assert "has given back its GPUs" in warning
    assert (await drained(node))["k"].skipped == {"socket": "it is open"}
    assert 100 <= time.time() - began + 0.5 < 110
    assert (await client.execute(name="z")).variables == ["x", "y", "z"]
    assert told(world, "It lost socket")


@simulated()
async def test_a_kernel_moves_once_its_user_has_deleted_what_was_in_the_way(world):
    client = await started(world, "k", "socket")
    await ask(operating.DrainNode("a", 3000))
    await asyncio.sleep(20)
    world.kernel_processes[-1].variables.remove("socket")
    await client.execute(name="x")
    departure = (await asyncio.wait_for(drained("a"), 20))["k"]
    assert (departure.outcome, departure.skipped) == ("moved", {})


@simulated(idle_timeout=Seconds(30))
async def test_a_kernel_in_doubt_is_saved_and_whoever_comes_next_is_told(world):
    first = await started(world, "k", "doubt", detached=True)
    await first.bridge.close()
    await ask(operating.DrainNode("a", 3000))
    assert (await asyncio.wait_for(drained("a"), 20))["k"].doubts == {"library": "it has changed"}
    world.kernel_processes[-1].variables.remove("doubt")
    await world.until(lambda: world.kernels.living()[0].record.state == State.hibernated, 60, "it stays awake")
    second = Client(world, "second")
    await second.attach("k")
    assert (await second.execute()).ok
    assert len(told(world, "These may differ: library")) == 1


@simulated()
async def test_rays_own_drain_interrupts_a_cell_in_time_to_save_it_also_under_a_new_controller(world):
    client = await started(world, "k", "x")
    running, queued = client.send(3000, name="long"), client.send(3000, name="queued")
    world.draining["a"] = ends = time.time() + 120
    await asyncio.sleep(10)
    await kill_controller(world)
    await running.ended.wait()
    assert running.replies[0]["ename"] == "KeyboardInterrupt"
    assert (await drained("a"))["k"].outcome == "moved"
    assert not queued.ok
    assert ends - 70 < time.time() < ends - 30
    assert (await client.execute(name="y")).variables[:2] == ["x", "long"]
    assert told(world, "the last cell (it was interrupted, since its node was drained)")


@simulated(park_after=Seconds(0))
async def test_a_resize_that_waits_for_room_does_not_keep_a_kernel_past_the_deadline(world):
    client = await started(world, "k", "x")
    await ask(operating.DrainNode("b", 3000))
    resizing = asyncio.ensure_future(client.resize({"CPU": 4}, {"name": "c"}, timeout=3000))
    world.growth = None  # an autoscaler might add such a node
    await asyncio.sleep(5)
    await ask(operating.DrainNode("a", 10))
    assert (await asyncio.wait_for(drained("a"), 20))["k"].outcome == "hibernated"
    with pytest.raises(InvalidRequest, match="given up, since its node was drained"):
        await resizing


@simulated()
async def test_a_second_drain_sets_a_new_deadline(world):
    client = await started(world, "k")
    running = client.send(3000)
    await asyncio.sleep(1)
    await ask(operating.DrainNode("a", 2000))
    await asyncio.sleep(5)
    await ask(operating.DrainNode("a", 0))
    await asyncio.wait_for(running.ended.wait(), 5)
    assert (await drained("a"))["k"].outcome == "moved"


@simulated()
async def test_a_notebook_whose_cell_ignores_the_deadline_comes_back_from_its_checkpoint(world):
    client = await started(world, "k", "x", in_notebook=True)
    await asyncio.sleep(2)
    running = client.send(3000, name="long", is_deaf=True)
    await asyncio.sleep(1)
    await ask(operating.DrainNode("a", 5))
    assert (await drained("a"))["k"].outcome == "ended"
    await running.ended.wait()
    assert "did not stop when it was interrupted" in str(running.error)
    assert (await client.execute(name="y")).variables == ["x", "y"]
    assert world.ends == [("k", "drained")]


@simulated()
async def test_a_kernel_that_the_store_cannot_take_runs_on_and_leaves_when_it_can(world):
    client = await started(world, "k", "x")
    world.disk_error = errno.ENOSPC
    await ask(operating.DrainNode("a", 10))
    departure = (await drained("a"))["k"]
    assert (departure.outcome, "ENOSPC" in departure.detail) == ("failed", True)
    assert (await client.execute(name="y")).ok
    world.disk_error = None
    await world.until(lambda: world.kernels.living()[0].record.info.node_id == "b", 60, "it has not moved")
    assert (await client.execute(name="z")).variables == ["x", "y", "z"]


@simulated()
async def test_a_node_is_named_without_doubt_or_not_drained(world):
    with pytest.raises(InvalidRequest, match=r"No node is called 'c'. Give the id of one of these: a \(a\), b"):
        await ask(operating.DrainNode("c", 10))
    for deadline in (-1, float("nan"), 1e12):
        with pytest.raises(InvalidRequest, match="deadline"):
            await ask(operating.DrainNode("a", deadline))
    world.kernels.placer.capacity.nodes["a"].head = True
    with pytest.raises(InvalidRequest, match="is Ray's head"):
        await ask(operating.DrainNode("a", 10))
    assert world.draining == {}


@simulated()
async def test_hibernating_all_says_whose_lost_what_and_refuses_a_busy_kernel_unless_forced(world):
    whole, lossy = await started(world, "whole", "x"), await started(world, "lossy", "socket", namespace="m")
    running = whole.send(3000, name="long")
    await asyncio.sleep(1)
    with pytest.raises(InvalidRequest, match="These kernels are busy: n/whole"):
        await ask(operating.HibernateAll("ada"))
    assert (await lossy.execute(name="y")).variables == ["socket", "y"]
    saved = await ask(operating.HibernateAll("ada", interrupt=True))
    assert [(each.namespace, each.outcome, [*each.skipped, *each.doubts]) for each in saved] == [
        ("n", "hibernated", ["the last cell"]),
        ("m", "hibernated", ["socket"]),
    ]
    assert not running.ok
    with pytest.raises(InvalidRequest, match="being taken down"):
        await started(world, "late")
    assert "being taken down" in str((await lossy.execute()).error)
    await kill_controller(world)
    assert (await lossy.execute(name="z")).variables == ["y", "z"]
    assert told(world, "The service was taken down. It lost socket")


@simulated()
async def test_a_suspension_gives_way_to_a_kernel_that_would_lose_variables(world):
    await started(world, "lossy", "socket")
    whole = await started(world, "whole", "doubt")
    outcomes = [each.outcome for each in await ask(operating.HibernateAll("the steward", if_idle=True))]
    assert outcomes == ["failed", "hibernated"]
    assert (await whole.execute()).ok


@simulated()
async def test_a_detached_kernel_that_was_lost_with_the_head_wakes_from_its_checkpoint(world):
    detached, owned = await started(world, "k", "x", detached=True), await started(world, "owned", "x")
    await asyncio.sleep(5)
    running = detached.send(3000, name="long")
    await asyncio.sleep(1)
    world.actors["controller"].process.kill()
    world.lose_node("a")
    await running.ended.wait()
    assert isinstance(running.error, KernelDied)
    assert (await detached.execute(name="y")).variables == ["x", "y"]
    assert told(world, "has its variables as they were after cell 1. Any later cell is not in it")
    assert world.runs.count("long") == 1
    await world.until(lambda: owned.bridge.error, 10, "its owner is not told")
    await owned.restore()
    assert (await owned.execute(name="y")).variables == ["x", "y"]
    assert sorted(world.ends) == [("k", "node_lost"), ("owned", "node_lost")]


PROFILES = """
users = { isolation = "process", profiles = ["big"] }
profiles.big = { resources = { CPU = 4 }, checkpoints = false }
"""


@simulated()
async def test_a_kernel_keeps_a_profile_that_is_removed_while_it_waits(world):
    await configure(world, PROFILES)
    fillers = [await started(world, f"filler{number}", profile="big", resources={"CPU": 4}) for number in range(2)]
    for filler in fillers:
        filler.send(30)
    connect = ops.Connect("a" * 16, "client", Request(namespace="eve", name="k", detached=True), 1)
    assert (await as_user(world, "eve", connect)).info.state == State.pending
    effects = await ask(operating.PreviewConfig(config_of(world, "")))
    assert any(each.startswith("The kernel eve/k (pending) keeps the removed profile big") for each in effects)
    await configure(world, "")
    assert (await as_user(world, "eve", connect)).info.state == State.pending
    await fillers[0].close()
    await world.until(lambda: world.kernels.entries["a" * 16].record.actor, 10, "it is not given what was freed")
    assert (await as_user(world, "eve", connect)).actor
    await kill_controller(world)
    assert (await as_user(world, "eve", connect)).actor
    assert not (await ask(ops.Find("eve", "k"))).checkpoints
    assert "was removed from the config" in str(await ask(ops.Explain("a" * 16)))
    with pytest.raises(InvalidRequest, match="no profile 'big'"):
        await started(world, "new", profile="big")


@simulated(park_after=Seconds(360))
async def test_usage_has_what_was_reserved_used_and_saved(world):
    client = await started(world, "k", resources={"CPU": 2, "GPU": 0.5})
    await client.execute(720)
    await asyncio.sleep(360)
    await kill_controller(world)
    await asyncio.sleep(720)
    await client.hibernate()
    await asyncio.sleep(100)
    other = await started(world, "other", namespace="m")
    world.kernel_processes[-1].exit("its process was killed by SIGSEGV")
    await world.until(lambda: other.bridge.error, 10, "it lives")
    crashed, row = (await ask(operating.ReadUsage(0))).rows
    assert (crashed.namespace, crashed.starts, crashed.deaths) == ("m", 1, 1)
    assert (row.namespace, row.starts, row.deaths) == ("n", 1, 0)
    hours = [row.kernel_hours, row.cpu_hours_reserved, row.cpu_hours_saved, row.gpu_hours_reserved, row.gpu_hours_used]
    assert hours == pytest.approx([0.5, 0.6, 0.4, 0.25, 0.1], abs=0.01)


@simulated(park_after=Seconds(0), quotas={"eve": config.Quota(kernels=3)})
async def test_a_user_sees_their_own_usage_with_their_waits_and_their_quota(world):
    first, _ = [await started(world, name, resources={"CPU": 4}) for name in ("first", "second")]
    waiting = asyncio.ensure_future(started(world, "k", namespace="eve"))
    await asyncio.sleep(10)
    await first.close()
    await waiting
    report = await as_user(world, "eve", operating.ReadUsage(0))
    assert [(row.namespace, row.waits, round(row.wait_seconds, -1)) for row in report.rows] == [("eve", 1, 10)]
    assert (report.quota.used["kernels"], report.quota.limits["kernels"]) == (1, 3)
    with pytest.raises(AccessDenied):
        await as_user(world, "eve", operating.ReadUsage(0, namespace="n"))


@simulated()
async def test_the_audit_log_has_who_did_what_to_whose_kernel_and_no_code(world):
    await configure(world, "quotas.n.kernels = 1\nprofiles.p.runtime_env.env_vars.PASSWORD = 'hunter2'")
    owner = await started(world, "k", "hunter2")
    with pytest.raises(QuotaExceeded):
        await started(world, "second")
    visitor = Client(world, "visitor")
    await visitor.attach("k")
    await visitor.execute(name="hunter2")
    with pytest.raises(KernelNotFound):
        await as_user(world, "eve", ops.StopKernel(owner.bridge.info.id, "hunter2"))
    await ask(ops.StopKernel(owner.bridge.info.id, "hunter2"))
    events = (await ask(operating.ReadAudit(0))).events
    assert [(each.event, each.who) for each in events if not each.event.startswith("config")] == [
        ("kernel.started", "administrator"),
        ("refused", "administrator"),
        ("kernel.entered", "administrator"),
        ("refused", "user eve"),
        ("kernel.stopped", "administrator"),
    ]
    changed = (await ask(operating.ReadAudit(0, "n", "config"))).events[-1]
    assert (changed.login, changed.details) == ("ada@desk", {"change": "quotas.n.kernels: unset -> 1"})
    assert "hunter2" not in "".join(file.read_text() for file in world.store.folder.glob("audit/*"))


@simulated()
async def test_deleting_a_namespace_leaves_nothing_of_it_and_all_of_another(world):
    clients = [await started(world, name, "x", namespace=name[0], detached=True) for name in ("m", "n1", "n2")]
    for client in clients:
        await client.checkpoint(f"of-{client.name}")
    await clients[2].hibernate()
    deleted = await ask(operating.DeleteNamespace("n"))
    assert (deleted.kernels, deleted.nodes, deleted.problems) == (2, 2, [])
    await asyncio.sleep(30)
    await kill_controller(world)
    assert [info.name for info in await ask(ops.ListKernels(dead=True))] == ["m"]
    files = [str(file) for file in world.store.folder.rglob("*") if file.is_file()]
    for client in clients[1:]:
        kernel = client.bridge.info.id
        assert [file for file in files if kernel in file] == [f"{world.store.folder}/checkpoints/{kernel}.json"]
    assert "of-m" in [checkpoint.name for checkpoint in await ask(ListCheckpoints("m"))]
