import subprocess
import sys
from unittest import mock

from support import until

from raykernels.node.linux import usage

OBEYING = "import sys\nfor line in sys.stdin: exec(line); print(flush=True)"


def test_a_sleeping_kernel_is_not_read_again_but_its_growth_and_its_children_are_seen():
    def obey(code):
        print(code, file=nanny.stdin, flush=True)
        nanny.stdout.readline()

    def is_read():
        with mock.patch.object(usage, "read_proc", wraps=usage.read_proc) as read:
            meter.read()
        return read.called

    command = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, OBEYING]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as nanny:
        meter = usage.Meter(nanny.pid)
        obey("pass")
        until(lambda: not is_read())
        before = meter.usage.memory
        obey("kept = b'x' * 2**26")
        assert meter.read().memory > before + 2**25 and len(meter.pids) == 1
        until(lambda: not is_read())
        obey("import subprocess; child = subprocess.Popen(['sleep', '600'])")
        try:
            meter.read()
            assert len(meter.pids) == 2
        finally:
            obey("child.kill(); child.wait()")
