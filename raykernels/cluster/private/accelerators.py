"""The kinds of accelerator that Ray knows, and the variables by which it shows a process its own."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

import ray
from ray._private import accelerators


@functools.cache
def kinds() -> frozenset[str]:
    """Return the names of the resources that are accelerators, such as GPU, TPU and neuron_cores."""
    return frozenset(accelerators.get_all_accelerator_resource_names())


def variables(kind: str, ids: Sequence[str]) -> dict[str, str]:
    """Return the variables that Ray sets, on this node, for a worker that has these devices of one kind."""
    manager = accelerators.get_accelerator_manager_for_resource(kind)
    assert manager
    # Ray has no call that only returns them. Its switches for not setting any are left out: they are for libraries
    # that ask Ray for their devices, which a kernel cannot.
    real = os.environ
    given = {name: text for name, text in real.items() if name.startswith("RAY_TPU_")}
    written = dict(given)
    os.environ = written  # type: ignore[assignment]  # noqa: B003
    try:
        manager.set_current_process_visible_accelerator_ids(list(ids))
    finally:
        os.environ = real  # noqa: B003
    return {name: text for name, text in written.items() if name not in given}


def ids_of_node(kind: str, count: float) -> list[str]:
    """Return the ids that Ray gives out for this node's devices: those that it was started with, or else numbers."""
    worker: Any = ray._private.worker.global_worker
    return list(map(str, worker.original_visible_accelerator_ids.get(kind) or range(int(count))))
