"""Every pair of operations, under seeded schedules and faults. `play.py` plays more of them, and replays one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from simulated import scenario
from simulated.scenario import FAULTS, OPERATIONS, PAIRS

from raykernels.cluster.kernel.reservation import Reservation
from raykernels.node.supervisor.cells import Cells


def play(seed, **options):
    try:
        return scenario.run(seed, **options)
    except Exception as error:
        flags = "".join(f" --{name} {value!r}" for name, value in options.items())
        raise AssertionError(f"Replay this with: python tests/simulation/play.py {seed}{flags}") from error


@pytest.mark.parametrize("first", OPERATIONS)
def test_every_pair_from_one_client_and_from_two(first):
    for seed in range(2 * len(PAIRS)):
        if PAIRS[seed % len(PAIRS)][0] == first:
            play(seed)


def test_a_fault_at_each_await_of_a_move():
    seed = next(seed for seed in range(PAIRS.index(("resize", "execute", 2)), 10**4, len(PAIRS)) if moves(seed))
    for step in range(play(seed, step=sys.maxsize).steps):
        assert play(seed, step=step, fault=FAULTS[step % len(FAULTS)]).injected


def test_a_kernel_that_is_moving_is_not_asked_to_park_for_another():
    lines = play(6160, step=10, fault="kill the relay").world.log.lines
    began = next(number for number, line in enumerate(lines) if "RESIZING to MOVING" in line)
    ended = next(number for number, line in enumerate(lines) if "MOVING to HANDING_OVER" in line)
    meanwhile = "".join(lines[began:ended])
    assert "Asked for CPU=2" in meanwhile and "are parked" not in meanwhile


def moves(seed):
    return any("Moved" in line for line in play(seed, step=sys.maxsize).world.log.lines)


def test_a_seed_replays_exactly_in_another_process():
    def log(hash_seed):
        seed = PAIRS.index(("resize", "wake", 2))
        command = [sys.executable, Path(__file__).with_name("play.py"), str(seed), "--fault", "kill the controller"]
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return subprocess.run(
            [*command, "--step=40"], env=environment, capture_output=True, text=True, check=True
        ).stdout

    first = log("1")
    assert "RECOVERING" in first or "WAKING" in first
    assert first == log("2")


@pytest.mark.parametrize(
    ("owner", "method", "complaint"), [(Reservation, "close", "still has"), (Cells, "adopt", "no reply|hangs")]
)
def test_the_checks_notice_a_bug(monkeypatch, owner, method, complaint):
    monkeypatch.setattr(owner, method, lambda *_: None)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(PAIRS.index(("resize", "execute", 1)), 10**4, len(PAIRS)):
            scenario.run(seed, step=sys.maxsize)
