"""Runs an order on a cluster through Ray's Jobs API. It needs no Ray here, and any Python.

`cluster.bootstrap.job` is the other end.
"""

from __future__ import annotations

import base64
import hashlib
import http.client
import io
import json
import os
import re
import ssl
import time
import urllib.error
import urllib.request
import uuid
import zipfile
from pathlib import Path
from typing import Any

from ... import __version__, logs
from ...cluster.bootstrap import job
from ...cluster.bootstrap.inspection import PACKAGE, requirements
from ...cluster.bootstrap.orders import Order, Outcome
from ...errors import AccessDenied, ClusterUnreachable, InvalidRequest, RayKernelsError
from ...policy.versions import check_ray
from ...wire.calls import decode, encode
from ..terminal import say

FINISH_WITHIN = 1800
"""Long enough for pip to install our dependencies twice: for the job, and for the service."""
# A job's PATH need not have the Python that Ray runs in. Its grandparent is the raylet, whose command line names it.
_RAYS_PYTHON = (
    r"raylet=$(sed -n 's/^PPid:\s*//p' /proc/$PPID/status); "
    r"python=$(tr '\0' '\n' </proc/$raylet/cmdline | sed -n 's/^--python_worker_command=\(\S*\).*/\1/p'); "
    '"${python:-python}"'
)


def _token() -> str | None:
    """Return Ray's token, from where Ray itself looks."""
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
    try:
        return file.read_text(encoding="utf-8-sig").strip()
    except FileNotFoundError:
        return None
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise AccessDenied(f"Ray's token cannot be read from {file}: {cause}. Copy it from the head again.") from None


def _headers_for_ingress() -> dict[str, str]:
    try:
        return {name.title(): str(text) for name, text in json.loads(os.environ.get("RAY_JOB_HEADERS", "{}")).items()}
    except (ValueError, AttributeError):
        raise InvalidRequest('RAY_JOB_HEADERS must be a JSON object, such as {"Cookie": "..."}.') from None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would take the token to another address."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


