"""A short soak, and that its checks can fail. It tries those for leftovers by itself."""

import io
import subprocess
import sys
from pathlib import Path

import pytest

from raykernels import ClusterUnreachable, KernelDied

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.skipif(sys.platform != "linux", reason="it needs namespaces")
@pytest.mark.timeout(600)
def test_a_short_soak():
    command = [sys.executable, BENCHMARKS / "soak.py", "--minutes=0.15", "--users=3"]
    command += [f"--without={kind}" for kind in ("upgrade", "head", "drain")]  # Each is slow, and has its own test.
    done = subprocess.run(command, capture_output=True, text=True)
    if "needs namespaces of its own" in done.stderr:
        pytest.skip("this system allows no namespaces")
    assert done.returncode == 0, done.stdout + done.stderr
    summary = dict(line.split(": ") for line in done.stdout.splitlines())
    assert len(summary["faults"].split(", ")) == 13 and not summary["cells"].startswith("acknowledged 0")


@pytest.fixture
def tally(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from soaking.tally import Fault, Tally

    made = Tally(io.StringIO())
    made.faults += [Fault("kernel", "struck", 0), Fault("node", "ab12", 0, 1), Fault("relay", "cd34", 0)]
    return made


def ended(reason, node="cd34", at=5):
    return [(0, f"Placed on host (node {node})."), (at, f"Ended: {reason}.")]


@pytest.mark.parametrize(
    ("check", "arguments", "violations"),
    [
        ("story", ["struck", ended("its process was killed by SIGKILL")], []),
        ("story", ["spared", ended("its process was killed by SIGKILL")], ["death"]),
        ("story", ["struck", ended("its node left the cluster")], ["death"]),
        ("story", ["spared", ended("its node left the cluster", "ab12")], []),
        ("story", ["spared", ended("its node left the cluster", "ab12", at=500)], ["death"]),
        ("story", ["spared", ended("its node, host (ab12), left the cluster")[1:]], []),
        ("failure", ["struck", "run", KernelDied(), 500], []),
        ("failure", ["spared", "run", KernelDied(), 500], ["failure"]),
        ("failure", ["spared", "run", ClusterUnreachable(), 500], ["failure"]),
        ("output", ["cell", "1\n", "1\n2\n", False], []),
        ("output", ["cell", "1\n", "1\n2\n", True], ["output"]),
        ("output", ["cell", "2\n", "1\n2\n", False], ["output"]),
        ("variables", ["cell", ["b"], ["a", "b"]], ["variables"]),
        ("file", ["kernel", ["a", "cut short", "b"], ["a", "b"]], []),
        ("file", ["kernel", ["a"], ["a", "b"]], ["file"]),
        ("file", ["kernel", ["a", "a", "b"], ["a", "b"]], ["file"]),
        ("batch", [9, 0, 1, 0], ["batch"]),
    ],
)
def test_what_is_allowed(tally, check, arguments, violations):
    getattr(tally, f"check_{check}")(*arguments)
    assert tally.violations == violations


def test_a_cell_must_run_once(tally):
    tally.acknowledged += ["once", "twice", "never"]
    tally.check_cells(["once", "twice", "twice", "cut short"])
    assert tally.violations == ["once", "once"]
