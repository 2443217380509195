"""Who may be paused or evicted, and who is chosen."""

from __future__ import annotations

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raykernels.config import Preemption
from raykernels.model import KernelInfo
from raykernels.policy import batch, eviction, holders
from raykernels.policy.batch import Actor, Demand, Group, Worker
from raykernels.policy.cpu_account import CpuAccount

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
EVICT = Preemption(default="evict")
GIB = 2**30


def worker(pid=2, resources=None, **fields) -> Worker:
    return Worker(pid=pid, job="02000000", name="work", resources=resources or {"CPU": 1}, **fields)


def on_gpu(pid, device, share=1.0, **fields) -> Worker:
    return worker(pid, {"CPU": 1, "GPU": share}, gpus={device: share}, **fields)


def victims(step) -> list[int]:
    return [victim.pid for victim in step.victims]


USERS_ACTOR = Actor("anonymous", "__main__")
DATA_ACTOR = Actor("anonymous", "ray.data._internal.execution.operators.actor_pool_map_operator")


@pytest.mark.parametrize(
    ("fields", "default", "expected"),
    [
        ({}, None, "pause"),
        ({"resources": {"CPU": 1, "memory": GIB}}, None, "pause"),
        ({"resources": {"CPU": 1, "GPU": 1}}, None, "never"),
        ({"actor": USERS_ACTOR}, None, "never"),
        ({"group": "g"}, None, "never"),
        ({}, "never", "never"),
        ({"actor": USERS_ACTOR}, "pause", "pause"),
        ({"actor": DATA_ACTOR, "wish": "evict"}, None, "evict"),
        ({"wish": "never"}, "evict", "never"),
        ({"wish": "pause"}, "evict", "pause"),
        ({"wish": "evict"}, "never", "evict"),
        ({"wish": "evcit"}, "evict", "never"),
        ({"wish": "evict", "group": "g"}, None, "pause"),
    ],
)
def test_consent(fields, default, expected):
    assert batch.consent(worker(**fields), Preemption(default=default)) == expected
    assert batch.consent(worker(**fields), Preemption(default=default, enabled=False)) == "never"


@pytest.mark.parametrize(
    "fields",
    [
        {"actor": Actor("serve", "__main__")},
        {"actor": Actor("raykernels", "raykernels.cluster.preemption.preemptor")},
        {"actor": Actor("_ray_internal_dashboard", "anything")},
        {"actor": Actor("anonymous", "ray.data._internal.stats")},
        {"resources": {"CPU": 1, batch.PLACEHOLDER + "7-0": 1}},
    ],
)
def test_no_setting_exposes_serve_rays_actors_or_ours(fields):
    assert batch.consent(worker(wish="evict", **fields), EVICT) == "never"


def test_each_policy_is_described_with_its_cap_and_the_way_out():
    texts = {default: batch.describe(Preemption(default=default)) for default in (None, *batch.CONSENTS)}
    assert len(set(texts.values())) == 4
    assert all("RAYKERNELS_PREEMPT" in text for text in texts.values())
    assert "2s" in texts[None] and "killed" in texts["evict"]
    assert "off" in batch.describe(Preemption(enabled=False))


@pytest.mark.parametrize(
    ("now", "before", "expected"),
    [
        (Demand(1, 0.5, 0.5), Demand(1, 0, 0), True),
        (Demand(1, 0.85, 0.15), Demand(1, 1, 0), False),  # a blip
        (Demand(1, 0.85, 0.15), Demand(1, 0.85, 0.15), True),
        (Demand(1, 1.2, 6.8), Demand(1, 1.2, 6.8), False),  # more threads than it was granted CPUs
        (Demand(4, 1, 0), Demand(4, 1, 0), False),  # fewer
        (Demand(1, 0.01, 0.03), Demand(1, 0.01, 0.03), False),  # idle
    ],
)
def test_starvation(now, before, expected):
    assert batch.starved(now, before) == expected


def test_no_more_is_stopped_than_the_kernel_needs():
    assert batch.threads_to_stop([Demand(8, 8 * 64 / 72, 8 * 8 / 72)], batch_cpus=64) == 8
    assert batch.threads_to_stop([Demand(1, 0.5, 0.5)], batch_cpus=2) == 1


