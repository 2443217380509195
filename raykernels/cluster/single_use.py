"""A running process of release 0.1 imports this path on first use. See `raykernels.compat`."""

from .. import compat  # noqa: F401
from .kernel.single_use import take_node

__all__ = ["take_node"]
