"""What a kernel that is stopped says of the files that it leaves on its node."""

import asyncio
from unittest import mock

from simulated.client import ENDPOINT
from simulated.kernel import Files
from test_faults import simulated

from raykernels.client.discovery import relay
from raykernels.model import FilesLeft
from raykernels.wire import ops


@simulated
async def test_a_stop_names_the_files_left_although_the_death_was_recorded_first(world, client):
    entry, left = world.kernels.entries[client.bridge.info.id], FilesLeft("node", "/mirror")

    async def finish(files, is_closed):
        await asyncio.sleep(1)
        Files.left = left

    with mock.patch.object(Files, "finish", finish), mock.patch.object(Files, "left", None):
        stopping = asyncio.ensure_future(relay.call(ENDPOINT, ops.StopKernel(entry.id, "it was stopped")))
        await asyncio.sleep(0.5)
        await relay.call(ENDPOINT, ops.ListKernels())
        await world.kernels.refresh(entry)
        assert (await stopping).files_left == left