def test_workers_go_on_while_cores_idle_unless_that_has_just_starved_a_kernel():
    easing = batch.Easing()
    assert [easing.surplus(*case, now=0) for case in [(1, 1), (2, 0.3), (2, 0.8), (8, 3.1), (3, 60)]] == [0, 0, 1, 3, 2]
    easing.starved(5)
    assert easing.surplus(2, 1, now=6) == 1
    easing.starved(6.1)
    assert (easing.surplus(2, 1, now=7), easing.surplus(2, 1, now=40)) == (0, 1)


@seeded
@given(count=st.integers(1, 12), takes=st.lists(st.integers(1, 12), max_size=30))
def test_pauses_are_spread_evenly(count, takes):
    workers = [worker(pid, age=pid) for pid in range(2, count + 2)]
    rotation, times = batch.Rotation(), Counter({each.pid: 0 for each in workers})
    for take in takes:
        for each in rotation.order(workers)[:take]:
            rotation.paused(each)
            times[each.pid] += 1
        assert max(times.values()) - min(times.values()) <= 1


def test_the_youngest_goes():
    workers = [on_gpu(2, 0, age=500), on_gpu(3, 1, age=5), on_gpu(4, 2, age=1, wish="pause")]
    step = eviction.next_step({"GPU": 1}, {}, workers, EVICT)
    assert (victims(step), step.parts) == ([3], ({"GPU": 1},))


def test_one_old_victim_goes_before_two_young_ones():
    workers = [
        worker(2, {"memory": GIB}, age=1),
        worker(3, {"memory": GIB}, age=2),
        worker(4, {"memory": 3 * GIB}, age=9),
    ]
    step = eviction.next_step({"memory": 2 * GIB}, {}, workers, EVICT)
    assert (victims(step), step.parts) == ([4], ({"memory": 2 * GIB},))


def test_a_shared_gpu_is_cleared_at_once_and_held_in_fragments():
    workers = [on_gpu(2, 0, 0.5), on_gpu(3, 0, 0.25), on_gpu(4, 1, 0.5), on_gpu(5, 1, 0.5, wish="never")]
    step = eviction.next_step({"GPU": 1}, {"GPU": 0.25}, workers, EVICT)
    assert (victims(step), step.parts) == ([2, 3], ({"GPU": 0.75}, {"GPU": 0.25}))


def test_halves_of_two_gpus_are_not_one():
    workers = [on_gpu(2, 0, 0.5, wish="never"), on_gpu(3, 1, 0.5, wish="never")]
    assert eviction.next_step({"GPU": 1}, {"GPU": 1}, workers, EVICT) is None
    assert victims(eviction.next_step({"GPU": 0.5}, {"GPU": 1}, workers, EVICT)) == []


def evict_all_steps(need, free, workers):
    """What `holds.evict` does, against a queue that takes whatever is not held. The victims, or None."""
    killed, held = [], []
    while missing := eviction.lacking(need, eviction.total(held)):
        if (step := eviction.next_step(missing, free, workers, EVICT)) is None:
            assert not killed, "it killed for nothing"
            return None
        there = eviction.total([free, *(victim.resources for victim in step.victims)])
        assert step.parts and not eviction.lacking(eviction.total(step.parts), there)
        killed += step.victims
        held += step.parts
        free, workers = {}, [each for each in workers if each not in step.victims]
    assert eviction.total(held) == need
    return killed


jobs = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 8), st.sampled_from(batch.CONSENTS)), max_size=7)


def build(rows) -> list[Worker]:
    return [
        worker(
            pid,
            {name: amount for name, amount in {"CPU": 1, "GPU": gpus, "memory": memory * GIB}.items() if amount},
            gpus={2 * pid + device: 1 for device in range(gpus)},
            wish=wish,
            age=pid,
        )
        for pid, (gpus, memory, wish) in enumerate(rows, 2)
    ]


@seeded
@given(rows=jobs, gpus=st.integers(1, 4), memory=st.integers(1, 20), free=st.integers(0, 2))
def test_only_the_willing_die_and_never_for_nothing(rows, gpus, memory, free):
    workers, need, free = build(rows), {"GPU": gpus, "memory": memory * GIB}, {"GPU": free, "memory": free * GIB}
    killed = evict_all_steps(need, free, workers)
    assert (killed is None) == bool(eviction.lacking(need, eviction.total([free, eviction.evictable(workers, EVICT)])))
    assert all(victim.wish == "evict" for victim in killed or ())


@seeded
@given(rows=jobs, memory=st.integers(1, 20))
def test_no_fewer_victims_would_do(rows, memory):
    workers, need = build([(gpus, size, "evict") for gpus, size, _ in rows]), {"memory": memory * GIB}
    if killed := evict_all_steps(need, {}, workers):
        for fewer in itertools.combinations(workers, len(killed) - 1):
            assert eviction.lacking(need, eviction.total(each.resources for each in fewer))


