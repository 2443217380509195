"""Puts the service on a Ray cluster, or takes it off.

This runs as a process of its own, so that the service belongs to a clean Ray job: detached actors inherit
their job's runtime_env and import path, and a user's must not reach everybody's kernels.
"""

from __future__ import annotations

import asyncio
import logging
import os
import sys
from pathlib import PurePosixPath
from typing import Any

import ray
from msgspec.structs import replace
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ... import __version__, logs
from ...config import Config
from ...errors import ClusterUnreachable, InvalidRequest, RayKernelsError
from ...model import RAY_NAMESPACE
from ...net.retry import Backoff
from ...net.rpc import ActorDied
from ...net.tasks import limited
from ...policy import reconfiguring
from ...policy.versions import OLDEST_RAY, release
from ...wire import service as ops
from ...wire.calls import Failure, decode, encode
from ...wire.operating import Departure, HibernateAll, IsEmpty, PreviewConfig
from ...wire.service import Settings
from .. import actors, service
from ..actors import CONTROLLER, RELAY, successors
from .inspection import PACKAGE, inspector, requirements
from .orders import Order, Outcome

START_WITHIN = 900
"""Long enough for pip to install our dependencies on the head."""


def this_build() -> str:
    return str(inspector()([], str(PACKAGE))[0])


def what_nodes_lack() -> dict[str, Any]:
    """The runtime_env that brings this raykernels to the nodes; empty if they have it."""
    task = ray.remote(inspector())
    needed = requirements()
    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda n: service.HEAD not in n["Resources"])
    pinned = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes[:32]]
    asked = [task.options(num_cpus=0, scheduling_strategy=node).remote(needed) for node in pinned]
    answers = []
    for answer in ray.wait(asked, num_returns=len(asked), timeout=60)[0]:
        with logs.ignoring("inspect a node", RayError):
            answers.append(ray.get(answer))
    lacking: dict[str, Any] = {}
    if any(build != this_build() for build, _ in answers):
        lacking["py_modules"] = [str(PACKAGE)]
    if missing := sorted({requirement for _, unmet in answers for requirement in unmet}):
        lacking["pip"] = {"packages": missing, "pip_check": False}
    return lacking


def _connect(address: str, **options: Any) -> None:
    try:
        ray.init(address, namespace=RAY_NAMESPACE, log_to_driver=False, logging_level=logging.ERROR, **options)
    except Exception as error:
        gist = (str(error).strip().splitlines() or [repr(error)])[-1][:400].rstrip(".")
        raise ClusterUnreachable(
            f"Could not join the Ray cluster at {address}: {gist}. The cluster needs Ray {OLDEST_RAY} or later. The "
            "address of its dashboard, http://HEAD:8265, works whatever Python and Ray this machine has."
        ) from None


async def _preview(config: Config, current: Settings) -> Outcome:
    """Say what a config would change, and whom that would affect."""
    effects, notes = [], []
    if (changes := reconfiguring.differences(current.config, config)) and actors.find(CONTROLLER):
        try:
            effects = await successors(CONTROLLER).call(PreviewConfig(config))
        except InvalidRequest:
            notes.append("The running service is too old to say whom these changes affect.")
    return Outcome(config=config, notes=notes, changes=changes, effects=effects)


async def _moves_state(config: Config, current: Settings) -> bool:
    """Whether the config names another `state_dir`. Raises if the service has anything in its present one."""
    same = (current.config.state_dir, current.state_dir)
    if config.state_dir in same or (config.state_dir and str(PurePosixPath(config.state_dir)) in same):
        return False
    with logs.ignoring("ask whether the service has any state", InvalidRequest):
        if config.state_dir and actors.find(CONTROLLER) and await successors(CONTROLLER).call(IsEmpty()):
            return True
    raise InvalidRequest(
        f"state_dir cannot change while the service is up. It is {current.state_dir}: name that in the config, or run "
        "`raykernels down` first."
    )


def _config_of(order: Order, current: Settings | None) -> Config:
    config = order.config or (current.config if current else Config())
    return replace(config, state_dir=current.config.state_dir) if current and current.embedded else config


async def rehearse(order: Order) -> Outcome:
    """Say what `put_up` would do, and do nothing."""
    if (current := service.settings()) is None:
        source = "this config" if order.config else "the config that its head has stored, or else the defaults"
        changes = reconfiguring.differences(Config(), order.config) if order.config else []
        against = " These settings differ from the defaults:" if changes else ""
        return Outcome(notes=[f"The service is not up, and would start with {source}.{against}"], changes=changes)
    config = _config_of(order, current)
    await _moves_state(config, current)
    outcome = await _preview(config, current)
    if current.build != this_build() and release(current.release) <= release(__version__):
        outcome.notes.append(f"It would replace raykernels {current.release} by this one. Running kernels would go on.")
    return outcome


