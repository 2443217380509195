"""The audit log: a file of JSON lines for each day, in `state_dir/audit/`. The relay and the controller append to it.

An event holds names, ids and the service's own messages. It never holds a key, a cell, an output or a variable.
"""

from __future__ import annotations

import datetime
import logging
import os
import time
from collections import Counter
from pathlib import Path

import msgspec

from .. import logs, paths
from ..wire.calls import Failure, Return, sendable
from ..wire.operating import AuditEvent, AuditPage, ReadAudit
from ..wire.service import Principal

log = logging.getLogger(__name__)

REFUSALS = ("AccessDenied", "QuotaExceeded", "Infeasible", "IsolationUnavailable")
MOST_A_MINUTE = 60
"""How many events of one kind a user, a kernel or a stranger may cause in a minute. The rest are only counted."""
PAGE = 2**20
_LIMITED = ("refused", "kernel.")


def _stamp(moment: float) -> str:
    when = datetime.datetime.fromtimestamp(moment, datetime.timezone.utc)
    return when.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def who(principal: Principal | None) -> str:
    if principal is None:
        return "unknown"
    if principal.grant:
        return f"user {principal.namespace}" if principal.namespace else "gateway"
    return "service" if principal.service else "administrator"


class Audit:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "audit"
        self._minute = 0
        self._counts: Counter[tuple[str, str]] = Counter()
        self.problem: str | None = None
        """Why the last event could not be written, if it could not."""

    def record(self, event: str, principal: Principal | None, namespace: str | None = None, **details: object) -> None:
        """Append an event. `principal` is None for a peer that was not let in. A failure is logged, and not raised."""
        self.count_omitted()
        actor = who(principal)
        if actor != "administrator" and event.startswith(_LIMITED):
            self._counts[actor, event] += 1
            if self._counts[actor, event] > MOST_A_MINUTE:
                return
        known = principal or Principal()
        credential = known.grant.credential if known.grant else ""
        texts = {name: sendable(str(value))[:1000] for name, value in details.items() if value not in (None, "")}
        self._append(
            AuditEvent(
                1, _stamp(time.time()), event, actor, credential, known.login, known.address, namespace or "", texts
            )
        )

    def record_refusal(self, operation: str, principal: Principal, answer: Return | Failure) -> None:
        """Append an event if the answer says that the caller may not have what it asked for."""
        if isinstance(answer, Failure) and answer.kind in REFUSALS:
            details = {"operation": operation[:80], "error": answer.kind, "message": answer.message}
            self.record("refused", principal, principal.namespace, **details)

    def count_omitted(self) -> None:
        """Once a minute is over, record how many of its events were past the limit."""
        if (minute := int(time.time() // 60)) != self._minute:
            self._minute = minute
            counts, self._counts = self._counts, Counter()
            for (actor, event), count in counts.items():
                if count > MOST_A_MINUTE:
                    details = {"count": str(count - MOST_A_MINUTE)}
                    self._append(AuditEvent(1, _stamp(time.time()), f"{event}.omitted", actor, details=details))

    def _append(self, event: AuditEvent) -> None:
        line, file = msgspec.json.encode(event) + b"\n", self._folder / f"{event.time[:10]}.jsonl"
        try:
            paths.private_dir(self._folder)
            with open(os.open(file, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "ab+", buffering=0) as stream:
                # A full disk or a loss of power may have cut the last line short.
                is_cut = (size := stream.tell()) and os.pread(stream.fileno(), 1, size - 1) != b"\n"
                if stream.write(b"\n" + line if is_cut else line) < len(line):
                    raise OSError(0, "the disk is full")
            self.problem = None
        except OSError as error:
            self.problem = f"The audit log {file} cannot be written: {error.strerror}."
            log.warning("%s It lacks this event: %s", self.problem, line.decode().strip())

    def read(self, op: ReadAudit) -> AuditPage:
        """Return the events in about a mebibyte of the log, oldest first. This blocks."""
        since = _stamp(op.since)
        first, offset = op.cursor or (since[:10], 0)
        events, room = [], PAGE
        for file in sorted(file for file in self._folder.glob("*.jsonl") if file.stem >= first):
            with file.open("rb") as stream:
                stream.seek(offset if file.stem == first else 0)
                while line := stream.readline():
                    with logs.ignoring(f"read a line of {file}", ValueError):
                        event = msgspec.json.decode(line, type=AuditEvent)
                        is_theirs = op.namespace in (None, event.namespace)
                        if event.time >= since and is_theirs and event.event.startswith(op.event):
                            events.append(event)
                    if (room := room - len(line)) <= 0:
                        return AuditPage(events, (file.stem, stream.tell()))
        return AuditPage(events)

    def expire(self, keep: float) -> None:
        """Delete the days that ended more than `keep` seconds ago. Zero keeps them all."""
        oldest = _stamp(max(0, time.time() - keep))[:10]
        for file in self._folder.glob("*.jsonl") if keep else ():
            if file.stem < oldest:
                with logs.ignoring(f"delete {file}", OSError):
                    file.unlink()