def in_group(pid, device, group, share=1.0, wish="evict", **fields):
    return on_gpu(pid, device, share, group=group, wish=wish, actor=USERS_ACTOR, **fields)


def groups_of(workers, **fields):
    keys = dict.fromkeys(worker.group for worker in workers)
    held = {key: eviction.total(worker.resources for worker in workers if worker.group == key) for key in keys}
    return [Group(key, "02000000", resources, **fields) for key, resources in held.items()]


def evicted_groups(need, workers, settings=Preemption(), **fields):  # noqa: B008
    step = eviction.next_step(need, {}, eviction.candidates(workers, groups_of(workers, **fields), settings), settings)
    return step and [victim.group for victim in step.victims]


def test_the_fewest_groups_go_and_of_those_the_youngest():
    workers = [in_group(2, 0, "old", age=50), in_group(3, 1, "young", age=5)]
    workers += [in_group(4, 2, "pair", age=90), in_group(5, 3, "pair", age=1)]
    assert evicted_groups({"GPU": 1}, workers) == ["young"]
    assert evicted_groups({"GPU": 2}, workers) == ["pair"]


def test_groups_that_share_a_gpu_go_together():
    workers = [in_group(2, 0, "a", 0.5, age=9), in_group(3, 1, "b", 0.5, age=1), in_group(4, 0, "c", 0.5, age=2)]
    workers.append(in_group(5, 1, "d", 0.5, wish="pause"))
    assert sorted(evicted_groups({"GPU": 1}, workers)) == ["a", "c"]


def test_a_group_stays_unless_all_its_workers_said_evict_and_it_ends_with_its_job():
    assert evicted_groups({"GPU": 1}, [in_group(2, 0, "a")]) == ["a"]
    assert evicted_groups({"GPU": 1}, [in_group(2, 0, "a")], is_detached=True) is None
    assert evicted_groups({"GPU": 1}, [in_group(2, 0, "a"), in_group(3, 1, "a", wish="never")]) is None
    assert evicted_groups({"GPU": 1}, [in_group(2, 0, "a", wish=None)], EVICT) is None
    replica = on_gpu(2, 0, group="a", wish="evict", actor=Actor("serve", "ray.serve._private.replica"))
    assert evicted_groups({"GPU": 1}, [replica]) is None


def test_holders_are_named_only_to_the_administrator():
    workers = [on_gpu(2, 0), on_gpu(3, 1), in_group(4, 2, "evictable"), worker(5)]
    groups = [*groups_of(workers[2:3]), Group("idle", "03000000", {"GPU": 1})]
    jobs = holders.of_batch(workers, groups, Preemption())
    kernels = [(KernelInfo(id=name, name="nb", namespace=name, state="idle"), {"GPU": 1}) for name in ("ann", "bo")]
    assert holders.describe({"GPU"}, kernels, jobs, None) == (
        "Kernels never yield to each other, and it is held by the kernel ann/nb (GPU=1), the kernel bo/nb (GPU=1). "
        "Ray job 02000000 (work) keeps GPU=2: it does not allow more with RAYKERNELS_PREEMPT=evict. "
        "Ray job 03000000 keeps GPU=1: it is a part of a placement group that no worker uses."
    )
    for_ann = holders.describe({"GPU"}, kernels, jobs, "ann")
    assert "ann/nb (GPU=1), another user's kernel (GPU=1). Batch work keeps GPU=2: it does not allow" in for_ann
    assert "0000" not in for_ann


@pytest.mark.parametrize(("granted", "greed"), [(0.1, 10), (1, 2), (1, 8), (8, 1.5)])
def test_on_busy_cores_a_sandbox_averages_its_grant(granted, greed):
    account, used = CpuAccount(), []
    for tick in range(6000):
        used.append(0 if account.is_overdrawn else greed * granted)
        account.charge(used[-1], granted, tick / 10)
    assert 0.95 * granted < sum(used) / len(used) < 1.07 * granted + 0.03


def test_a_sandbox_within_its_grant_never_yields_and_one_that_used_idle_cores_is_soon_forgiven():
    account = CpuAccount()
    for tick in range(1000):
        account.charge(2, 2, tick)
        assert not account.is_overdrawn
    account.charge(64, 2, 5000)
    assert account.is_overdrawn
    account.charge(0, 2, 5001)
    assert not account.is_overdrawn
