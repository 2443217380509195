"""What looking for differences adds to a save, with pandas, scikit-learn and Matplotlib loaded.

    python benchmarks/waking_cost.py [ROUNDS]

One kernel is saved as a hibernation saves it, in three ways by turns. Without looking, an empty description takes the
place of the fresh process's; that process still imports every module and loads the snapshot. A first save has to make
the description. A later one finds it cached, as after an automatic checkpoint with the same modules imported.
The figures are medians, and the CPU time includes the fresh process.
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

def save(way):
    import pathlib, tempfile
    from raykernels.node import snapshot
    from raykernels.node.inkernel.baseline import Baseline
    from raykernels.node.snapshot.trial import Trial
    describe = Trial.describe
    if way == "without looking":
        Trial.describe = lambda trial: (({"": 0}, []), {}, {}, [])
    if way == "a first save":
        pathlib.Path("fresh-import").unlink(missing_ok=True)
    folder = pathlib.Path(tempfile.mkdtemp(dir=".")).absolute()
    report = snapshot.save_checkpoint(get_ipython(), Baseline.now(), folder, 2**30, folder.parent, force=False)
    Trial.describe = describe
    assert report["written"], report
"""
_WAYS = ("without looking", "a first save", "a later save")


def measure(kernel: Kernel, way: str) -> tuple[float, float]:
    """The CPU time and the elapsed time of one save."""
    used = sum(kernel.process.cpu_times()[:4])
    began = time.perf_counter()
    for message in kernel.execute(f"save({way!r})"):
        if message["msg_type"] == "error":
            raise SystemExit(f"The kernel was not saved: {message['content']['evalue']}")
    return sum(kernel.process.cpu_times()[:4]) - used, time.perf_counter() - began


def main(rounds: int) -> None:
    with launching(None) as launcher, tempfile.TemporaryDirectory() as folder:
        kernel = launcher.start(Path(folder))
        try:
            kernel.execute(_WORK)
            times = [[measure(kernel, way) for way in _WAYS] for _ in range(rounds)]
        finally:
            kernel.close()
    for index, what in enumerate(("CPU time", "Elapsed time")):
        without, *others = (statistics.median(one[index] for one in way) for way in zip(*times, strict=True))
        print(f"{what}: {without:.2f} s {_WAYS[0]}")
        for way, seconds in zip(_WAYS[1:], others, strict=True):
            print(f"    {seconds:.2f} s in {way}, which adds {seconds / without - 1:.0%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
