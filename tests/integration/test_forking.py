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
# Each is the top level of a module of the user's, and adds a row, a byte or a file to what is in `effects/`.
EFFECTS = {
    "appends": "open('effects/appended', 'a').write('x')",
    "hides_it": "try: print(file=open('effects/hidden', 'a'), flush=True)\nexcept: pass",
    "spawns": "import subprocess; subprocess.run('echo >> effects/spawned', shell=True)",
    "inserts": "import sqlite3; sqlite3.connect('effects/db').executescript('insert into t values (1)')",
    "in_c": "import ctypes; ctypes.CDLL(None).mkstemp(ctypes.create_string_buffer(b'effects/XXXXXX'))",
    "makes_a_folder": "import os; os.mkdir(f'effects/{os.getpid()}')",
    "removes": "import pathlib; pathlib.Path('effects/precious').unlink(missing_ok=True)",
    "sends": "import socket; socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'x', 'inbox')",
    "defers": "import threading; threading.Timer(0.05, lambda: open('effects/late', 'a').write('x')).start()",
    "depends": "from appends import answer",
}
IMPORT = f"""
import importlib, pathlib, socket
os.mkdir("effects"); sqlite3.connect("effects/db").execute("create table t (n)").connection.close()
inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); inbox.bind("inbox"); inbox.setblocking(False)
for name, source in {EFFECTS}.items():
    pathlib.Path(name + ".py").write_text(source + "\\ndef answer(): return __name__")
    importlib.invalidate_caches(); importlib.import_module(name)
[thread.join() for thread in threading.enumerate() if isinstance(thread, threading.Timer)]
inbox.recv(1); open("effects/precious", "w").close()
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
    f"print(all(importlib.import_module(name).answer() == name for name in {list(EFFECTS)}))": "True",
    "print(failed.poll())": "3",
    "print(in_memory.execute('select * from t').fetchall())": "[(7,)]",
}


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def forked(tmp_path_factory):
    root = tmp_path_factory.mktemp("forked")
    with with_agent(root / "a") as kernel:
        kernel.run(BEFORE)
        kernel.run(IMPORT)
        effects = {"the imports": contents(root / "a/effects")}
        printed = kernel.run(SAVE)
        effects["the save"] = contents(root / "a/effects")
        received = kernel.execute("inbox.recv(1)")[0].get("ename")
        shutil.copytree(root / "a", root / "b", ignore=shutil.ignore_patterns("inbox"))
        outputs = {"the kernel": {code: kernel.run(code) for code in AFTER}}
    with with_agent(root / "b") as kernel:
        kernel.request("restore", path="snapshot")
        outputs["its copy"] = {code: kernel.run(code) for code in AFTER}
    effects["the wake"] = contents(root / "b/effects")
    report = json.loads((root / "a/report").read_text())
    return SimpleNamespace(printed=printed, outputs=outputs, report=report, effects=effects, received=received)


@pytest.mark.parametrize("where", ["the kernel", "its copy"])
@pytest.mark.parametrize("code", AFTER)
def test_the_kernel_and_its_copy_both_go_on_from_the_fork(forked, where, code):
    assert forked.outputs[where][code] == AFTER[code]


def test_what_a_fork_cannot_save_is_named(forked):
    assert set(forked.report["skipped"]) == {"thread mine", "busy", "on_disk", "shared", "inbox"}


@pytest.mark.parametrize("after", ["the save", "the wake"])
def test_what_a_users_module_did_to_files_is_not_repeated(forked, after):
    assert forked.effects[after] == forked.effects["the imports"]


def test_what_a_users_module_sent_is_not_sent_again(forked):
    assert forked.received == "BlockingIOError"


def test_modules_that_are_not_run_again_raise_no_doubt(forked):
    assert forked.report["doubts"] == {}


def test_nothing_that_a_fork_prints_reaches_the_notebook(forked):
    assert forked.printed == ""
