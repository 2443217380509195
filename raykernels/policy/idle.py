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


def noise_of_ray(cpus: float) -> float:
    """The most that an idle Ray node uses of a core. It has its daemons, and a worker for each CPU."""
    return 0.1 + 0.02 * cpus


def due(idle_for: float, holding: Resources, request: Request, config: Config) -> list[Step]:
    if request.isolation == "node":
        return []
    timeout = config.idle_timeout if request.idle_timeout is None else request.idle_timeout
    hibernate = 0 < timeout <= idle_for and not request.worker_of
    steps = []
    if "CPU" in holding and (0 < config.park_after <= idle_for or hibernate):
        steps.append(Step.PARK)
    if "GPU" in holding and 0 < config.park_gpus_after <= idle_for:
        steps.append(Step.PARK_GPUS)
    return [*steps, Step.HIBERNATE] if hibernate else steps
