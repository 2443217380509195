"""The parts that an operator's commands are made of, without a cluster."""

import csv
import io
import os
import sqlite3
import time
from pathlib import Path
from unittest import mock

import pytest
import tomli_w
from click.testing import CliRunner

from raykernels import Infeasible, InvalidRequest, KernelInfo, RayKernelsError, State, config, display
from raykernels.cli import cli, reports
from raykernels.cluster import audit, state_dir
from raykernels.cluster.controller import metrics
from raykernels.cluster.controller.usage_table import DAY, HOUR, Key, UsageTable
from raykernels.cluster.store import Store
from raykernels.model import Grant, Request
from raykernels.node import protocol, sandbox
from raykernels.node.supervisor.process import describe_exit
from raykernels.policy import admission, advice, causes, reasons, reconfiguring
from raykernels.policy.capacity import Capacity, Node
from raykernels.policy.registry import Record
from raykernels.wire.operating import ReadAudit, UsageRow
from raykernels.wire.service import Principal, Settings

CONFIG = """
park_after = 0.25
max_lifetime = "36h"
users = { profiles = ["small", "gpu"] }
quotas."ada.l" = { kernels = 3, resources = { GPU = 2, memory = "1500M" } }
profiles.small = { resources = { CPU = 0.5 }, packages = ["--index-url=https://u:hunter2@index/", "numpy"] }
profiles.gpu = { resources = { GPU = 1 }, runtime_env = { env_vars = { PASSWORD = "hunter2" } } }
groups."a group" = { profiles = ["gpu"] }
"""


def parsed(text):
    return config.parse(config.tomllib.loads(text))


def record(name, state=State.idle, *, created=0, **fields):
    request = Request(namespace="ada.l", name=name, isolation="sandbox", **fields)
    info = KernelInfo(id=name, name=name, namespace="ada.l", state=state, created=created, profile=request.profile)
    return Record(request=request, info=info)


# The config.


@pytest.mark.parametrize("text", ["", CONFIG, "users.profiles = []"])
def test_a_printed_config_reads_back_the_same(text):
    assert parsed(tomli_w.dumps(config.as_written(parsed(text)))) == parsed(text)


def test_differences_name_each_setting_and_no_secret():
    new = (
        CONFIG.replace("hunter2", "hunter3").replace("kernels = 3", "kernels = 1") + "profiles.new.checkpoints = false"
    )
    assert reconfiguring.differences(parsed(CONFIG), parsed(new)) == [
        "profiles.new: added",
        "quotas.ada.l.kernels: 3 -> 1",
        "profiles.small.packages: changed",
        "profiles.gpu.runtime_env: changed",
        "profiles.new.checkpoints: unset -> false",
    ]
    for pair in ([CONFIG, ""], ["", CONFIG]):
        assert "hunter" not in str(reconfiguring.differences(*map(parsed, pair)))
    assert reconfiguring.differences(parsed(""), parsed("users.profiles = []")) == ["users.profiles: unset -> []"]


@pytest.mark.parametrize(
    ("old", "new", "effect"),
    [
        ('"36h"', '"1h"', "The kernel ada.l/awake (idle) ends at once, since it is older than 1h."),
        ("GPU = 2", "GPU = 0", "The namespace ada.l has GPU=1, and the quota is 0. Its kernels run on"),
        ("GPU = 2", "GPU = 0", "The kernel ada.l/asleep (hibernated) cannot wake, since it needs GPU=1"),
        ('["small", "gpu"]', '["small"]', "awake (idle) has a profile or an isolation that its user may no longer"),
        ('["small", "gpu"]', '["small"]', "The user ada.l may no longer use the profile gpu."),
        ("GPU = 1", "GPU = 2", "The kernel ada.l/awake (idle) has the changed profile gpu."),
        ("0.25", "0.5", None),
    ],
)
def test_whom_a_change_affects(old, new, effect):
    fields = {"profile": "gpu", "resources": {"GPU": 1}, "grant": Grant("key")}
    living = [record("awake", **fields), record("asleep", State.hibernated, **fields)]
    users = [("ada.l", Grant("key"))]
    effects = reconfiguring.effects(parsed(CONFIG), parsed(CONFIG.replace(old, new)), living, users, 2 * HOUR)
    assert any(effect in each for each in effects) if effect else effects == []


