"""A notebook that runs with no client, while things happen to its kernel and to the service."""

import asyncio
import functools
import json
import time

import pytest
from simulated.client import ENDPOINT, Client
from simulated.world import World

from raykernels import InvalidRequest, State, config
from raykernels.client import stored
from raykernels.client.discovery import relay
from raykernels.policy import registry
from raykernels.wire import live, operating, ops
from raykernels.wire.runs import BeginRun, ReleaseRun, Run, RunCell, StoreRun

NODES = {"a": {"CPU": 4}, "b": {"CPU": 4}}
NAMES = [f"cell-{number}" for number in range(6)]
ask = functools.partial(relay.call, ENDPOINT)
seeds = pytest.mark.parametrize("seed", range(8))


async def handed_over(world):
    client = Client(world, "laptop")
    await client.start("job", detached=True)
    cells = [RunCell(json.dumps({"name": name, "seconds": 2})) for name in NAMES]
    await client.bridge.link.call(BeginRun(Run(notebook=b"{}", cells=cells)))
    await client.bridge.close()
    await asyncio.sleep(world.chance.uniform(0, 9))
    return await ask(ops.Find("n", "job"))


async def result(world, info):
    await world.until(lambda: world.kernels.entries[info.id].record.state == State.dead, 120, "the run has ended")
    await ask(StoreRun(info.id))
    return await stored.run(ask, info.id)


def printed(run):
    return [
        json.loads(output["text"].split("\n")[-1])
        for cell in run.cells
        for output in cell.outputs[-1:]
        if "text" in output
    ]


@seeds
@pytest.mark.parametrize("change", ["hibernate", "move", "drain"])
def test_each_cell_runs_once_wherever_the_kernel_goes(seed, change):
    async def story(world):
        info = await handed_over(world)
        elsewhere = {"ray.io/node-id": f"!{info.node_id}"}
        await ask(
            {
                "hibernate": ops.HibernateKernel(info.id),
                "move": ops.ResizeKernel(info.id, {}, elsewhere),
                "drain": operating.DrainNode(info.node_id, 60),
            }[change]
        )
        run = await result(world, info)
        assert (run.done, run.error, run.has_ended) == (6, None, True)
        assert printed(run) == [NAMES[: number + 1] for number in range(6)]
        assert world.runs == NAMES
        await world.until(lambda: all(free["CPU"] == 4 for free in world.free().values()), 10, "all is given back")

    World(seed, NODES).run(story)


@seeds
def test_a_restart_ends_the_run_and_says_so(seed):
    async def story(world):
        info = await handed_over(world)
        await (other := Client(world, "other")).attach("job")
        other.bridge.begin_restart()
        run = await result(world, info)
        assert "The kernel was restarted in cell" in run.error
        assert world.runs == NAMES[: len(world.runs)] != NAMES

    World(seed, NODES).run(story)


def test_a_result_is_kept_until_it_is_fetched_however_many_kernels_end_meanwhile(monkeypatch):
    async def end_some():
        for name in "abc":
            await (client := Client(world, f"{name}{time.time()}")).start(name)
            await client.close()

    async def story(world):
        info = await handed_over(world)
        await result(world, info)
        await end_some()
        assert (await stored.run(ask, info.id)).done == 6
        await ask(ReleaseRun(info.id))
        await end_some()
        assert info.id not in world.kernels.entries

    monkeypatch.setattr(registry, "MAX_DEAD", 2)
    (world := World(0, NODES)).run(story)


def test_a_kernel_changes_only_to_a_profile_that_differs_in_size():
    async def story(world):
        await (client := Client(world, "user")).start("kernel", profile="small")
        kernel = client.bridge.info.id
        overview = await ask(live.Survey("n", kernel))
        assert [choice.profile for choice in overview.choices if choice.obstacle] == ["other"]
        assert (overview.total, overview.free, overview.dashboard) == ({"CPU": 8}, {"CPU": 7}, "http://head:8265")
        with pytest.raises(InvalidRequest, match="differs in preload"):
            await client.bridge.change(ops.ResizeKernel(kernel, {}, profile="other"))
        await client.bridge.change(ops.ResizeKernel(kernel, {}, profile="large"))
        await client.hibernate()
        await client.execute()
        assert [(await ask(ops.Find("n", kernel))).profile, client.bridge.info.resources] == ["large", {"CPU": 3}]

    profiles = {"small": {"max": {"CPU": 1}}, "large": {"resources": {"CPU": 3}}, "other": {"preload": ["json"]}}
    World(0, NODES, profiles=config.parse({"profiles": profiles}).profiles).run(story)
