"""The controller actor, which names, places, hibernates and moves kernels. No cell or output passes through it."""
