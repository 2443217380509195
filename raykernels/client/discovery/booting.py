"""Runs the parts that need Ray in other processes, so that this one never imports it."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import filelock
import msgspec

from ... import config, paths
from ...cluster.bootstrap.orders import EMBEDDED_LABEL, QUIET, Order, Outcome
from ...errors import ClusterUnreachable
from ...net.connection import whoami
from ...policy.versions import check_ray
from ...wire.calls import decode, encode

START_WITHIN = 180
URL = ("http://", "https://")
_ORPHAN = "import subprocess, sys; print(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid)"
"""Starts a command and exits. VS Code kills every descendant of a kernel at its restart, but cannot find an orphan."""
_OF_THE_USERS_JOB = ("RAY_ADDRESS", "RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_RUNTIME_ENV_HOOK")


def python_running(module: str) -> list[str]:
    """Return a command that calls `main` in one of our modules, in this very copy of raykernels."""
    code = "import sys; sys.path[0] = sys.argv[1]; import raykernels; del sys.path[0]; "
    return [sys.executable, "-c", f"{code}from raykernels.{module} import main; main()", str(Path(__file__).parents[3])]


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a process that starts or joins a Ray cluster as a job of its own."""
    kept = {name: value for name, value in os.environ.items() if name not in _OF_THE_USERS_JOB}
    # Ray 2.60 starts a local cluster with a token, but sends none to an address unless told to.
    has_file = os.path.exists(os.path.expanduser("~/.ray/auth_token"))
    if has_file or kept.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        kept.setdefault("RAY_AUTH_MODE", "token")
    return {**kept, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAYKERNELS_HOME": str(paths.home()), **extra}


def listening(address: str) -> bool:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def _require_ray(purpose: str) -> None:
    import importlib.metadata

    advice = "Use a cluster by its dashboard, which needs no Ray here: `raykernels up --address http://HEAD:8265`."
    try:
        check_ray(importlib.metadata.version("ray"), "This machine")
    except importlib.metadata.PackageNotFoundError:
        raise ClusterUnreachable(f"{purpose} needs Ray, which is not installed here. {advice}") from None
    except ClusterUnreachable as error:
        raise ClusterUnreachable(f"{error} {advice}") from None


def check_embedded() -> None:
    """Raise if this machine cannot run an embedded cluster."""
    if system := {"win32": "Windows", "darwin": "macOS"}.get(sys.platform):
        linux = "in WSL" if system == "Windows" else "in a Linux container"
        raise ClusterUnreachable(
            f"No cluster was given, and an embedded one cannot run on {system}, since kernels need Linux. Connect to "
            f"one with `raykernels up --address http://HEAD:8265` or `raykernels login`, or run raykernels {linux}."
        )
    _require_ray("An embedded cluster")


def boot(order: Order, *, embedded: bool = False) -> Outcome:
    if order.address.startswith(URL):
        from . import jobs

        return _checked(jobs.boot(order))
    _require_ray(f"The address {order.address}")
    if not listening(order.address):  # Ray would keep trying for minutes
        raise ClusterUnreachable(f"No Ray cluster answers at {order.address}. Check the address, and that it is up.")
    # Ray puts its driver's folder on the workers' import path, so that folder must be empty.
    with tempfile.TemporaryDirectory() as nowhere:
        done = subprocess.run(
            python_running("cluster.bootstrap.boot"),
            input=encode(order),
            capture_output=True,
            cwd=nowhere,
            env=environment(QUIET if embedded else {}),
        )
    if not done.stdout:
        last = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        raise ClusterUnreachable(f"Talking to Ray at {order.address} failed: {''.join(last)}")
    return _checked(decode(done.stdout, Outcome))


def _checked(outcome: Outcome) -> Outcome:
    if outcome.failure:
        raise outcome.failure.error()
    return outcome


def local_ray(*, scan: bool) -> str | None:
    """Return the address of the Ray that `ray start` last started here or, with `scan`, of any that this user runs."""
    if not scan:
        root = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
        try:
            address = Path(root, "ray/ray_current_cluster").read_text().strip()
        except OSError:
            return None
        return address if listening(address) else None
    if sys.platform == "win32":  # no Ray there can run kernels
        return None
    import psutil

    user = psutil.Process().username()
    for process in psutil.process_iter(["name"]):
        try:
            if process.info["name"] == "raylet" and process.username() == user:
                command = " ".join(process.cmdline())
                if EMBEDDED_LABEL not in command and (found := re.search(r"--gcs-address=(\S+)", command)):
                    return found[1]
        except psutil.Error:
            continue
    return None


class Embedded:
    """The Ray that we run ourselves when there is no other."""

    def __init__(self) -> None:
        self.folder = paths.private_dir(paths.home() / "embedded")
        self._outcome_file = self.folder / "door"  # The head writes its relay's endpoint here, or why it failed.

    def _alive(self) -> bool:
        try:
            with filelock.FileLock(self.folder / "running", timeout=0):
                return False
        except filelock.Timeout:
            return True

    def _outcome(self) -> Outcome | None:
        try:
            return decode(self._outcome_file.read_bytes(), Outcome)
        except FileNotFoundError:
            return None

    def running(self) -> Outcome | None:
        outcome = self._outcome()
        return outcome if outcome and not outcome.failure and self._alive() else None

    def has_hibernated_kernels(self) -> bool:
        return any(self.folder.glob("state/snapshots/*"))

    def remember(self, outcome: Outcome, settings: config.Config | None) -> None:
        """Save the relay's endpoint and the config. The config is used again when this Ray next starts."""
        paths.write_private(self._outcome_file, encode(outcome))
        if settings:
            paths.write_private(
                self.folder / "config.json", msgspec.json.encode(settings, enc_hook=config.encode_value)
            )

    def start(self, settings: config.Config | None = None, *, warm: bool = False) -> Outcome:
        check_embedded()
        with filelock.FileLock(self.folder / "starting"):
            if outcome := self.running():
                return outcome
            self.wait_until_stopped()
            if settings is None and (file := self.folder / "config.json").exists():
                settings = msgspec.json.decode(file.read_bytes(), type=config.Config, dec_hook=config.decode_value)
            try:
                return self._launch(settings, warm)
            except ClusterUnreachable as error:
                # A raylet gives its agents 15 s, which a loaded machine with cold files can miss.
                if "timed out during startup" not in str(error):
                    raise
                return self._launch(settings, warm)

    def _launch(self, settings: config.Config | None, warm: bool) -> Outcome:
        import psutil

        self._outcome_file.unlink(missing_ok=True)
        with open(log := self.folder / "log", "wb") as output:
            starter = subprocess.Popen(
                [sys.executable, "-ISc", _ORPHAN, *python_running("cluster.bootstrap.embedded")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                cwd=paths.private_dir(self.folder / "empty"),
                env=environment(QUIET),
                start_new_session=True,
            )
        pid = int(starter.communicate(encode(Order("", settings, warm=warm, by=whoami())))[0])
        head = psutil.Process(pid)

        def has_exited() -> bool:
            try:
                return head.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        deadline = time.monotonic() + START_WITHIN
        while (outcome := self._outcome()) is None:
            if has_exited() or time.monotonic() > deadline:
                with contextlib.suppress(psutil.NoSuchProcess):
                    head.terminate()
                last = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])
                raise ClusterUnreachable(
                    f"The embedded Ray did not start: {last} If this machine is busy, try again. {log} has more."
                )
            time.sleep(0.05)
        return _checked(outcome)

    def wait_until_stopped(self) -> None:
        try:
            with filelock.FileLock(self.folder / "running", timeout=60):
                pass
        except filelock.Timeout:
            raise ClusterUnreachable(f"The embedded Ray is stuck as it stops. See {self.folder / 'log'}.") from None
