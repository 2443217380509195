"""Makes an actor's class one that a process of any release can hold a handle to.

To make a handle, Ray unpickles the actor's class, which imports that class's module. Another release may have no
such module, and a handle that Ray makes without it takes no arguments. So Ray is given a small class that is pickled
whole. Only the actor's own process imports the real one.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

_METHODS = ("call", "watch", "carry", "collect")
"""What other processes call. Only the relay has the last two."""


def portable(kind: type) -> type:
    """Return a class of the same name, which passes its calls to an instance of `kind`."""
    module, name = kind.__module__, kind.__name__

    def construct(self: Any, *arguments: object) -> None:
        self.actor = getattr(importlib.import_module(module), name)(*arguments)

    def passing_on(method: str) -> Callable[..., Any]:
        async def pass_on(self: Any, *arguments: object) -> object:
            return await getattr(self.actor, method)(*arguments)

        pass_on.__name__ = method
        return pass_on

    methods = {method: passing_on(method) for method in _METHODS if hasattr(kind, method)}
    # Every release has this package. Unpickling imports it, in time for it to lighten the worker.
    package = sys.modules["raykernels.cluster"]
    return type(name, (), {"__module__": module, "__init__": construct, "package": package, **methods})
