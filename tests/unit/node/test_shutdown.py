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
