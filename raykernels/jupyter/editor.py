"""Tells a restart in VS Code from coming back to a detached kernel.

To restart a kernel, VS Code kills its process and starts another, with no shutdown_request. Closing a notebook and
opening it again looks the same. Only the session id in its messages differs: a restart keeps it.
"""

from __future__ import annotations

import hashlib
import time

from .. import logs, paths
from ..client.bridge.bridge import Bridge
from ..wire import jupyter
from ..wire.jupyter import HEADER, Message
from ..wire.session import Channel

REMEMBER_FOR = 30 * 86400


def has_met(kernel: str, session: str) -> bool:
    """Note that a client's session uses this kernel, and return whether an earlier launcher noted the same."""
    folder = paths.private_dir(paths.home() / "sessions")
    note = folder / hashlib.sha256(f"{kernel} {session}".encode()).hexdigest()[:32]
    met = note.exists()
    with logs.ignoring("note the editor's session", OSError):
        note.touch()
        for other in folder.iterdir():
            if other.stat().st_mtime < time.time() - REMEMBER_FOR:
                other.unlink()
    return met


class EditorBridge(Bridge):
    """A bridge that restarts its detached kernel if its first client is one that an earlier launcher served."""

    _has_client = False

    def _from_client(self, channel: Channel, message: Message) -> None:
        if not self._has_client and not self.owned:
            self._has_client = True
            session = jupyter.loads(message[HEADER]).get("session")
            if session and has_met(self.info.id, session):
                self.begin_restart()
        super()._from_client(channel, message)
