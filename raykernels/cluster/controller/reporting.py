"""The controller's answers about the past: usage, and the audit log."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter

from ...checkpoints import retention
from ...errors import InvalidRequest
from ...model import Grant, Request, State
from ...net.rpc import handler
from ...policy.reconfiguring import limits_of
from ...wire.operating import AuditPage, QuotaUse, ReadAudit, ReadUsage, UsageReport
from ...wire.service import Principal
from .kernels import Kernels

ROWS_AT_ONCE = 5000


def _check_since(since: float) -> None:
    if not (math.isfinite(since) and 0 <= since <= time.time() + 86400):
        raise InvalidRequest("A report must begin between 1970 and now.")


class Reporting:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._paged: tuple[ReadUsage, UsageReport] | None = None
        """The last report that did not fit in one answer."""

    @handler
    async def usage(self, op: ReadUsage, principal: Principal) -> UsageReport:
        _check_since(op.since)
        namespace = op.namespace or principal.namespace
        principal.check_namespace(namespace or "")
        whole = ReadUsage(op.since, tuple(dict.fromkeys(op.by)), namespace)
        if op.offset and self._paged and self._paged[0] == whole:
            report = self._paged[1]
        else:
            await self._kernels.count_usage(namespace)
            since, rows = await asyncio.to_thread(self._kernels.accounts.table.sums, op.since, whole.by, namespace)
            report = UsageReport(since, rows, self.quota(namespace, principal.grant) if namespace else None)
        end = max(op.offset, 0) + ROWS_AT_ONCE
        has_more = end < len(report.rows)
        if has_more or op.offset:
            self._paged = (whole, report) if has_more else None
        return UsageReport(report.since, report.rows[end - ROWS_AT_ONCE : end], report.quota, has_more)

    def quota(self, namespace: str, grant: Grant | None) -> QuotaUse:
        kernels = self._kernels
        theirs = [record for (space, _), record in kernels.registry.living.items() if space == namespace]
        used = Counter({"kernels": 0, "checkpoints": kernels.checkpoints.size_of(namespace)})
        for record in theirs:
            if record.state != State.hibernated:
                used.update({"kernels": 1, **record.request.resources})
        # A quota may come from the user's groups, which only their credential names.
        grant = grant or next((each.grant for each in kernels.store.credentials() if each.namespace == namespace), None)
        request = Request(namespace=namespace, grant=grant)
        limits = {**limits_of(kernels.config.quota(request)), "checkpoints": retention.quota(request, kernels.config)}
        return QuotaUse(namespace, {name: round(amount, 4) for name, amount in used.items()}, limits)

    @handler
    async def audit(self, op: ReadAudit) -> AuditPage:
        _check_since(op.since)
        return await asyncio.to_thread(self._kernels.audit.read, op)
