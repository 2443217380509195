"""What a browser may ask for. Each request is a JSON object with an `action`, and runs on the client's event loop."""

from __future__ import annotations

import asyncio
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..client.discovery import relay
from ..client.discovery.clusters import Endpoint
from ..errors import ClusterUnreachable
from ..jupyter import remembered
from ..jupyter.remembered import Size
from ..model import check_name, parse_resources
from ..net.tasks import limited
from ..policy import reasons
from ..sync.notices import unfetched
from ..wire import ops
from ..wire.calls import Op, R
from ..wire.checkpoints import ListCheckpoints, SaveCheckpoint, UndoCell
from ..wire.live import Overview, Survey
from .watching import Watcher

ANSWER_WITHIN = 8


class Site(Struct):
    """A cluster, and the user's namespace on it."""

    endpoint: Endpoint
    namespace: str

    async def ask(self, op: Op[R], timeout: float | None = ANSWER_WITHIN) -> R:
        """Looking at a cluster never starts it, or its service."""
        try:
            return await limited(timeout, relay.call(self.endpoint, op, mend=False))
        except asyncio.TimeoutError:
            raise ClusterUnreachable(f"The relay of {self.endpoint.title} does not answer.") from None

    async def survey(self, kernel: str | None = None) -> Overview:
        overview = await self.ask(Survey(self.namespace, kernel))
        address = self.endpoint.ray or ""
        if overview.dashboard and address.startswith("http"):  # This is known to work from here.
            return replace(overview, dashboard=address)
        return overview


def site_of(watcher: Watcher) -> Site:
    return Site(watcher.bridge.link.endpoint, watcher.bridge.info.namespace)


class Action(Struct, tag_field="action"):
    """An action on the kernel of a notebook. `kernelspec` is the name of the one that it was started from."""

    async def perform(self, watcher: Watcher, kernelspec: str) -> Any:
        raise NotImplementedError


class Options(Action, tag="options"):
    async def perform(self, watcher: Watcher, kernelspec: str) -> Overview:
        return await site_of(watcher).survey(watcher.bridge.info.id)


class Resize(Action, tag="resize"):
    """Returns what was lost or is in doubt, and the size that the notebook is to remember."""

    resources: dict[str, float | str]
    profile: str | None = None
    force: bool = False

    async def perform(self, watcher: Watcher, kernelspec: str) -> dict[str, Any]:
        resources = parse_resources(self.resources)
        report = await watcher.resize(resources, self.profile, self.force)
        size = Size(resources, watcher.bridge.info.profile if self.profile is None else self.profile or None)
        remembered.update(watcher.session.notebook, kernelspec, size=size, declined=None)
        return {"size": size, "skipped": report.skipped, "doubts": report.doubts}


class CancelResize(Action, tag="cancel-resize"):
    async def perform(self, watcher: Watcher, kernelspec: str) -> None:
        await watcher.cancel_resize()


class JudgeSize(Action, tag="judge-size"):
    """Returns whether the user has already agreed to a notebook's size, or has declined it."""

    size: Size
    decline: bool = False

    async def perform(self, watcher: Watcher, kernelspec: str) -> str:
        if self.decline:
            remembered.update(watcher.session.notebook, kernelspec, size=None, declined=self.size)
        known = remembered.load(watcher.session.notebook, kernelspec)
        return "declined" if known.declined == self.size else "agreed" if known.size == self.size else "new"


class SeeDeath(Action, tag="see-death"):
    async def perform(self, watcher: Watcher, kernelspec: str) -> None:
        watcher.note_death_seen()


class Detach(Action, tag="detach"):
    async def perform(self, watcher: Watcher, kernelspec: str) -> None:
        await watcher.bridge.detach()


class Checkpoints(Action, tag="checkpoints"):
    async def perform(self, watcher: Watcher, kernelspec: str) -> Any:
        info = watcher.bridge.info
        return await site_of(watcher).ask(ListCheckpoints(info.namespace, info.id))


class Save(Action, tag="save"):
    name: str
    force: bool = False

    async def perform(self, watcher: Watcher, kernelspec: str) -> str:
        op = SaveCheckpoint(check_name(self.name, "The checkpoint's name"), self.force)
        saved = await watcher.bridge.checkpoint(op)
        return f"Saved {reasons.checkpoint(saved)}.{reasons.shortfalls(saved.skipped, saved.doubts)}"


class Restore(Action, tag="restore"):
    checkpoint: str

    async def perform(self, watcher: Watcher, kernelspec: str) -> str:
        report = await watcher.bridge.restore(self.checkpoint)
        return f"The variables are back.{reasons.shortfalls(report.skipped, report.doubts)} {reasons.EFFECTS_STAY}"


class Undo(Action, tag="undo"):
    force: bool = False

    async def perform(self, watcher: Watcher, kernelspec: str) -> str:
        return f"{await watcher.bridge.undo(UndoCell(self.force))} {reasons.EFFECTS_STAY}"


class Forward(Action, tag="forward"):
    port: int

    async def perform(self, watcher: Watcher, kernelspec: str) -> str:
        return await watcher.bridge.forward(self.port)


AnyAction = (
    Options | Resize | CancelResize | JudgeSize | SeeDeath | Detach | Checkpoints | Save | Restore | Undo | Forward
)


class Hibernate(Struct, tag_field="action", tag="hibernate"):
    """This and `Stop` act on any of the user's kernels, by its id."""

    id: str
    force: bool = False

    async def perform(self, site: Site) -> str:
        report = await site.ask(ops.HibernateKernel(self.id, self.force), None)
        return reasons.shortfalls(report.skipped, report.doubts).strip()


class Stop(Struct, tag_field="action", tag="stop"):
    id: str

    async def perform(self, site: Site) -> str:
        info = await site.ask(ops.StopKernel(self.id, "it was stopped in JupyterLab"), None)
        return unfetched(info.name, info.files_left.path) if info.files_left and not info.run else ""
