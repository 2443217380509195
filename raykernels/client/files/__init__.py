"""A local folder as a kernel's working directory, and copies to and from its node."""

from .workdir import Workdir

__all__ = ["Workdir"]