class Dashboard:
    """The HTTP API of one Ray head."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._headers = _headers_for_ingress()
        self._sent_token = False
        self._opener = urllib.request.build_opener(_NoRedirects)

    def _send(self, method: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        """Return the status, and the answer's body or a redirect's target."""
        headers = {"Content-Type": "application/json" if method == "POST" else "application/octet-stream"}
        request = urllib.request.Request(f"{self._url}/api/{path}", body, headers | self._headers, method=method)
        try:
            with self._opener.open(request, timeout=120) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.headers.get("Location", "").partition("?")[0].encode() or error.read()
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            advice = "Check the address. The head must be started with --dashboard-host=0.0.0.0, or its port forwarded."
            if isinstance(cause, ssl.SSLCertVerificationError):
                advice = "Use the name in its certificate, and set SSL_CERT_FILE to the authority that signed it."
            raise ClusterUnreachable(f"No Ray dashboard answers at {self._url}: {cause}. {advice}") from None
        except ValueError:  # its text would quote the header
            raise AccessDenied("Ray's token or RAY_JOB_HEADERS has a line break or a stray sign. Mend it.") from None

    def call(self, method: str, path: str, body: bytes | None = None, *, may_be_missing: bool = False) -> bytes | None:
        status, answer = self._send(method, path, body)
        # The token is sent only when it is asked for, since a head that has none refuses one.
        if status == 401 and not self._sent_token and (token := _token()):
            self._headers["X-Ray-Authorization"] = f"Bearer {token}"  # for a proxy that uses up the usual header
            self._headers.setdefault("Authorization", f"Bearer {token}")
            self._sent_token = True
            status, answer = self._send(method, path, body)
        if status < 300:
            return answer
        if status == 404 and may_be_missing:
            return None
        if status in (401, 403):
            problem = "refuses this machine's token" if self._sent_token else "wants a token"
            raise AccessDenied(
                f"{self._url} {problem} (HTTP {status}). Copy the head's ~/.ray/auth_token to the same place here, or "
                "set RAY_AUTH_TOKEN. Put what an ingress needs in RAY_JOB_HEADERS."
            )
        said = _last_line(answer.decode(errors="replace"))
        if status < 400:
            said = f"It redirects to {said}. Give the final address, or put its login in RAY_JOB_HEADERS."
        elif status == 404:
            said = "Give the address of Ray's dashboard, with the ingress's path. The head needs ray[default]."
        elif status == 413:
            said = f"Let the ingress accept a request of {len(body or b'')} bytes."
        raise ClusterUnreachable(f"{self._url} answered {method} /api/{path} with HTTP {status}. {said}")

    def get(self, path: str, key: str) -> Any:
        try:
            return json.loads(self.call("GET", path) or b"")[key]
        except (ValueError, KeyError, TypeError):
            raise ClusterUnreachable(
                f"What answers at {self._url} is not Ray's dashboard. Check the address and its path."
            ) from None

    def upload(self, data: bytes) -> str:
        """Put `data` in Ray's store of packages, and return its URI."""
        name = f"_ray_pkg_{hashlib.sha256(data).hexdigest()[:32]}.zip"
        # Asking for it also has Ray delete it, once it has been unused for ten minutes.
        if self.call("GET", f"packages/gcs/{name}", may_be_missing=True) is None:
            self.call("PUT", f"packages/gcs/{name}", data)
        return f"gcs://{name}"

    def run(self, command: str, runtime_env: dict[str, Any]) -> str:
        """Run a job to its end, and return its output. One that failed is left for the operator to look at."""
        name = f"raykernels-{uuid.uuid4().hex[:12]}"
        submission = {"submission_id": name, "entrypoint": command, "runtime_env": runtime_env}
        self.call("POST", "jobs/", json.dumps(submission).encode())
        deadline = time.monotonic() + FINISH_WITHIN
        while (status := self.get(f"jobs/{name}", "status")) in ("PENDING", "RUNNING") and time.monotonic() < deadline:
            time.sleep(0.25)
        if status != "SUCCEEDED":
            said = _last_line(self.get(f"jobs/{name}", "message") or "")
            advice = " Install raykernels in the nodes' image." * ("pip" in runtime_env)
            raise ClusterUnreachable(f"The Ray job {name} is {status}: {said}{advice} `ray job logs {name}` has more.")
        output = str(self.get(f"jobs/{name}/logs", "logs"))
        with logs.ignoring(f"delete the job {name}", RayKernelsError):
            self.call("DELETE", f"jobs/{name}")
        return output


def _last_line(text: str) -> str:
    return "".join(text.strip().splitlines()[-1:])[:300]


def _this_package() -> bytes:
    """Return a zip file of this copy of raykernels, with the metadata that lists its requirements."""
    metadata = ["Metadata-Version: 2.1", "Name: raykernels", f"Version: {__version__}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements()]
    files = {"raykernels.dist-info/METADATA": "\n".join(metadata).encode()}
    files |= {file.relative_to(PACKAGE.parent).as_posix(): file.read_bytes() for file in PACKAGE.rglob("*.py")}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def boot(order: Order) -> Outcome:
    dashboard = Dashboard(order.address)
    check_ray(str(dashboard.get("version", "ray_version")), f"The cluster at {order.address}")
    key = os.urandom(job.KEY_SIZE)

    def submit(python: str, **runtime_env: Any) -> str:
        runtime_env["working_dir"] = dashboard.upload(_this_package())
        return dashboard.run(f"{python} -m {job.__name__} {dashboard.upload(key + encode(order))}", runtime_env)

    output = submit(_RAYS_PYTHON)
    if lacking := re.search(rf"{job.MISSING}(.*)", output):
        packages = json.loads(lacking[1])
        say(f"The head lacks {', '.join(packages)}, so Ray has pip install them. That can take minutes.")
        output = submit("python", pip={"packages": packages, "pip_check": False})
    if not (answer := re.search(rf"{job.OUTCOME}(\S+)", output)):
        raise ClusterUnreachable(f"The job on the head gave no answer. Its last line was: {_last_line(output)}")
    return decode(job.masked(base64.b64decode(answer[1]), key), Outcome)
