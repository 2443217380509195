"""A kernel that woke, beside the one that was saved and never stopped. The cases are in `waking/`."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from local_kernel import with_agent

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CASES = {file.stem: tomllib.loads(file.read_text()) for file in Path(__file__).with_name("waking").glob("*.toml")}
RUNNER = Path(__file__).parents[2] / "benchmarks/waking.py"


def outputs(kernel, code):
    reply, messages = kernel.execute(code)
    contents = [(message["msg_type"], message["content"]) for message in messages]
    return {
        "error": reply.get("evalue"),
        "text": "".join(content["text"] for kind, content in contents if kind == "stream"),
        "data": [content for _, content in contents if "data" in content],
    }


@pytest.fixture(scope="module")
def woken(tmp_path_factory):
    """For each file of cases: the reports, and what each `after` put out in the two kernels."""
    results = {}

    def run(file):
        if file not in results:
            results[file] = result = {}  # A failure here is not repeated for each case.
            root = tmp_path_factory.mktemp(file)
            with with_agent(root / "a") as kernel:
                for case in CASES[file].values():
                    kernel.run(case["before"])
                result["saved"] = kernel.request("save", path=str(root / "snapshot"), force=True)
                shutil.copytree(root / "a", root / "b")
                result["stock"] = {name: outputs(kernel, case["after"]) for name, case in CASES[file].items()}
            with with_agent(root / "b") as kernel:
                result["restored"] = kernel.request("restore", path=str(root / "snapshot"))
                result["woken"] = {name: outputs(kernel, case["after"]) for name, case in CASES[file].items()}
        return results[file]

    return run


@pytest.mark.parametrize("file", CASES)
@pytest.mark.parametrize("report", ["saved", "restored"])
def test_nothing_is_lost_or_in_doubt(woken, file, report):
    found = woken(file)[report]
    assert (found.get("evalue"), found.get("skipped"), found.get("doubts")) == (None, {}, {})


@pytest.mark.parametrize(("file", "case"), [(file, case) for file in CASES for case in CASES[file]])
def test_the_next_cell_puts_out_the_same(woken, file, case):
    stock = woken(file)["stock"][case]
    assert stock["error"] is None
    assert stock["text"] or stock["data"]
    assert woken(file)["woken"][case] == stock


def test_the_runner_finds_a_difference_that_nothing_warned_of(tmp_path):
    # No snapshot keeps the id of a process.
    cells = [
        "import os; open('pid', 'w').write(str(os.getpid()));",
        "print(open('pid').read() == str(os.getpid()))",
    ]
    notebook = tmp_path / "pid.ipynb"
    notebook.write_text(json.dumps({"cells": [{"cell_type": "code", "source": cell} for cell in cells]}))
    done = subprocess.run([sys.executable, RUNNER, "--preload=", notebook], capture_output=True, text=True)
    assert "cell 2 differs: 'stdout: True' became 'stdout: False'" in done.stdout
    assert done.returncode == 1
