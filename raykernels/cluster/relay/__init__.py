"""The relay actor, which has the service's only listening port and connects clients to kernels."""

from ...old_actors import stand_in

Relay = stand_in("Relay")
"""Ray looks here to make a handle to the relay of release 0.1. Today's class is in `actor`."""
