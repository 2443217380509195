"""Which batch work is killed for a kernel: the fewest workers or groups that free enough, and of those the youngest."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ..config import Preemption
from ..model import Resources
from .batch import Group, Worker, consent


class Step(Struct, frozen=True):
    """Kill `victims`, and hold `parts`. Each part is GPUs alone or has none, so that GPUs can be given back apart.

    Ray hands out what a victim frees at the moment it dies, so an eviction goes one victim at a time. Only workers
    that share a GPU go together, with a part for each.
    """

    victims: tuple[Worker, ...]
    parts: tuple[Resources, ...]


class _Choice(Struct, frozen=True):
    victims: tuple[Worker, ...]
    frees: Resources
    fragments: tuple[float, ...] = ()


def total(amounts: Iterable[Mapping[str, float]]) -> Resources:
    result: Resources = {}
    for amount in amounts:
        for resource, value in amount.items():
            result[resource] = round(result.get(resource, 0) + value, 4)  # Ray counts to four places
    return result


def lacking(need: Mapping[str, float], have: Mapping[str, float]) -> Resources:
    short = {resource: round(amount - have.get(resource, 0), 4) for resource, amount in need.items()}
    return {resource: amount for resource, amount in short.items() if amount > 0}


def candidates(workers: Sequence[Worker], groups: Iterable[Group], settings: Preemption) -> list[Worker]:
    """Return the workers, with one in place of those of each placement group that may be given up as a whole.

    A removed group does not come back, so all its workers must have said `evict` themselves: no default counts.
    """
    found = list(workers)
    for group in groups:
        members = [worker for worker in workers if worker.group == group.id]
        agree = all(worker.wish == "evict" and consent(worker, settings) != "never" for worker in members)
        if members and agree and not group.is_detached:
            gpus: Counter[int] = Counter()
            for member in members:
                gpus.update(member.gpus)
            oldest = max(members, key=lambda member: member.age)
            whole = replace(oldest, resources=group.resources, gpus=dict(gpus), is_whole_group=True, turn=0)
            found = [*(worker for worker in found if worker.group != group.id), whole]
    return found


def evictable(workers: Iterable[Worker], settings: Preemption) -> Resources:
    """Return what evicting every evictable worker would free. CPUs are left out, since they are borrowed instead."""
    held = total(worker.resources for worker in workers if consent(worker, settings) == "evict")
    return {resource: amount for resource, amount in held.items() if resource != "CPU"}


def usable(need: Resources, free: Resources, workers: Sequence[Worker]) -> Resources:
    """Return the free resources that `need` can use. Fractions of several GPUs do not add up to a whole one."""
    holes = _holes(workers, free)
    whole = math.floor(round(max(0, free.get("GPU", 0) - sum(holes.values())), 4))
    if 0 < need.get("GPU", 0) < 1:
        enough = whole or any(hole >= need["GPU"] for hole in holes.values())
        return {**free, "GPU": need["GPU"] if enough else 0}
    return {**free, "GPU": whole}


def next_step(need: Resources, free: Resources, workers: Sequence[Worker], settings: Preemption) -> Step | None:
    """Return the next eviction toward `need`, or None if evicting every worker allowed would not be enough."""
    at_hand = usable(need, free, workers)
    short = lacking(need, at_hand)
    allowed = [worker for worker in workers if consent(worker, settings) == "evict"]
    chosen = _fewest(short, _choices(allowed, _holes(workers, free), min(1, short.get("GPU", 0))))
    if chosen is None:
        return None
    first = chosen[0] if chosen else _Choice((), {})
    if first.fragments and at_hand["GPU"]:
        first = _Choice((), {})  # or the fragments would be cut from the GPUs that are free
    gained = total([at_hand, first.frees])
    piece = {resource: min(amount, gained[resource]) for resource, amount in need.items() if gained.get(resource)}
    gpus = piece.pop("GPU", 0)
    shares: Sequence[float] = [gpus] if gpus else []
    # A queue would take a shared GPU bit by bit, so it is held bit by bit. With room for such bits on other
    # devices there is no such queue, and the bits would land there.
    if first.fragments and round(free.get("GPU", 0) - sum(first.fragments) + _shares(first.victims), 4) <= 0:
        shares = first.fragments
    return Step(first.victims, tuple(part for part in [*({"GPU": share} for share in shares), piece] if part))


def _shares(workers: Iterable[Worker]) -> float:
    return sum(worker.resources.get("GPU", 0) for worker in workers)


def _holes(workers: Iterable[Worker], free: Resources) -> dict[int, float]:
    """What is free of each GPU that workers share. Ray does not say which devices placement groups have."""
    used: Counter[int] = Counter()
    for worker in workers:
        if not worker.group or worker.is_whole_group:
            used.update({device: share for device, share in worker.gpus.items() if share < 1})
    return {device: round(min(1 - share, free.get("GPU", 0)), 4) for device, share in used.items()}


def _choices(allowed: Sequence[Worker], holes: dict[int, float], wanted: float) -> list[_Choice]:
    """The sets of workers that could be killed: each alone, or together if they share a GPU that must be freed."""
    choices = []
    for device, hole in holes.items() if wanted else ():
        sharers = [worker for worker in allowed if worker.gpus.keys() == {device}]
        alone = [_Choice((worker,), {"GPU": worker.gpus[device]}) for worker in sharers]
        if picked := _fewest(lacking({"GPU": wanted}, {"GPU": hole}), alone):
            victims = tuple(choice.victims[0] for choice in picked)
            shares = [victim.gpus[device] for victim in victims]
            # The last fragment is cut to fit; the first takes in what was free.
            fragments = (shares[0] + hole, *shares[1:-1], wanted - hole - sum(shares[:-1])) if shares[1:] else ()
            frees = {**total(victim.resources for victim in victims), "GPU": wanted}
            choices.append(_Choice(victims, frees, tuple(round(fragment, 4) for fragment in fragments)))
    taken = {victim.pid for choice in choices for victim in choice.victims}
    for worker in allowed:
        if worker.pid not in taken:
            choices.append(_Choice((worker,), {**worker.resources, "GPU": math.floor(_shares([worker]))}))
    return choices


def _fewest(short: Resources, choices: Sequence[_Choice]) -> list[_Choice] | None:
    """Choose victims greedily: each time, those that free the most of what is lacking for each worker killed."""
    chosen: list[_Choice] = []
    left = sorted(choices, key=lambda choice: max(victim.age for victim in choice.victims))

    def still_short(by: Iterable[_Choice]) -> Resources:
        return lacking(short, total(choice.frees for choice in by))

    while rest := still_short(chosen):
        worth = [
            sum(min(1, choice.frees.get(resource, 0) / amount) for resource, amount in rest.items())
            / len(choice.victims)
            for choice in left
        ]
        if not any(worth):
            return None
        chosen.append(left.pop(worth.index(max(worth))))
    for choice in list(chosen):
        if not still_short(others := [other for other in chosen if other is not choice]):
            chosen = others
    return chosen
