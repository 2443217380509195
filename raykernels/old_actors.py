"""Stand-ins for the actor classes of release 0.1.

To make a handle to an actor, Ray imports its class. If that fails, the handle's methods take no arguments.
This module is apart from `compat`, so that a running process of 0.1 can import it and keep its old modules.
"""

from __future__ import annotations

from typing import Any, NoReturn


def _refuse(self: object, *arguments: Any, **options: Any) -> NoReturn:
    """Ray checks a call against this signature, less its first parameter."""
    raise RuntimeError("The files of raykernels were upgraded, and the service was not. Run `raykernels up`.")


class _WithEveryMethod(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _refuse


def stand_in(name: str) -> type:
    """Return a class from which Ray can make a handle, but no actor."""
    return _WithEveryMethod(name, (), {"__init__": _refuse})
