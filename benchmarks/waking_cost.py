"""What looking for differences adds to a save, with pandas, scikit-learn and Matplotlib loaded.

    python benchmarks/waking_cost.py [ROUNDS]

One kernel is saved in turn as usual, and with an empty description in place of the fresh process's. That process still
imports every module and loads the snapshot. The figures are medians, and the CPU time includes that process.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from pathlib import Path

from differential.kernels import Kernel, launching

_WORK = """
import matplotlib.pyplot as plt, numpy as np, pandas as pd
from sklearn.linear_model import LinearRegression
frame = pd.DataFrame(np.random.rand(100_000, 10))
model = LinearRegression().fit(frame, frame[0])
plt.plot(model.coef_)
"""
_CHOOSE = """
from raykernels.node.snapshot.trial import Trial as _Trial
_Trial.looking = getattr(_Trial, "looking", _Trial.describe)
_Trial.describe = _Trial.looking if {} else lambda trial: (({{"": 0}}, []), {{}}, {{}}, [])
"""


def measure(kernel: Kernel, path: str, looking: bool) -> tuple[float, float]:
    """The CPU time and the elapsed time of one save."""
    kernel.execute(_CHOOSE.format(looking), silent=True)
    used = sum(kernel.process.cpu_times()[:4])
    began = time.perf_counter()
    report = kernel.request("save", path=path)
    if not report.get("written"):
        raise SystemExit(f"The kernel was not saved: {report}")
    return sum(kernel.process.cpu_times()[:4]) - used, time.perf_counter() - began


def main(rounds: int) -> None:
    with launching(None) as launcher, tempfile.TemporaryDirectory() as folder:
        kernel = launcher.start(Path(folder))
        try:
            kernel.execute(_WORK + _CHOOSE.format(True))
            times = [
                [measure(kernel, f"{folder}/snapshot", looking) for looking in (False, True)] for _ in range(rounds)
            ]
        finally:
            kernel.close()
    for index, what in enumerate(("CPU time", "elapsed time")):
        without, usual = (statistics.median(pair[side][index] for pair in times) for side in (0, 1))
        print(f"{what}: {without:.2f} s without looking, {usual:.2f} s with it, which adds {usual / without - 1:.0%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