@pytest.fixture
def head(tmp_path, monkeypatch):
    """Puts a service up as its controller does, on a head with a home of its own."""

    def up(given=None, port="6379", **fields):
        settings = Settings(given or config.Config(), "", "", keeps_config=given is None, **fields)
        settled = state_dir.settle(settings, port)
        (store := Store(settled.state_dir)).save_config(settled.config)
        store.secrets()
        return settled

    monkeypatch.setenv("RAYKERNELS_HOME", str(tmp_path / "home"))
    return up


@pytest.mark.parametrize("port", ["6379", "7000"])
@pytest.mark.parametrize("is_named", [False, True])
def test_up_without_a_config_finds_the_last_one(head, tmp_path, is_named, port):
    first = head(parsed(f"state_dir = '{tmp_path}/state'" * is_named + CONFIG))
    again = head(port=port)
    assert (again.config, again.state_dir) == (first.config, first.state_dir)


def test_a_head_that_has_lost_its_home_is_told_its_state_dir_by_the_client(head, tmp_path, monkeypatch):
    first = head(parsed(f"state_dir = '{tmp_path}/state'{CONFIG}"))
    monkeypatch.setenv("RAYKERNELS_HOME", str(tmp_path / "another"))
    assert head(last_state_dir=first.state_dir).config == first.config
    monkeypatch.setenv("RAYKERNELS_HOME", str(tmp_path / "a third"))
    assert "has the defaults" in head().notes[0]


def test_a_state_dir_that_is_missing_or_damaged_never_gives_the_defaults(head, tmp_path):
    named = parsed(f"state_dir = '{tmp_path}/state'{CONFIG}")
    head(named)
    (tmp_path / "state/config.json").write_text("{")
    with pytest.raises(InvalidRequest, match=r"config.json cannot be read"):
        head()
    (tmp_path / "state").rename(tmp_path / "unmounted")
    with pytest.raises(InvalidRequest, match="Mount or restore that folder"):
        head()
    assert "has lost the service's keys" in head(named).notes[0]
    assert "which this config does not name" in head(parsed(CONFIG)).notes[0]
    assert head().config == parsed(CONFIG)


def test_a_service_that_an_older_release_put_up_is_found_too(head, tmp_path):
    named = parsed(f"state_dir = '{tmp_path}/state'{CONFIG}")
    state_dir.resume(Settings(named, "", "", state_dir=named.state_dir), "6379")
    Store(named.state_dir).save_config(named)
    assert head().config == named


def test_a_second_ray_on_the_machine_does_not_take_a_running_ones_state(head, tmp_path, monkeypatch):
    first = head(named := parsed(f"state_dir = '{tmp_path}/state'{CONFIG}"))
    monkeypatch.setenv("RAY_RAYLET_PID", str(os.getpid()))
    assert head(port="7000").state_dir != first.state_dir
    with pytest.raises(InvalidRequest, match="Another Ray cluster is using"):
        head(named, port="7000")


# Usage.


@pytest.fixture
def table(tmp_path):
    """Ada has had a GPU and two widgets for each of the last 60 days' hours. Bo has had a CPU for the last one."""
    table, now = UsageTable(tmp_path), int(time.time()) // HOUR * HOUR
    hours = range(now, now - 60 * DAY, -HOUR)
    table.add({Key(hour, "ada", "gpu"): {"gpu_hours_reserved": 1} for hour in hours})
    table.add({Key(hour, "ada", "gpu", "widget"): {"other_hours_reserved": 2} for hour in hours})
    table.add({Key(now, "bo", ""): {"cpu_hours_reserved": 1, "starts": 1}})
    with mock.patch("time.time", lambda: now + 60):
        yield table


