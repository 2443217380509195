"""The cells whose output is measured. Each run of one gives new numbers, so nothing is found again by luck."""

from __future__ import annotations

from typing import NamedTuple


class Workload(NamedTuple):
    name: str
    cell: str
    target: str = ""
    """The aim, in times fewer bytes than plain ZMQ."""
    needs: str = ""
    setup: str = ""


SETUP = "import os, random, sys, time, comm"

_LOG = """
for step in range({lines}):
    time.sleep({pause})
    loss, accuracy = 2 / (1 + step / 90) + random.random() / 9, random.uniform(0.8, 0.9)
    print(f"epoch {{step // 100}} step {{step}} loss {{loss:.4f}} accuracy {{accuracy:.4f}} lr 0.0003", flush=True)
"""
_BAR = """
began = time.time()
for step in range(1, 401):
    time.sleep(0.005)
    bar, spent = "\\N{FULL BLOCK}" * (step // 10), time.time() - began
    line = f"{step // 4:3}%|{bar:40}| {step}/400 [00:{spent:02.0f}, {step / spent:.2f}it/s]"
    print("\\r" + line, end="", file=sys.stderr, flush=True)
"""
_WIDGET = """
for step in range(400):
    time.sleep(0.005)
    progress.value = step + 1
progress.value = 0
"""
_PLOTS = """
for _ in range(4):
    plt.plot(np.random.randn(500, 3).cumsum(axis=0))
    plt.show()
"""

TEXT = (
    Workload("Training log, 200 lines a second", _LOG.format(lines=400, pause=0.005), "15 or more"),
    Workload("Progress bar, 200 steps a second", _BAR, "15 or more"),
    Workload(
        "Widget, 200 updates a second",
        _WIDGET,
        "15 or more",
        "ipywidgets",
        "import ipywidgets; progress = ipywidgets.IntProgress(max=400); display(progress)",
    ),
)
WORKLOADS = (
    *TEXT,
    Workload("Training log, 10 lines a second", _LOG.format(lines=20, pause=0.1)),
    Workload("PNG plots", _PLOTS, "1.3 or more", "matplotlib", "import matplotlib.pyplot as plt, numpy as np"),
    Workload("Random data, 8 MiB", "comm.create_comm(buffers=[os.urandom(8 * 2**20)]).close()", "0.99 or more"),
)

BUFFER = 64 * 2**20
MAKE_BUFFER = f"{SETUP}; data = os.urandom({BUFFER})"
SEND_BUFFER = "comm.create_comm(buffers=[data]).close()"
