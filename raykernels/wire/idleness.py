"""The call that tells whether a cluster may be suspended."""

from __future__ import annotations

from .calls import Op


class IdleFor(Op[float], frozen=True):
    """Returns for how many seconds there has been no kernel to serve and no Ray job. Only an administrator may ask."""

    wire_name = "IdleFor"
