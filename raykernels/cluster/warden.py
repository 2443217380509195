"""The node actor that makes room among batch work."""

from __future__ import annotations

from msgspec import Struct
from ray.util.placement_group import PlacementGroup

from ..config import Preemption
from ..errors import RayKernelsError


class Offer(Struct, frozen=True):
    cpus: float = 0
    evictable: dict[str, float] = {}


class Warden:
    def __init__(self, settings: Preemption) -> None:
        self._settings = settings

    async def configure(self, settings: Preemption) -> None:
        self._settings = settings

    async def offer(self) -> Offer:
        return Offer()

    async def borrow(self, kernel_id: str, label: str, pid: int, cpus: float) -> None:
        pass

    async def release(self, kernel_id: str) -> list[str]:
        return []

    async def evict(
        self, kernel_id: str, label: str, need: dict[str, float], groups: list[PlacementGroup], timeout: float
    ) -> list[str]:
        raise RayKernelsError("No batch work may be evicted.")
