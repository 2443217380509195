"""The HTTP gateway. It serves Jupyter's gateway protocol, and exchanges JupyterHub's tokens for credentials."""

from __future__ import annotations

from typing import Any


def __getattr__(name: str) -> Any:
    if name == "WebsocketConnection":  # for a user's server, which needs nothing else from here
        from .connection import WebsocketConnection

        return WebsocketConnection
    raise AttributeError(name)
