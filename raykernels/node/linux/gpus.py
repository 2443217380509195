"""How busy and how full a node's NVIDIA GPUs are."""

from __future__ import annotations

import logging
import subprocess

from ... import logs
from ...wire.live import GpuUse

_QUERY = ("--query-gpu=utilization.gpu,memory.used,memory.total", "--format=csv,noheader,nounits")


def use(devices: list[str]) -> tuple[GpuUse, ...]:
    """Ask `nvidia-smi` about these GPUs, and block until it answers. The result is empty if it has no figures."""
    command = ["nvidia-smi", *_QUERY, f"--id={','.join(devices)}"]
    with logs.ignoring(
        "read the use of the GPUs", OSError, ValueError, subprocess.SubprocessError, level=logging.DEBUG
    ):
        lines = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.splitlines()
        rows = [map(int, line.split(",")) for line in lines]
        return tuple(GpuUse(busy / 100, used * 2**20, total * 2**20) for busy, used, total in rows)
    return ()
