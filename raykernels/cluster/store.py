"""The service's state on the head's disk: keys, records and blobs. It outlasts Ray."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import re
import time
from collections.abc import Callable, Collection
from pathlib import Path

import filelock
import msgspec
import psutil
import zmq
from msgspec import Struct

from .. import paths
from ..config import Config
from ..errors import InvalidRequest
from ..policy.registry import Record

log = logging.getLogger(__name__)
KEEP_PACKAGES = 30 * 86400
_BLOB = re.compile(r"(packages|snapshots|history)/\w[\w.+!-]{0,200}", re.A)
_UPLOAD = re.compile(r"(kernel-\w{1,32}\.)?[A-Za-z0-9]{1,64}", re.A)


class Secrets(Struct, frozen=True):
    """Curve secret keys."""

    relay: str
    administrator: str
    actors: str
    version: int = 1


def claim_state_dir(config: Config) -> Path:
    """A state folder that no other running Ray cluster on this machine uses."""
    raylet = psutil.Process(int(os.environ.get("RAY_RAYLET_PID") or os.getppid()))
    ours = f"{raylet.pid} {_started(raylet.pid)}"
    numbered = (paths.home() / "state" / str(number) for number in itertools.count(1))
    for folder in [Path(config.state_dir)] if config.state_dir else numbered:
        try:
            folder = paths.private_dir(folder)
            with filelock.FileLock(folder / "lock"):
                user = (folder / "user").read_text() if (folder / "user").exists() else ours
                pid, _, started = user.partition(" ")
                if user == ours or _started(int(pid)) != started:
                    paths.write_private(folder / "user", ours.encode())
                    return folder
        except OSError as error:
            raise InvalidRequest(f"The head cannot use {folder}: {error.strerror}. Set another state_dir.") from None
    raise InvalidRequest(f"Another Ray cluster is using the state_dir {config.state_dir}. Give each its own.")


def _started(pid: int) -> str | None:
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return f"{process.create_time() - psutil.boot_time():.2f}"
    return None


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def secrets(self) -> Secrets:
        file = self.folder / "keys.json"
        if not file.exists():
            keys = [zmq.curve_keypair()[1].decode() for _ in range(3)]
            paths.write_private(file, msgspec.json.encode(Secrets(*keys)))  # type: ignore[arg-type]
        return msgspec.json.decode(file.read_bytes(), type=Secrets)

    def records(self) -> list[Record]:
        records = []
        for file in self.folder.glob("records/*.json"):
            try:
                records.append(msgspec.json.decode(file.read_bytes(), type=Record))
            except msgspec.DecodeError as error:
                log.warning("%s is damaged, and is left alone: %s", file, error)
        return sorted(records, key=lambda record: record.since)

    def save(self, record: Record) -> None:
        try:
            paths.write_private(self.folder / f"records/{record.id}.json", msgspec.json.encode(record))
        except OSError as error:
            log.warning("The record of %s could not be saved: %s", record.id, error)

    def forget(self, kernel: str) -> None:
        for name in (f"records/{kernel}.json", f"history/{kernel}"):
            (self.folder / name).unlink(missing_ok=True)

    def drop_snapshot(self, kernel: str) -> None:
        for part in ("launch", "variables", "link"):
            self.blob(f"snapshots/{kernel}.{part}").unlink(missing_ok=True)

    def blob(self, name: str) -> Path:
        if not _BLOB.fullmatch(name):
            raise InvalidRequest(f"{name[:80]!r} is not a usable name for a stored file.")
        return self.folder / name

    def put(self, name: str, upload: str, offset: int, data: bytes, last: bool) -> None:
        target = self.blob(name)
        if not _UPLOAD.fullmatch(upload):
            raise InvalidRequest("An upload's name must be letters and digits.")
        draft = paths.private_dir(self.folder / "uploads") / upload
        try:
            if last and offset and not draft.exists() and target.stat().st_size == offset + len(data):
                return  # a repeat, after the answer was lost
            with open(os.open(draft, os.O_WRONLY | (0 if offset else os.O_CREAT), 0o600), "wb") as file:
                file.seek(offset)
                file.write(data)
                if last and name.startswith("snapshots/"):
                    file.flush()
                    os.fsync(file.fileno())
            if last:
                draft.replace(paths.private_dir(target.parent) / target.name)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise InvalidRequest(f"The head could not store {name}: {error.strerror}. Check {self.folder}.") from None

    def get(self, name: str, offset: int, size: int) -> bytes:
        try:
            with self.blob(name).open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise InvalidRequest(f"The head could not read {name}: {error.strerror}.") from None

    def drop_uploads(self, living: Callable[[], Collection[str]]) -> None:
        """Those that an actor did not live to finish."""
        if drafts := list(self.folder.glob("uploads/kernel-*.*")):
            names = living()  # only now, so that it has every actor that has begun one
            for draft in drafts:
                if draft.stem not in names:
                    draft.unlink(missing_ok=True)

    def sweep(self) -> None:
        """Drop broken uploads, and packages that no kernel has asked for in a long time."""
        for folder, age in (("uploads", 3600), ("packages", KEEP_PACKAGES)):
            for file in self.folder.glob(f"{folder}/*"):
                with contextlib.suppress(OSError):
                    if file.stat().st_mtime < time.time() - age:
                        file.unlink()
