"""The commands `usage` and `audit`."""

from __future__ import annotations

import contextlib
import csv
import datetime
import io
import re
import time
from collections.abc import Iterator
from typing import get_args

import click
import msgspec
from msgspec.structs import replace

from .. import tables
from ..client.discovery import clusters, relay
from ..client.discovery.clusters import Endpoint
from ..errors import InvalidRequest
from ..model import check_name
from ..units import format_amount, format_duration, format_size, parse_duration
from ..wire.operating import AuditEvent, QuotaUse, ReadAudit, ReadUsage, UsageKey, UsageReport, UsageRow
from .common import cluster_option, json_option, print_json

_KEYS: tuple[UsageKey, ...] = get_args(UsageKey)
_HOURS = {
    "kernel_hours": "KERNEL-H",
    "cpu_hours_reserved": "CPU-H",
    "cpu_hours_used": "USED",
    "cpu_hours_saved": "SAVED",
    "gpu_hours_reserved": "GPU-H",
    "gpu_hours_used": "USED",
    "gpu_hours_saved": "SAVED",
    "memory_hours_reserved": "GiB-H",
    "memory_hours_used": "USED",
}
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_NOT_READ_AS_TEXT = re.compile(rf"[\W\d]|(true|false)$|({_MONTHS})[a-z]*[\s./-]*\d", re.I)

since_option = click.option(
    "--since", default="7d", show_default=True, metavar="WHEN", help="A duration, or a date or a time in ISO 8601."
)


def _moment(text: str) -> float:
    """Read --since. A date or a time that names no zone is in UTC, as the reports' days are."""
    if re.match(r"\s*\d{4}-", text):
        with contextlib.suppress(ValueError, OverflowError):
            given = datetime.datetime.fromisoformat(text.strip().replace("Z", "+00:00"))
            return max(0, given.replace(tzinfo=given.tzinfo or datetime.timezone.utc).timestamp())
    with contextlib.suppress(InvalidRequest):
        return max(0, time.time() - parse_duration(text))
    raise InvalidRequest(f"--since must be a duration such as 12h or 30d, or a date such as 2026-01-31, not {text!r}.")


def _keys(given: tuple[str, ...]) -> tuple[UsageKey, ...]:
    words = [word.strip().lower() for text in given for word in text.split(",")]
    known: dict[str, UsageKey] = {**{key: key for key in _KEYS}, "user": "namespace"}
    if unknown := [word for word in words if word not in known]:
        raise InvalidRequest(f"--by takes {', '.join(_KEYS)}, or several with commas, not {unknown[0]!r}.")
    return tuple(dict.fromkeys(known[word] for word in words))


def _read_usage(endpoint: Endpoint, op: ReadUsage) -> UsageReport:
    report = page = relay.ask(endpoint, op)
    while page.has_more:
        page = relay.ask(endpoint, replace(op, offset=len(report.rows)))
        report.rows.extend(page.rows)
    return report


def as_text(name: str) -> str:
    """Keep a spreadsheet from reading a name as a formula, a number or a date, by the apostrophe that they all know."""
    return f"'{name}" if _NOT_READ_AS_TEXT.match(name) else name


def _others(rows: list[UsageRow]) -> list[str]:
    return sorted({name for row in rows for name in row.other_hours_reserved})


def usage_csv(rows: list[UsageRow], by: tuple[UsageKey, ...]) -> str:
    amounts, others = [*_HOURS, "starts", "waits", "wait_seconds", "deaths"], _others(rows)
    writer = csv.writer(text := io.StringIO())
    writer.writerow([*by, *amounts, *(as_text(f"{name}_hours_reserved") for name in others)])
    for row in rows:
        keys = [row.day if key == "day" else as_text(getattr(row, key)) for key in by]
        numbers = [*(getattr(row, name) for name in amounts), *(row.other_hours_reserved.get(n, 0) for n in others)]
        writer.writerow([*keys, *(f"{number:f}".rstrip("0").rstrip(".") for number in numbers)])
    return text.getvalue()


