"""A running process of release 0.1 imports this path on first use. See `raykernels.compat`."""

from .. import compat  # noqa: F401
from .inkernel.running import gpu_used

__all__ = ["gpu_used"]
