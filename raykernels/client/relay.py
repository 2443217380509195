"""The exit watcher of a 0.1 client imports this path when that client exits. See `raykernels.compat`."""

from .. import compat  # noqa: F401
from .discovery.relay import ask

__all__ = ["ask"]
