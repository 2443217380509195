"""What is asked of the service before its cluster is put to sleep."""

from __future__ import annotations

from .calls import Op


class IdleFor(Op[float], frozen=True):
    """For how many seconds there has been neither a kernel to serve nor a Ray job. For the administrator."""

    wire_name = "IdleFor"
