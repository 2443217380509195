"""Saving a kernel from a fork of it, which must see the kernel as it was and leave it alone."""

from __future__ import annotations

import json
import shutil
from types import SimpleNamespace

import pytest
from local_kernel import with_agent

BEFORE = """
import mmap, os, random, sqlite3, subprocess, threading
random.seed(1)
open("lines", "w").write("1\\n2\\n3\\n"); looping = open("lines"); next(looping)
open("log", "w").write("a"); log = open("log", "a"); log.write("b")
fresh = open("fresh", "w"); fresh.write("c")
failed = subprocess.Popen(["sh", "-c", "exit 3"]); os.waitid(os.P_PID, failed.pid, os.WEXITED | os.WNOWAIT)
done = threading.Event(); busy = threading.Thread(target=done.wait, name="mine", daemon=True); busy.start()
in_memory = sqlite3.connect(":memory:"); in_memory.execute("create table t as select 7")
on_disk = sqlite3.connect("disk.db"); shared = mmap.mmap(-1, 1)
class Loud:
    def __reduce__(self): print("pickled", flush=True); return Loud, ()
loud = Loud()
"""
SAVE = """
def save():
    import json
    from raykernels.node import snapshot
    from raykernels.node.inkernel import baseline, forking
    from raykernels.node.linux import children
    if pid := forking.fork():
        return os.waitpid(pid, 0) and None
    try:
        os.setsid()
        open("/proc/self/comm", "w").write(children.WRITER)
        if forking.fork_again():
            os.wait()
        else:
            report = snapshot.save(get_ipython(), baseline.Baseline.now(), "snapshot", force=True)
            open("report", "w").write(json.dumps(report))
    finally:
        os._exit(0)
globals().pop("save")()
"""
AFTER = {
    "print(random.random() == random.Random(1).random())": "True",
    "print(list(looping))": r"['2\n', '3\n']",
    "log.write('d'); log.close(); print(open('log').read())": "abd",
    "fresh.write('e'); fresh.close(); print(open('fresh').read())": "ce",
    "print(failed.poll())": "3",
    "print(in_memory.execute('select * from t').fetchall())": "[(7,)]",
}


@pytest.fixture(scope="module")
def forked(tmp_path_factory):
    root = tmp_path_factory.mktemp("forked")
    with with_agent(root / "a") as kernel:
        kernel.run(BEFORE)
        printed = kernel.run(SAVE)
        shutil.copytree(root / "a", root / "b")
        outputs = {"the kernel": {code: kernel.run(code) for code in AFTER}}
    with with_agent(root / "b") as kernel:
        kernel.request("restore", path="snapshot")
        outputs["its copy"] = {code: kernel.run(code) for code in AFTER}
    return SimpleNamespace(printed=printed, outputs=outputs, report=json.loads((root / "a/report").read_text()))


@pytest.mark.parametrize("where", ["the kernel", "its copy"])
@pytest.mark.parametrize("code", AFTER)
def test_the_kernel_and_its_copy_both_go_on_from_the_fork(forked, where, code):
    assert forked.outputs[where][code] == AFTER[code]


def test_what_a_fork_cannot_save_is_named(forked):
    assert set(forked.report["skipped"]) == {"thread mine", "busy", "on_disk", "shared"}


def test_nothing_that_a_fork_prints_reaches_the_notebook(forked):
    assert forked.printed == ""
