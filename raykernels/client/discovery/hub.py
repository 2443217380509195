"""Exchanges the token of a JupyterHub user's server for a credential. This runs in that server."""

from __future__ import annotations

import http.client
import json
import os
import urllib.error
import urllib.request

from ...errors import AccessDenied, ClusterUnreachable, InvalidRequest
from . import access
from .access import Access

ROUTE = "api/raykernels/credential"


def exchange(gateway: str) -> Access:
    """Ask the gateway for a credential, and block until it answers. A Hub token always gets the same one."""
    if not gateway.startswith(("http://", "https://")):
        raise InvalidRequest(f"RAYKERNELS_GATEWAY must start with http:// or https://, and is {gateway!r}.")
    if not (token := os.environ.get("JUPYTERHUB_API_TOKEN")):
        raise AccessDenied(
            "RAYKERNELS_GATEWAY is set, and JUPYTERHUB_API_TOKEN is not. Run this in a server that JupyterHub "
            "started, or unset the first and use `raykernels login`."
        )
    try:
        request = urllib.request.Request(f"{gateway.rstrip('/')}/{ROUTE}", b"", method="POST")
        request.add_unredirected_header("Authorization", f"token {token.strip()}")
        with urllib.request.urlopen(request, timeout=30) as response:
            return access.from_token(json.load(response)["token"])
    except urllib.error.HTTPError as error:
        with error:
            try:
                said = json.load(error)["message"]
            except (ValueError, KeyError, TypeError):
                said = "Check that RAYKERNELS_GATEWAY is the gateway's address, with its path."
        kind = AccessDenied if error.code in (401, 403) else ClusterUnreachable
        raise kind(f"The gateway at {gateway} gave no credential (HTTP {error.code}). {said}") from None
    except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", type(error).__name__)
        raise ClusterUnreachable(f"No gateway answers at {gateway} ({cause}). Tell the Hub's operator.") from None
