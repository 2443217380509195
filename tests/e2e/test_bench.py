"""That the benchmarks run and count properly. How fast anything is, is not asserted."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner

import raykernels
from raykernels.bench import __main__ as command
from raykernels.bench import bandwidth, memory, report, start, workloads
from raykernels.bench.harness import Bench, Figure, times_as_much, times_less
from raykernels.config import Config

ROOT = Path(__file__).parents[2]
# While other tests run, the machine does not go quiet.
NEVER_SETTLING = """
import raykernels.bench.harness, runpy
raykernels.bench.harness.settle = lambda within=0: None
runpy.run_module("raykernels.bench", run_name="__main__")
"""


@pytest.fixture
def bench(cluster, monkeypatch):
    monkeypatch.setattr(start, "settle", lambda within: None)
    before = {info.id for info in raykernels.list_kernels()}
    yield Bench(cluster.address, runs=1)
    assert {info.id for info in raykernels.list_kernels()} <= before


def test_trials_take_turns_and_give_quartiles():
    order = []
    trials = {label: lambda label=label: order.append(label) or len(order) for label in "ab"}
    found = Bench(runs=5).interleave("", trials)
    assert "".join(order) == "abbaabbaab"
    assert found == {"a": Figure("a", 5, 4, 8, 5), "b": Figure("b", 6, 3, 7, 5)}


@pytest.mark.parametrize(
    ("compare", "ours", "theirs", "said"),
    [
        (times_less, 8, 5, "1.60 times slower"),
        (times_less, 5, 8, "1.60 times faster"),
        (times_as_much, 5, 8, "1.60 times faster"),
    ],
)
def test_a_ratio_is_never_said_as_a_fraction(compare, ours, theirs, said):
    assert report.in_words(compare("", "ms", Figure.of("", [ours]), Figure.of("", [theirs]))) == said


def test_the_chart_knows_that_more_is_better_only_for_rates():
    small, large = Figure.of("ours", [2]), Figure.of("theirs", [8])
    assert report.advantage(times_as_much("", "ms", small, large)) == 4
    assert report.advantage(times_as_much("", "MB/s", small, large)) == 0.25
    assert report.advantage(times_as_much("", "%", small, large)) == 0.25


def test_the_meter_counts_both_directions():
    meter = bandwidth.Meter()
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        meter.proxy(*server.getsockname()) as port,
        socket.create_connection(("127.0.0.1", port)) as near,
        server.accept()[0] as far,
    ):
        near.sendall(b"ask")
        assert far.recv(3, socket.MSG_WAITALL) == b"ask"
        far.sendall(b"answer")
        assert near.recv(6, socket.MSG_WAITALL) == b"answer"
        assert meter.take() == 9
        assert meter.take() == 0


def test_bandwidth_sees_the_bytes_of_both_sides(bench, monkeypatch):
    noise = workloads.Workload("noise", "comm.create_comm(buffers=[os.urandom(500_000)]).close()")
    repeats = workloads.Workload("repeats", "print('a line ' * 70_000)")
    lacking = workloads.Workload("lacking", "", needs="no_such_module")
    monkeypatch.setattr(bandwidth, "WORKLOADS", [noise, repeats, lacking])
    noise, repeats = bandwidth.measure(bench)
    assert (noise.ours.median, noise.baseline.median) == pytest.approx((500, 500), abs=10)
    assert repeats.ours.median < 10 < 490 < repeats.baseline.median
    assert "needs no_such_module" in bench.notes[0]


def test_starts_leave_a_users_config_alone(bench, monkeypatch):
    monkeypatch.setattr(bench, "has", lambda *_: False)
    assert [row.ours.label for row in start.measure(bench)] == [
        *("raykernels", "jupyter_client", "provisioner", "argv", "argv", "raykernels")
    ]
    assert "no spare: left out" in bench.notes[0]
    with pytest.raises(raykernels.InvalidRequest, match="--address embedded"), bench.configured(Config()):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts PSS")
def test_memory_includes_the_actor(bench, monkeypatch):
    monkeypatch.setattr(bench, "has", lambda *_: False)
    whole, alone, shared = memory.measure(bench)
    assert alone.ours.median < shared.ours.median < whole.ours.median
    assert whole.ours.median > alone.ours.median + 20 > 25
    assert whole.baseline.median > 10


def test_the_command_fills_the_page(bench, tmp_path):
    arguments = ["throughput", "latency", "--runs=1", "--json", f"--plot={tmp_path}/chart.svg"]
    done = subprocess.run([sys.executable, "-c", NEVER_SETTLING, *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    [row] = json.loads(done.stdout)["results"]["latency"]
    assert row["ours"]["samples"] == row["baseline"]["samples"] == 100
    assert row["ratio"] == row["ours"]["median"] / row["baseline"]["median"]
    assert row["measure"] in (tmp_path / "chart.svg").read_text()

    (page := tmp_path / "page.md").write_text(
        "<!-- latency -->\nstale\n<!-- end -->\n<!-- start -->\nkept\n<!-- end -->\n<!-- throughput -->\n<!-- end -->"
    )
    render = [sys.executable, ROOT / "benchmarks/render.py", "-", f"--page={page}"]
    subprocess.run(render, input=done.stdout, check=True)
    text = page.read_text()
    assert f"| {row['measure']} |" in text and "kept" in text and "stale" not in text
    assert page.with_suffix(".png").exists()


def test_names_are_shown_as_text(capsys):
    row = times_less("[bold]a cell", "ms", Figure.of("raykernels", [1, 2, 3]), Figure.of("other", [2000]))
    report.show(found := report.Report(results={"example": [row]}), as_json=False)
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("[bold]a cell", "2.00 ms (1.50 to 2.50)", "1,000 times faster"))
    report.show(found, as_json=True)
    assert msgspec.json.decode(capsys.readouterr().out, type=report.Report) == found


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ("fastest", "is not one of"),
        ("--runs=0", "not in the range"),
        ("--plot=no/such/folder/chart.png", "--plot cannot write"),
        ("--address=no such", "neither a saved cluster nor a Ray address"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(argument, complaint):
    result = CliRunner().invoke(command.main, [argument])
    assert result.exit_code and complaint in result.output