def _hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 10 else f"{hours:.2f}" if hours >= 0.005 else "<0.01" if hours > 0 else "0"


def _usage_table(report: UsageReport, by: tuple[UsageKey, ...]) -> str:
    since = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(report.since))
    if not report.rows:
        return f"No kernel has run since {since}."
    others = _others(report.rows)
    headers = [*(key.upper() for key in by), *_HOURS.values(), *(f"{name}-H" for name in others)]
    rows = [
        [
            *(getattr(row, key) or "(none)" for key in by),
            *(_hours(getattr(row, name)) for name in _HOURS),
            *(_hours(row.other_hours_reserved.get(name, 0)) for name in others),
            row.starts,
            f"{row.waits} ({format_duration(row.wait_seconds)})" if row.waits else 0,
            row.deaths,
        ]
        for row in report.rows
    ]
    title = f"Hours since {since}: reserved, used, and saved by parking."
    return tables.table_text(title, [*headers, "STARTS", "WAITS", "DEATHS"], rows)


def _quota_table(quota: QuotaUse) -> str:
    def amount(name: str, value: float | None) -> str:
        return "none" if value is None else format_size(value) if name == "checkpoints" else format_amount(name, value)

    rows = [
        (name, amount(name, quota.used.get(name, 0)), amount(name, quota.limits.get(name)))
        for name in {**quota.used, **quota.limits}
    ]
    return tables.table_text(f"The quota of {quota.namespace}:", ("", "NOW", "LIMIT"), rows)


@click.command()
@since_option
@click.option("--by", multiple=True, metavar="KEY", help="namespace, profile or day, or several.  [default: namespace]")
@click.option("--namespace", help="Only this one, with its quota.  [default: all that you may see]")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@cluster_option
@json_option
def usage(
    since: str, by: tuple[str, ...], namespace: str | None, as_csv: bool, cluster: str | None, as_json: bool
) -> None:
    """Show the resource-hours that kernels reserved and used, what parking saved, and their waits and deaths."""
    if as_csv and as_json:
        raise InvalidRequest("Give only one of --csv and --json.")
    op = ReadUsage(_moment(since), _keys(by) or ("namespace",), namespace and check_name(namespace, "The namespace"))
    report = _read_usage(clusters.find(cluster), op)
    if as_json:
        rows = [msgspec.structs.asdict(row) for row in report.rows]
        rows = [{name: value for name, value in row.items() if value is not None} for row in rows]
        print_json({"since": report.since, "rows": rows, "quota": report.quota})
    elif as_csv:
        click.echo(usage_csv(report.rows, op.by).encode(), nl=False)
    else:
        click.echo(_usage_table(report, op.by) + (f"\n\n{_quota_table(report.quota)}" if report.quota else ""))


def _read_audit(endpoint: Endpoint, op: ReadAudit) -> Iterator[AuditEvent]:
    while True:
        page = relay.ask(endpoint, op)
        yield from page.events
        if page.cursor is None:
            return
        op = replace(op, cursor=page.cursor)


@click.command()
@since_option
@click.option("--event", default="", metavar="NAME", help="Only these: config, credential, kernel, refused, ...")
@click.option("--namespace", help="Only what was done to this namespace, or refused to its user.")
@cluster_option
@json_option
def audit(since: str, event: str, namespace: str | None, cluster: str | None, as_json: bool) -> None:
    """Show who changed the config or a credential, who was refused, and who entered or stopped whose kernel."""
    op = ReadAudit(_moment(since), namespace, event)
    events = list(_read_audit(clusters.find(cluster), op))
    if as_json:
        return print_json(events)
    rows = [
        (
            each.time[:19].replace("T", " "),
            each.event,
            each.who,
            " ".join(filter(None, [each.login, each.address])),
            each.namespace,
            "; ".join(f"{name}: {value}" for name, value in each.details.items()),
        )
        for each in events
    ]
    headers = ("TIME (UTC)", "EVENT", "WHO", "FROM", "NAMESPACE", "DETAILS")
    click.echo(tables.table_text("", headers, rows) if rows else "The audit log has no such event.")
