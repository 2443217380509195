"""What an idle kernel gives back, and when. A setting of zero means never."""

from __future__ import annotations

import enum

from ..config import Config
from ..model import Request, Resources

NOISY = 0.1
"""A kernel whose processes use this much of a core is not idle, even between cells."""
WARN_AT = 0.85


class Step(enum.Enum):
    PARK = enum.auto()
    PARK_GPUS = enum.auto()
    HIBERNATE = enum.auto()


def due(idle_for: float, holding: Resources, request: Request, config: Config) -> list[Step]:
    if request.isolation == "node":
        return []
    timeout = config.idle_timeout if request.idle_timeout is None else request.idle_timeout
    hibernate = 0 < timeout <= idle_for
    steps = []
    if "CPU" in holding and (0 < config.park_after <= idle_for or hibernate):
        steps.append(Step.PARK)
    if "GPU" in holding and 0 < config.park_gpus_after <= idle_for:
        steps.append(Step.PARK_GPUS)
    return [*steps, Step.HIBERNATE] if hibernate else steps
