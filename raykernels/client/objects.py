"""`push` and `pull`: objects into and out of a kernel, a few pieces at a time."""

from __future__ import annotations

import collections
import contextlib
import keyword
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .. import compat  # noqa: F401  (a running process of release 0.1 imports this file late)
from ..errors import InvalidRequest, RayKernelsError
from ..node.inkernel.transfer import PIECE, Incoming, Outgoing
from ..node.protocol import REPLY, REQUEST
from ..units import format_size
from ..wire.session import Channel
from . import loop

if TYPE_CHECKING:
    from .bridge.bridge import Bridge
    from .bridge.traffic import Conversation

Progress = Callable[[int, int], None]
"""A callback that is given the number of bytes transferred so far, and the total."""

_IN_FLIGHT = 4
_REPLY_TIMEOUT = 1.0


def push(bridge: Bridge, variables: Mapping[str, Any], progress: Progress | None = None) -> None:
    """Set all the variables in the kernel, or none."""
    for name in variables:
        check_variable(name)
    if not variables:
        return
    parcel = Outgoing(variables)
    if parcel.size > PIECE and (limit := bridge.info.resources.get("memory")):
        used = loop.run(bridge.describe()).usage.memory
        if used + parcel.size > limit:
            raise InvalidRequest(
                f"{', '.join(variables)} would take {format_size(parcel.size)}, and the kernel uses "
                f"{format_size(used)} of its {format_size(limit)}. Resize it first, or send less."
            )
    with _transfer(bridge) as key:
        requests = (
            ({"op": "push", "key": key, "label": None if offset else parcel.label}, parcel.piece(offset))
            for offset in range(0, parcel.size, PIECE)
        )
        with contextlib.closing(_replies(bridge, requests)) as replies:
            for count, _ in enumerate(replies, 1):
                if progress:
                    progress(min(count * PIECE, parcel.size), parcel.size)


def pull(bridge: Bridge, name: str, progress: Progress | None = None) -> Any:
    """Return a copy of the kernel's variable."""
    check_variable(name)
    with _transfer(bridge) as key:
        (first,) = _replies(bridge, [({"op": "pull", "key": key, "name": name}, ())])
        parcel = Incoming(first["content"]["label"])
        parcel.add(first["buffers"])
        requests = (({"op": "piece", "key": key, "offset": offset}, ()) for offset in range(PIECE, parcel.size, PIECE))
        with contextlib.closing(_replies(bridge, requests)) as replies:
            for reply in replies:
                parcel.add(reply["buffers"])
                if progress:
                    progress(parcel.received, parcel.size)
    return parcel.load()[name]


def check_variable(name: object) -> None:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise InvalidRequest(f"{name!r} is not a variable's name. Assign the value to a variable, and name that.")


@contextlib.contextmanager
def _transfer(bridge: Bridge) -> Iterator[str]:
    key = uuid.uuid4().hex
    try:
        yield key
    except BaseException:
        with contextlib.suppress(RayKernelsError):
            bridge.send(Channel.SHELL, REQUEST, {"op": "drop", "key": key}).close()
        raise


def _replies(
    bridge: Bridge, requests: Iterable[tuple[dict[str, Any], Sequence[memoryview]]]
) -> Generator[dict[str, Any]]:
    waiting: collections.deque[Conversation] = collections.deque()

    def oldest() -> dict[str, Any]:
        with waiting.popleft() as conversation:
            return _reply(bridge, conversation)

    try:
        for content, buffers in requests:
            waiting.append(bridge.send(Channel.SHELL, REQUEST, content, buffers=buffers))
            if len(waiting) == _IN_FLIGHT:
                yield oldest()
        while waiting:
            yield oldest()
    finally:
        for conversation in waiting:
            conversation.close()


def _reply(bridge: Bridge, conversation: Conversation) -> dict[str, Any]:
    timeout = None
    overtaken = False
    while True:
        try:
            message = conversation.next(timeout)
        except TimeoutError:
            if overtaken:
                raise InvalidRequest("Only an IPython kernel has variables to push and pull. Use files.") from None
            # Another language's kernel goes idle without a reply, and a slow link looks the same. Replies keep
            # their order, so the answer to a later request tells the two apart.
            with bridge.send(Channel.SHELL, "kernel_info_request", {}) as later:
                while later.next(None)["msg_type"] != "kernel_info_reply":
                    pass
            overtaken = True
            continue
        if message["msg_type"] == REPLY:
            if message["content"]["status"] != "ok":
                raise InvalidRequest(message["content"]["evalue"])
            return message
        if message["content"].get("execution_state") == "idle":
            timeout = _REPLY_TIMEOUT