async def put_up(order: Order, *, embedded: bool = False) -> Outcome:
    current, build = service.settings(), this_build()
    config = _config_of(order, current)
    moves_state = current and await _moves_state(config, current)
    preview = await _preview(config, current) if current else Outcome()
    notes = preview.notes
    if moves_state:
        await _clear()
        current = None
    newer = current and order.upgrade and current.build != build
    if current and newer and release(current.release) > release(__version__):
        notes.append(f"The cluster runs raykernels {current.release}, which is newer than this one, and keeps it.")
        newer = False
    running = current and (actors.find(CONTROLLER) or actors.find(RELAY))
    if newer or not running:
        if not (embedded or (current and current.embedded)) and (lacking := what_nodes_lack()):
            ray.shutdown()
            if "pip" in lacking:  # each node builds it when it first gets an actor: see `actors.environment_for`
                lacking["config"] = {"eager_install": False}
            _connect(order.address, runtime_env=lacking)
            brought = ["raykernels"] * ("py_modules" in lacking) + lacking.get("pip", {}).get("packages", [])
            notes.append(f"Brought to the nodes through runtime_env: {', '.join(brought)}.")
        # Somebody else may have been quicker.
        current = service.settings()
        if newer or not (current and actors.find(CONTROLLER)):
            settings = current or Settings(config, "", build, embedded, last_state_dir=order.last_state_dir)
            if order.config or not current:
                settings = replace(settings, config=config, keeps_config=order.config is None and not embedded)
            service.set_settings(replace(settings, release=__version__, build=build, by=order.by))
            if newer:
                await _kill([CONTROLLER, RELAY])
                notes.append("Replaced the controller, the relay and the spares. Running kernels go on.")
            await _create(build)
            if not current and (settled := service.settings()):
                notes += settled.notes
            if current and order.config:  # preemptors and kernel actors outlive the controller, with the old config
                await successors(CONTROLLER).call(ops.Configure(config, order.by))
    elif current and order.config:
        await successors(CONTROLLER).call(ops.Configure(config, order.by))
        if config.relay != current.config.relay:
            await _kill([RELAY])
    if order.warm:
        await successors(CONTROLLER).call(ops.Warm())
    relay_endpoint = await successors(RELAY).call(ops.WhereIsRelay(actor=False))
    settled = service.settings()
    return replace(preview, relay_endpoint=relay_endpoint, config=settled.config if settled else config, notes=notes)


async def find_relay() -> Outcome:
    if service.settings() is None or not actors.find(RELAY):
        return Outcome()
    return Outcome(await successors(RELAY).call(ops.WhereIsRelay(actor=False)))


async def _create(build: str) -> None:
    try:
        await limited(START_WITHIN, service.create(CONTROLLER, build).call(ops.Unused()))
    except (RayError, ActorDied, RayKernelsError, asyncio.TimeoutError) as error:
        await _clear()
        if isinstance(error, RayKernelsError):
            raise
        needs = ", ".join(ray.get_runtime_context().runtime_env.get("pip", {}).get("packages", []))
        lacking = f" The nodes lack {needs}, and pip could not bring them." if needs else ""
        last = (str(error).strip().splitlines() or ["it took too long"])[-1][:300]
        raise ClusterUnreachable(
            f"The service could not start on the head: {last}{lacking} Install raykernels in the nodes' image."
        ) from None


async def _kill(names: list[str]) -> None:
    doomed = {name: actor for name in names if (actor := actors.find(name))}
    for actor in doomed.values():
        ray.kill(actor)
    backoff = Backoff("see the killed actors gone", 0.05, 0.05)
    while any(actors.find(name) == actor for name, actor in doomed.items()):
        await backoff.wait("Ray still lists one")


async def _clear() -> None:
    service.set_settings(None)
    await _kill([CONTROLLER, RELAY])
    await _kill(actors.names())


async def take_down(order: Order) -> Outcome:
    if service.settings() is None:
        return Outcome(notes=["The service was not up."])
    kernels: list[Departure] = []
    if order.hibernate:
        kernels = await successors(CONTROLLER).call(HibernateAll(order.by, interrupt=order.force))
        if not order.force and any(kernel.outcome == "failed" for kernel in kernels):
            return Outcome(kernels=kernels)
    if actors.find(CONTROLLER):
        await successors(CONTROLLER).call(ops.ShutDown(order.force, order.by))
    await _clear()
    return Outcome(kernels=kernels)


async def _obey(order: Order) -> Outcome:
    _connect(order.address)
    if order.down:
        return await take_down(order)
    if order.dry_run:
        return await rehearse(order)
    return await (find_relay() if order.only_find else put_up(order))


def obey(order: Order) -> Outcome:
    try:
        return asyncio.run(_obey(order))
    except RayKernelsError as error:
        return Outcome(failure=Failure.of(0, error))


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Ray prints
    with answers:
        answers.write(encode(obey(decode(sys.stdin.buffer.read(), Order))))
