"""Waiting on an event loop."""

import asyncio
import time

from raykernels.net.tasks import within


def test_an_event_that_is_set_as_the_time_runs_out_is_not_missed():
    async def both_in_one_turn():
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        waiting = asyncio.ensure_future(within(0.01, event))
        await asyncio.sleep(0)
        loop.call_later(0.011, event.set)
        loop.call_soon(time.sleep, 0.02)  # a loop that is starved of CPU
        return await waiting, await within(0.001, asyncio.Event())

    assert asyncio.run(both_in_one_turn()) == (True, False)
