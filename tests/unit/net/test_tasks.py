"""Background tasks, waiting and retrying."""

import asyncio
import time
from unittest import mock

import pytest

from raykernels import InvalidRequest
from raykernels.net.retry import Backoff
from raykernels.net.tasks import TaskGroup, aligned, limited, within


def test_an_event_that_is_set_as_the_time_runs_out_is_not_missed():
    async def both_in_one_turn():
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        waiting = asyncio.ensure_future(within(0.01, event))
        await asyncio.sleep(0)
        loop.call_later(0.011, event.set)
        loop.call_soon(time.sleep, 0.02)  # a loop that is starved of CPU
        return await waiting, await within(0.001, asyncio.Event())

    assert asyncio.run(both_in_one_turn()) == (True, False)


def test_a_cancellation_is_not_lost_when_the_work_ends_at_that_moment():
    async def cancelled():
        work = asyncio.get_running_loop().create_future()
        waiting = asyncio.ensure_future(limited(60, work))
        await asyncio.sleep(0)
        work.set_result(1)
        waiting.cancel()
        await asyncio.wait([waiting])
        return waiting.cancelled()

    assert asyncio.run(cancelled())


def test_a_group_reports_a_bug_but_not_a_foreseen_failure():
    async def fail(error):
        raise error

    async def reported():
        bugs = []
        group = TaskGroup(bugs.append)
        await asyncio.wait([group.spawn(fail(InvalidRequest("foreseen"))), group.spawn(fail(KeyError("a bug")))])
        return list(map(type, bugs))

    assert asyncio.run(reported()) == [KeyError]


def test_a_closed_group_has_no_task_left_and_starts_none():
    async def left():
        group = TaskGroup()
        before = group.spawn(asyncio.Event().wait())
        await group.close()
        after = group.spawn(asyncio.Event().wait())
        await asyncio.wait([after])
        return [before.cancelled(), after.cancelled()]

    assert asyncio.run(left()) == [True, True]


def test_pauses_grow_to_their_limit_with_jitter_and_then_give_up():
    backoff = Backoff("test", 1, 4, tries=30)
    *pauses, last = [backoff.pause_after("it failed") for _ in range(30)]
    assert last is None
    assert 0.5 <= pauses[0] <= 1
    assert all(2 <= pause <= 4 for pause in pauses[4:])
    assert len(set(pauses)) == len(pauses)


@pytest.mark.parametrize(("now", "ends"), [(100.0, 102), (99.9999, 102), (100.9, 102), (101.1, 104)])
def test_an_aligned_delay_ends_at_a_multiple_and_never_at_the_one_that_has_just_gone_off(now, ends):
    async def end():
        with mock.patch.object(asyncio.get_running_loop(), "time", return_value=now):
            return now + aligned(2)

    assert asyncio.run(end()) == pytest.approx(ends)
