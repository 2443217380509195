"""A running process of release 0.1 imports this path on first use. See `raykernels.compat`."""

from .. import compat  # noqa: F401
from .inkernel.ray_hook import hook

__all__ = ["hook"]
