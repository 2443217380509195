"""The sums of what kernels have used, in SQLite. Every method blocks.

No kernel has a row of its own. Amounts are added to a row for their hour and a row for their day, so a year of any
number of kernels has at most one row for each namespace, profile and day.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ... import paths
from ...errors import RayKernelsError
from ...wire.operating import UsageKey, UsageRow

VERSION = 1
HOUR, DAY = 3600, 86400
KEEP_HOURS = 35 * DAY
_TABLES = {"hours": HOUR, "days": DAY}
_AMOUNTS = tuple(name for name in UsageRow.__struct_fields__ if name not in ("namespace", "profile", "day"))
_COUNTS = ("starts", "waits", "deaths")


class Key(NamedTuple):
    """`resource` names a custom resource, whose row has only `other_hours_reserved`. It is empty in other rows."""

    start: int
    namespace: str
    profile: str
    resource: str = ""


class UsageTable:
    def __init__(self, state_dir: Path) -> None:
        self.file = state_dir / "usage.sqlite"

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            paths.private_dir(self.file.parent)
            if not self.file.exists():  # SQLite would make it readable by everybody
                os.close(os.open(self.file, os.O_CREAT, 0o600))
            with contextlib.closing(sqlite3.connect(self.file, timeout=30)) as database, database:
                self._prepare(database)
                yield database
        except (OSError, sqlite3.Error) as error:
            raise RayKernelsError(
                f"The head cannot use {self.file}: {error}. Make its state_dir writable. Put a damaged file back from "
                "a backup, or delete it to count anew."
            ) from None

    @staticmethod
    def _prepare(database: sqlite3.Connection) -> None:
        [version] = database.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise sqlite3.DatabaseError("a newer raykernels wrote it")
        if version == 0:
            keys = "start INTEGER, namespace TEXT, profile TEXT, resource TEXT"
            amounts = ", ".join(f"{name} NUMERIC" for name in _AMOUNTS)
            for table in _TABLES:
                database.execute(
                    f"CREATE TABLE IF NOT EXISTS {table} ({keys}, {amounts}, PRIMARY KEY ({', '.join(Key._fields)})) "
                    "WITHOUT ROWID"
                )
            database.execute(f"PRAGMA user_version = {VERSION}")

    def add(self, amounts: Mapping[Key, Mapping[str, float]]) -> None:
        """Add all of the amounts, or raise and add none."""
        marks = ", ".join("?" * (len(Key._fields) + len(_AMOUNTS)))
        sums = ", ".join(f"{name} = {name} + excluded.{name}" for name in _AMOUNTS)
        with self._transaction() as database:
            for table, span in _TABLES.items():
                database.executemany(
                    f"INSERT INTO {table} VALUES ({marks}) ON CONFLICT ({', '.join(Key._fields)}) DO UPDATE SET {sums}",
                    (
                        (key.start // span * span, *key[1:], *(row.get(name, 0) for name in _AMOUNTS))
                        for key, row in amounts.items()
                    ),
                )

    def sums(self, since: float, by: Sequence[UsageKey], namespace: str | None) -> tuple[int, list[UsageRow]]:
        """Return when the sums begin, which is at the start of the hour or the day that has `since`, and the sums."""
        span = HOUR if since > time.time() - KEEP_HOURS + HOUR else DAY
        first = int(since // span * span)
        bounds = {"first": first, "midnight": -(-first // DAY) * DAY, "namespace": namespace}
        keys = ", ".join([*(f"start / {DAY}" if key == "day" else key for key in by), "resource"])
        select = f"SELECT {keys}, {', '.join(f'total({name})' for name in _AMOUNTS)}"
        theirs = "" if namespace is None else " AND namespace = :namespace"
        rows: dict[tuple[str | int, ...], UsageRow] = {}
        with self._transaction() as database:
            for source in ("hours WHERE start >= :first AND start < :midnight", "days WHERE start >= :midnight"):
                for found in database.execute(f"{select} FROM {source}{theirs} GROUP BY {keys}", bounds):
                    row = rows.get(group := found[: len(by)]) or rows.setdefault(group, _empty_row(by, group))
                    _add_to(row, found[len(by)], found[len(by) + 1 :])
        return first, [rows[group] for group in sorted(rows)]

    def expire(self, keep: float) -> None:
        """Delete the days that ended more than `keep` seconds ago. Zero keeps them all."""
        with self._transaction() as database:
            oldest_day = (time.time() - keep) // DAY * DAY if keep else 0
            database.execute("DELETE FROM days WHERE start < ?", [oldest_day])
            database.execute("DELETE FROM hours WHERE start < ?", [max(oldest_day, time.time() - KEEP_HOURS)])


def _empty_row(by: Sequence[UsageKey], group: Sequence[str | int]) -> UsageRow:
    row = UsageRow()
    for key, value in zip(by, group, strict=True):
        setattr(row, key, time.strftime("%Y-%m-%d", time.gmtime(int(value) * DAY)) if key == "day" else value)
    return row


def _add_to(row: UsageRow, resource: str, amounts: Sequence[float]) -> None:
    for name, amount in zip(_AMOUNTS, amounts, strict=True):
        if name != "other_hours_reserved":
            total = getattr(row, name) + amount
            setattr(row, name, round(total) if name in _COUNTS else round(total, 6))
        elif resource:
            row.other_hours_reserved[resource] = round(row.other_hours_reserved.get(resource, 0) + amount, 6)
