"""Who holds what a request waits for, and why they keep it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

from ..config import Preemption
from ..model import RAY_NAMESPACE, KernelInfo, Resources
from ..units import format_resources
from . import batch
from .batch import VARIABLE, Group, Worker
from .eviction import candidates, lacking, total

MOST_NAMED = 3
_UNUSED = "it is a part of a placement group that no worker uses"


class Holder(Struct, frozen=True):
    """Resources of one Ray job that it will neither lend nor give up, all for the same reason."""

    job: str
    name: str
    """A function or class that the job runs on them, if any."""
    resources: Resources
    why: str


def of_batch(workers: Sequence[Worker], groups: Sequence[Group], settings: Preemption) -> list[Holder]:
    found: dict[tuple[str, str], Holder] = {}

    def add(job: str, name: str, kept: Resources, why: str) -> None:
        earlier = found.get((job, why), Holder(job, name, {}, why))
        if kept:
            found[job, why] = Holder(job, min(name, earlier.name), total([earlier.resources, kept]), why)

    evictable = candidates(workers, groups, settings)
    for worker in evictable:
        consent = batch.consent(worker, settings)
        is_ours = batch.is_placeholder(worker) or (worker.actor and worker.actor.namespace == RAY_NAMESPACE)
        if consent != "evict" and not is_ours:
            kept = {name: amount for name, amount in worker.resources.items() if name != "CPU" or consent == "never"}
            add(worker.job, worker.name, kept, _why(worker, settings))
    for group in groups:
        used = total(worker.resources for worker in evictable if worker.group == group.id)
        add(group.job, "", lacking(group.resources, used), _UNUSED)
    return sorted(found.values(), key=lambda holder: (holder.job, holder.why))


def _why(worker: Worker, settings: Preemption) -> str:
    if batch.is_protected(worker):
        return "Ray Serve and Ray's own actors are never disturbed"
    if worker.wish == "evict":
        return "its placement group is detached, or has a worker that does not allow eviction"
    if worker.wish is None:
        return f"it does not allow more with {VARIABLE}={'evict' if worker.resources.keys() - {'CPU'} else 'pause'}"
    return f"it says {VARIABLE}={'pause' if worker.wish == 'pause' else 'never'}"


def describe(
    short: Collection[str], kernels: Iterable[tuple[KernelInfo, Resources]], jobs: Sequence[Holder], reader: str | None
) -> str:
    """Say who holds the resources named in `short`. A `reader`'s namespace is told only its own kernels' names."""

    def part(resources: Resources) -> Resources:
        return {name: amount for name, amount in resources.items() if name in short}

    def name_of(info: KernelInfo) -> str:
        is_shown = reader in (None, info.namespace)
        return f"the kernel {info.namespace}/{info.name}" if is_shown else "another user's kernel"

    def name_of_job(holder: Holder) -> str:
        return "Batch work" if reader else f"Ray job {holder.job}{f' ({holder.name[:80]})' if holder.name else ''}"

    sentences = []
    held = [f"{name_of(info)} ({format_resources(part(has))})" for info, has in kernels if part(has)]
    if held:
        more = f", and {len(held) - MOST_NAMED} more" if held[MOST_NAMED:] else ""
        sentences.append(f"Kernels never yield to each other, and it is held by {', '.join(held[:MOST_NAMED])}{more}.")
    for holder in [holder for holder in jobs if part(holder.resources)][:MOST_NAMED]:
        sentences.append(f"{name_of_job(holder)} keeps {format_resources(part(holder.resources))}: {holder.why}.")
    return " ".join(sentences)
