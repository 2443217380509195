"""The actors, and everything else that imports Ray."""

import os
import sys

if "RAY_RAYLET_PID" in os.environ and "ray" in sys.modules:  # in a Ray worker
    from .private import core

    core.lighten_if_our_actor()
