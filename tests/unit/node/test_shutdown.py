"""How a kernel's process ends."""

from support import python

KILLED_WHILE_IT_WAITS = """
import os, sys, threading
from raykernels.node.inkernel.shutdown import Shutdown

shutdown = Shutdown(preloaded=False)
file = open({path!r}, "w")
file.write("kept")
threading.Thread(target=lambda: (threading.main_thread().join(), os._exit(0))).start()
shutdown.exit()
"""


def test_files_are_flushed_although_a_thread_never_ends(tmp_path):
    python(KILLED_WHILE_IT_WAITS.format(path=str(tmp_path / "out")))
    assert (tmp_path / "out").read_text() == "kept"


HELD_UP_BY_A_THREAD = """
import atexit, threading
from raykernels.node.inkernel import shutdown

shutdown.HURRY_AFTER = 0.2
ending = shutdown.Shutdown(preloaded=False)
stop = threading.Event()
threading.Thread(target=lambda: (stop.wait(), print("thread", flush=True))).start()
atexit.register(stop.set)
atexit.register(lambda: print(threading.current_thread().name, flush=True))
shutdown.expect_the_kill()
ending.exit()
"""


def test_exit_handlers_run_on_the_main_thread_although_another_has_not_ended():
    assert python(HELD_UP_BY_A_THREAD, timeout=60).stdout == "MainThread\nthread\n"
