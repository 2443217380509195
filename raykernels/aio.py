"""The API for asyncio: `async with await aio.start() as kernel`. It takes the arguments that the blocking API does."""

from __future__ import annotations

from typing import Any

from .client import api as _api
from .client.async_kernel import AsyncKernel as Kernel
from .client.waiting import Suspending as _Suspending
from .model import KernelInfo

__all__ = ["Kernel", "get", "list_kernels", "start"]


async def start(*resources: Any, **options: Any) -> Kernel:
    """Start a kernel as `raykernels.start` does. If this is cancelled, no kernel is left."""
    return await _api.start_with(_Suspending, _api.arguments_of_start(resources, options))


async def get(name: str, namespace: str | None = None, *, cluster: str | None = None) -> Kernel:
    return await _api.attach_with(_Suspending, name, namespace, cluster)


async def list_kernels(namespace: str | None = None, *, cluster: str | None = None) -> list[KernelInfo]:
    return await _Suspending().call(lambda: _api.list_kernels(namespace, cluster=cluster))
