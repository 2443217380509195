"""How long `raykernels usage` takes to sum a year of 1,000 kernels a day.

    python benchmarks/usage.py

Each day's kernels belong to 1,000 different namespaces. That is the worst case, since the kernels of one namespace,
profile and day share a row. The figures are for the controller's query, and are the medians of five.
"""

from __future__ import annotations

import random
import statistics
import tempfile
import time
import timeit
from pathlib import Path

from raykernels.cluster.controller.usage_table import DAY, Key, UsageTable
from raykernels.units import format_size
from raykernels.wire.operating import UsageRow

HOURS = [name for name in UsageRow.__struct_fields__ if "_hours" in name and not name.startswith("other")]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        table = UsageTable(Path(folder))
        for start in range(int(time.time()) - 364 * DAY, int(time.time()) + 1, DAY):
            keys = [Key(start, f"user{number}", f"profile{number % 5}") for number in range(1000)]
            table.add({key: {"starts": 1, **{name: random.random() for name in HOURS}} for key in keys})
            table.expire(400 * DAY)
        print(f"The file has {format_size(table.file.stat().st_size)}.")
        for by, namespace in [("namespace", None), ("profile", None), ("day", None), ("day", "user1")]:
            seconds = timeit.repeat(lambda by=by, of=namespace: table.sums(0, [by], of), number=1)
            print(f"By {by}, of {namespace or 'everybody'}: {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    main()
