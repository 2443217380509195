"""The Jupyter server extension behind the JupyterLab extension.

It shows and steers the kernels that this server's provisioners hold, through their bridges. So it has the user's own
credential, and opens no link of its own to a kernel.
"""

from __future__ import annotations

from typing import Any


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    from .handlers import routes

    server.web_app.add_handlers(".*$", routes(server.base_url))