def test_usage_is_summed_to_the_hour_and_long_ago_to_the_day(table):
    since, (ada, bo) = table.sums(time.time() - 7 * DAY, ["namespace"], None)
    assert since == time.time() - 60 - 7 * DAY
    assert (ada.gpu_hours_reserved, ada.other_hours_reserved) == (7 * 24 + 1, {"widget": 2 * (7 * 24 + 1)})
    assert bo == UsageRow(namespace="bo", cpu_hours_reserved=1, starts=1)
    since, days = table.sums(time.time() - 50 * DAY, ["day"], "ada")
    assert since % DAY == 0
    assert [row.gpu_hours_reserved for row in days[:-1]] == [24] * 50
    assert days[-1].day == time.strftime("%Y-%m-%d", time.gmtime(time.time()))
    assert [row.profile for row in table.sums(0, ["profile"], None)[1]] == ["", "gpu"]


def test_usage_is_kept_for_the_stated_time_and_for_its_owner_alone(table):
    table.expire(0)
    assert table.sums(0, ["namespace"], "ada")[1][0].gpu_hours_reserved == 60 * 24
    table.expire(10 * DAY)
    assert len(table.sums(0, ["day"], None)[1]) == 11
    assert len(table.sums(time.time() - 20 * DAY, ["day"], None)[1]) == 11
    assert table.file.stat().st_mode & 0o077 == 0


def test_a_damaged_or_newer_usage_file_is_named_and_left_alone(table):
    with sqlite3.connect(table.file) as database:
        database.execute("PRAGMA user_version = 2")
    database.close()
    with pytest.raises(RayKernelsError, match="a newer raykernels wrote it"):
        table.add({Key(0, "ada", ""): {"starts": 1}})
    table.file.write_bytes(b"damaged" * 100)
    with pytest.raises(RayKernelsError, match=r"usage.sqlite: file is not a database"):
        table.sums(0, ["day"], None)


def test_names_stay_text_in_a_spreadsheet():
    names = ["ada", "007", "1e5", "2026-01-31", "TRUE", "sept2", "maya", "Ünal"]
    rows = [UsageRow(namespace=name, kernel_hours=1e-5, other_hours_reserved={"=1+1": 20}) for name in names]
    header, *lines = csv.reader(io.StringIO(reports.usage_csv(rows, ("namespace",))))
    assert [line[0] for line in lines] == ["ada", "'007", "'1e5", "'2026-01-31", "'TRUE", "'sept2", "maya", "Ünal"]
    assert (header[-1], lines[0][-1], lines[0][1], lines[0][2]) == ("'=1+1_hours_reserved", "20", "0.00001", "0")


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("usage --since yesterday", "--since must be a duration"),
        ("audit --since 2026-13-01", "--since must be a duration"),
        ("usage --by colour", "--by takes namespace, profile, day"),
        ("usage --csv --json", "only one of"),
        ("drain a --deadline soon", "--deadline must be"),
        ("down --forget --hibernate", "cannot hibernate"),
        ("token revoke abc --delete-data", "needs --namespace"),
        ("token revoke --namespace .. --delete-data", "is not usable"),
    ],
)
def test_bad_options_are_refused_before_any_cluster_is_asked(arguments, error):
    done = CliRunner().invoke(cli, [*arguments.split(), "--cluster", "there is none"])
    assert (done.exit_code, error in done.output) == (1, True), done.output


# The audit log.


def events_of(log, **fields):
    page = log.read(ReadAudit(0, **fields))
    return page.events + (events_of(log, cursor=page.cursor) if page.cursor else [])


def test_a_flood_of_refusals_is_counted_and_hides_nobody_else(tmp_path):
    log, eve = audit.Audit(tmp_path), Principal(namespace="eve", grant=Grant("key"))
    with mock.patch("time.time", lambda: 600):
        for _ in range(100):
            log.record("refused", eve)
            log.record("kernel.stopped", Principal())
    log.count_omitted()
    events = events_of(log)
    assert sum(each.event == "refused" for each in events) == audit.MOST_A_MINUTE
    assert sum(each.event == "kernel.stopped" for each in events) == 100
    assert (events[-1].event, events[-1].who, events[-1].details) == ("refused.omitted", "user eve", {"count": "40"})


