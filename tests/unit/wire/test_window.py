"""The window on simulated paths: it must fill each one, and keep its queue short."""

import random
import statistics
from collections import deque

import pytest

from raykernels.wire.codec import MAX_PIECE
from raykernels.wire.window import Window


def simulate(megabits, first_round_trip, round_trip, jitter):
    """The share of the path that 20 seconds' worth of data uses, and the median wait in its queue."""
    chance, window, rate = random.Random(1), Window(), megabits * 1e6 / 8
    left, acknowledgements, waits = 20 * rate, deque(), []
    now = free_at = last = 0
    while left > 0 or acknowledgements:
        while left > 0 and window.open:
            window.sent(piece := min(MAX_PIECE, window.piece), now)
            waits.append(max(0, free_at - now))
            left, free_at = left - piece, max(free_at, now) + piece / rate
            acknowledgements.append(last := max(last, free_at + round_trip + chance.expovariate(1) * jitter))
        window.acknowledged(1, now := acknowledgements.popleft(), first_round_trip)
    return 20 / now, statistics.median(waits)


@pytest.mark.parametrize(
    ("megabits", "first_round_trip", "round_trip", "jitter", "share"),
    [
        pytest.param(100, 0.001, 0.001, 0, 0.98, id="office"),
        pytest.param(10, 0.08, 0.08, 0, 0.95, id="slow VPN"),
        pytest.param(100, 0.2, 0.2, 0, 0.9, id="another continent"),
        pytest.param(100, 0.02, 0.12, 0, 0.85, id="a longer route"),
        pytest.param(10, 0.02, 0.22, 0, 0.85, id="somebody else's download"),
        pytest.param(100, 0.02, 0.02, 0.02, 0.85, id="wireless"),
    ],
)
def test_the_window_fills_the_path_with_a_short_queue(megabits, first_round_trip, round_trip, jitter, share):
    used, wait = simulate(megabits, first_round_trip, round_trip, jitter)
    assert used > share and wait < 0.08
