"""The controller actor, which names, places, hibernates and moves kernels. No cell or output passes through it."""

from ...old_actors import stand_in

Controller = stand_in("Controller")
"""Ray looks here to make a handle to the controller of release 0.1. Today's class is in `actor`."""
