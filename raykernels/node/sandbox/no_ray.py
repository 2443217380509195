"""A running process of release 0.1 imports this path on first use. See `raykernels.compat`."""

from ... import compat  # noqa: F401
from ..inkernel.no_ray import applies, hook

__all__ = ["applies", "hook"]
