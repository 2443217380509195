"""The service's state on the head's disk: its config, keys, records and blobs. It outlasts Ray."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import msgspec
import zmq
from msgspec import Struct

from .. import logs, paths
from ..config import Config, decode_value, encode_value
from ..errors import InvalidRequest
from ..wire.slots import actor_of
from ..wire.users import Credential

log = logging.getLogger(__name__)
KEEP_PACKAGES = 30 * 86400
_BLOB = re.compile(r"(packages|snapshots|forks|history|runs|checkpoints|checkpoints/\w{1,32})/\w[\w.+!-]{0,200}", re.A)
_UPLOAD = re.compile(r"(kernel-\w{1,32}\.)?[A-Za-z0-9]{1,64}", re.A)


class Secrets(Struct, frozen=True):
    """The secret Curve keys of the relay, and of the two roles that it admits without a credential."""

    relay: str
    administrator: str
    actors: str
    version: int = 1


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def secrets(self) -> Secrets:
        file = self.folder / "keys.json"
        if not file.exists():
            keys = [zmq.curve_keypair()[1].decode() for _ in range(3)]
            if failures := self.replace({file.name: msgspec.json.encode(Secrets(*keys))}):  # type: ignore[arg-type]
                raise InvalidRequest(failures[file.name])
        try:
            return msgspec.json.decode(file.read_bytes(), type=Secrets)
        except (OSError, ValueError) as error:
            raise InvalidRequest(
                f"The relay's keys in {file} are damaged ({error}). Put that file back from a backup. If you delete "
                "it instead, every credential must be issued anew."
            ) from None

    def config(self) -> Config | None:
        """The config that the service last had, if one is stored."""
        file = self.folder / "config.json"
        try:
            return msgspec.json.decode(file.read_bytes(), type=Config, dec_hook=decode_value)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            raise InvalidRequest(
                f"The stored config {file} cannot be read ({error}). Run `raykernels up --config FILE`."
            ) from None

    def save_config(self, config: Config) -> None:
        data = msgspec.json.format(msgspec.json.encode(config, enc_hook=encode_value))
        for failure in self.replace({"config.json": data}).values():
            raise InvalidRequest(failure)

    def credentials(self) -> list[Credential]:
        """Read the credentials that have been issued, newest first. Only the relay changes them."""
        found = []
        for file in self.folder.glob("credentials/*.json"):
            try:
                found.append(msgspec.json.decode(file.read_bytes(), type=Credential))
            except (OSError, ValueError) as error:
                log.warning("%s is damaged, and lets nobody in: %s", file, error)
        return sorted(found, key=lambda credential: -credential.created)

    def replace(self, files: Mapping[str, bytes | None]) -> dict[str, str]:
        """Write each file durably, or delete it if its content is None. Returns why each that failed did."""
        failures = {}
        for name, data in files.items():
            try:
                if data is not None:
                    paths.write_private(self.folder / name, data, durable=True)
                elif (self.folder / name).exists():
                    (self.folder / name).unlink()
            except OSError as error:
                failures[name] = self._cannot_write(name, error)
        return failures

    def _cannot_write(self, name: str, error: OSError) -> str:
        return (
            f"The head could not store {name}: {error.strerror}. Make its state_dir, {self.folder}, writable, with "
            "room to spare, and try again. Running kernels go on meanwhile."
        )

    def size(self, name: str) -> int | None:
        with logs.ignoring(f"find {name}", OSError, level=logging.DEBUG):
            return self.blob(name).stat().st_size
        return None

    def blob(self, name: str) -> Path:
        if not _BLOB.fullmatch(name):
            raise InvalidRequest(f"{name[:80]!r} is not a usable name for a stored file.")
        return self.folder / name

    def put(self, name: str, upload: str, offset: int, data: bytes, last: bool) -> None:
        target = self.blob(name)
        if not _UPLOAD.fullmatch(upload):
            raise InvalidRequest("An upload's name must be letters and digits.")
        draft = self.folder / "uploads" / upload
        try:
            paths.private_dir(draft.parent)
            if last and offset and not draft.exists() and target.stat().st_size == offset + len(data):
                return  # a repeat, after the answer was lost
            with open(os.open(draft, os.O_WRONLY | (0 if offset else os.O_CREAT), 0o600), "wb") as file:
                file.seek(offset)
                file.write(data)
                if last and name.startswith(("snapshots/", "checkpoints/", "runs/")):
                    file.flush()
                    os.fsync(file.fileno())
            if last:
                draft.replace(paths.private_dir(target.parent) / target.name)
                paths.sync_folder(target.parent)
        except OSError as error:
            self.replace({f"uploads/{upload}": None})
            raise InvalidRequest(self._cannot_write(name, error)) from None

    def get(self, name: str, offset: int, size: int) -> bytes:
        try:
            with self.blob(name).open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise InvalidRequest(f"The head could not read {name}: {error.strerror}.") from None

    def drop_uploads(self, living: Callable[[], Collection[str]]) -> None:
        """Delete the uploads that an actor did not live to finish."""
        if drafts := list(self.folder.glob("uploads/kernel-*.*")):
            names = living()  # only now, so that it has every actor that has begun one
            self.replace({f"uploads/{draft.name}": None for draft in drafts if actor_of(draft.stem) not in names})

    def sweep(self) -> None:
        """Drop broken uploads, and packages that no kernel has asked for in a long time."""
        for folder, age in (("uploads", 3600), ("forks", 3600), ("packages", KEEP_PACKAGES)):
            for file in self.folder.glob(f"{folder}/*"):
                with logs.ignoring(f"sweep {file}", OSError):
                    if file.stat().st_mtime < time.time() - age:
                        file.unlink()