def test_the_audit_log_is_read_in_pages_past_a_cut_line_and_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "PAGE", 300)
    log = audit.Audit(tmp_path)
    for day in range(20):
        with mock.patch("time.time", lambda day=day: (day + 1) * DAY):
            log.record("config.changed", Principal(login="a\nb"), change=day)
            with max(tmp_path.glob("audit/*")).open("a") as file:
                file.write('{"version": 1, "ti')
            log.record("config.changed", Principal(), change=f"{day}.5")
    assert [float(each.details["change"]) for each in events_of(log)] == [number / 2 for number in range(40)]
    with mock.patch("time.time", lambda: 20.5 * DAY):
        log.expire(5 * DAY)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.glob("audit/*")] == [0o600] * 6


def test_an_audit_log_that_cannot_be_written_says_so(tmp_path):
    (tmp_path / "audit").touch()
    (log := audit.Audit(tmp_path)).record("node.drained", Principal())
    assert "cannot be written" in log.problem


# Metrics.


def test_labels_are_bounded_and_a_series_that_is_gone_falls_to_zero(monkeypatch):
    values = {}

    class Metric:
        def __init__(self, name, *_):
            self.name = name

        def set(self, value, tags):
            values[(self.name, *tags.values())] = value

    for kind in ("Counter", "Gauge", "Histogram"):
        monkeypatch.setattr(metrics, kind, Metric)
    records = [record(str(number)) for number in range(300)]
    for each in records:
        each.update(namespace=each.id)
    (ours := metrics.Metrics()).survey(records, Capacity())
    running = {key[1]: value for key, value in values.items() if key[-1] == "running" and value}
    assert (len(running), running["(other)"], running["0"]) == (101, 200, 1)
    ours.survey([], Capacity())
    assert set(values.values()) == {0}


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        (describe_exit(protocol.Exited(code=-11, last_words="")), "crash"),
        (describe_exit(protocol.Exited(code=0, last_words="")), "exit"),
        (describe_exit(protocol.Exited(code=-9, last_words="", used=2, limit=1)), "memory"),
        (describe_exit(None), "crash"),
        (reasons.silent_owner(30), "owner_gone"),
        (reasons.too_old(30), "expired"),
        (reasons.DRAINED, "drained"),
        ("whatever a client has sent", "other"),
    ],
)
def test_causes_of_death(reason, cause):
    assert causes.cause_of(reason, was_closed=False, had_started=True) == cause


# What users are shown.


@pytest.mark.parametrize(
    "asked",
    [{"resources": {"GPU": 8}}, {"resources": {"isolated": 1}}, {"label_selector": {"a": "b"}}],
    ids=["too large", "no single-use node", "no such label"],
)
def test_a_user_is_not_given_the_administrators_advice(asked):
    with pytest.raises(Infeasible) as refusal:
        admission.check_feasible(Request(namespace="n", **asked), [Node("a", {"GPU": 1})], [])
    text = advice.for_user(str(refusal.value))
    assert text.startswith(str(refusal.value).partition(". ")[0])
    assert "cluster's operator" in text
    assert not [word for word in ("doctor", "ray start", "Change label_selector") if word in text]


def test_advice_about_the_head_or_a_node_becomes_asking_the_operator():
    full = Store("/state")._cannot_write("x", OSError(28, "No space left"))
    assert (
        advice.for_user(full)
        == f"The head could not store x: No space left. Running kernels go on meanwhile. {advice.ASK}"
    )
    assert advice.for_user(f"No sandbox. {sandbox.advice(Path('/nowhere'))}") == f"No sandbox. {advice.ASK}"
    assert "%raykernel resize" in advice.for_user(
        describe_exit(protocol.Exited(code=-9, last_words="", used=2, limit=1))
    )
    theirs = "This would lose config (it is a socket). Delete those, or go on with force=True."
    assert advice.for_user(theirs) == theirs


def test_ls_shows_the_profile_and_the_notebook():
    info = KernelInfo(id="1", name="k", namespace="n", state=State.idle, profile="gpu", notebook="/home/a/train.ipynb")
    header, row = map(str.split, display.listing_text([info]).splitlines())
    assert dict(zip(header, row, strict=False)).items() >= {"PROFILE": "gpu", "NOTEBOOK": "train.ipynb"}.items()
