"""Keeps the kernels' records in `state_dir`, and says what is wrong with what is stored there."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping
from typing import get_args

import msgspec

from ...config import decode_value, encode_value
from ...errors import InvalidRequest
from ...model import State
from ...net.retry import Backoff
from ...net.tasks import TaskGroup, within
from ...policy.registry import Record
from ...wire.health import Check
from ...wire.runs import Stored, blob_of
from ..store import Store

log = logging.getLogger(__name__)

SNAPSHOT_PARTS = ("launch", "variables", "files", "wheels", "link")


class Records:
    """Writes happen in the background, and one that fails is tried again until it succeeds or is outdated.

    A running kernel can be rebuilt from its actor. A hibernated one has none, so its record is stored twice.
    """

    def __init__(self, store: Store, tasks: TaskGroup) -> None:
        self._store, self._tasks = store, tasks
        self._unwritten: dict[str, bytes | None] = {}
        """What each file should hold, or None if it should be deleted."""
        self._writing = asyncio.Lock()
        self._queued = asyncio.Event()
        self.write_problem: str | None = None
        self.damaged: dict[str, str] = {}
        """For each kernel whose record could not be read, what is wrong with it."""
        tasks.spawn(self._keep_writing())

    def load(self) -> dict[str, Record]:
        records: dict[str, Record] = {}
        for file in [
            *sorted(self._store.folder.glob("snapshots/*.record")),
            *self._store.folder.glob("records/*.json"),
        ]:
            try:
                records[file.stem] = msgspec.json.decode(file.read_bytes(), type=Record, dec_hook=decode_value)
            except (OSError, ValueError) as error:
                self.damaged[file.stem] = f"The record {file} is damaged ({error})."
                log.warning("%s", self.damaged[file.stem])
        return records

    def save(self, record: Record) -> None:
        data = msgspec.json.encode(record, enc_hook=encode_value)
        self._queue(f"records/{record.id}.json", data)
        self._queue(f"snapshots/{record.id}.record", data if record.state == State.hibernated else None)

    def drop_snapshot(self, kernel: str) -> None:
        for part in SNAPSHOT_PARTS:
            self._queue(f"snapshots/{kernel}.{part}", None)

    def drop_files_of_run(self, kernel: str) -> None:
        self._queue(blob_of(kernel, "files"), None)

    def forget(self, kernel: str) -> None:
        self._queue(f"records/{kernel}.json", None)
        for part in get_args(Stored):
            self._queue(blob_of(kernel, part), None)
        self.damaged.pop(kernel, None)

    def _queue(self, name: str, data: bytes | None) -> None:
        self._unwritten[name] = data
        self._queued.set()

    async def flush(self, kernel: str = "") -> None:
        """Return once what is queued for `kernel`, or for all, is on the disk. Raise if it cannot be written."""
        await asyncio.shield(self._tasks.spawn(self._write(kernel)))  # a cancelled write could land after a later one

    async def _write(self, kernel: str) -> None:
        async with self._writing:
            files = {name: data for name, data in self._unwritten.items() if kernel in name}
            failures = await asyncio.to_thread(self._store.replace, files) if files else {}
            for name, data in files.items():
                if name not in failures and self._unwritten[name] is data:
                    del self._unwritten[name]
            if failures:
                self.write_problem = next(iter(failures.values()))
                raise InvalidRequest(self.write_problem)
            if not self._unwritten:
                self.write_problem = None

    async def _keep_writing(self) -> None:
        backoff = Backoff("write the kernels' records", 0.1, 2)
        while await within(None, self._queued):
            self._queued.clear()
            await backoff.retry(lambda: self._write(""), InvalidRequest)
            backoff.reset()

    def snapshot_sizes(self, kernel: str) -> dict[str, int]:
        sizes = {part: self._store.size(f"snapshots/{kernel}.{part}") for part in SNAPSHOT_PARTS}
        return {part: size for part, size in sizes.items() if size is not None}

    def snapshot_damage(self, record: Record) -> dict[str, str]:
        """What is wrong with each part of a hibernated kernel's snapshot that is not as it was stored."""
        found = self.snapshot_sizes(record.id)
        return {
            part: f"{self._store.folder}/snapshots/{record.id}.{part} has {found.get(part, 0)} of its {size} bytes"
            for part, size in record.snapshot.items()
            if found.get(part) != size
        }

    def check(self, records: Mapping[str, Record], others: list[str]) -> Check | None:
        """The doctor's verdict on `state_dir`, if anything is or was wrong there."""
        failures = [*filter(None, [self.write_problem]), *others]
        failures += [damage for kernel, damage in self.damaged.items() if kernel not in records]
        for record in records.values():
            if record.state == State.hibernated and (damage := self.snapshot_damage(record)):
                name = f"{record.info.namespace}/{record.info.name}"
                failures.append(f"The snapshot of the kernel {name} is damaged: {'; '.join(damage.values())}.")
        mended = [f"{damage} It was rebuilt." for kernel, damage in self.damaged.items() if kernel in records]
        return (
            Check("state", "fail" if failures else "warn", " ".join(failures + mended)) if failures or mended else None
        )
