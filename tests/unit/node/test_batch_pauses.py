"""Stopping real processes, and measuring them."""

from __future__ import annotations

import os
import subprocess
import sys
import time

import psutil
import pytest
from support import until

from raykernels.node.linux import pauses

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="pausing needs Linux")


def stopped(process: psutil.Process) -> bool:
    return process.status() == psutil.STATUS_STOPPED


@pytest.fixture
def launch():
    started: list[psutil.Popen] = []

    def launch(*command: str, **options) -> psutil.Popen:
        started.append(psutil.Popen(command, **options))
        return started[-1]

    yield launch
    for root in started:
        if root.poll() is None:
            for process in [root, *root.children(recursive=True)]:
                process.kill()
        root.communicate()


def test_a_family_is_paused_and_continued(launch):
    shell = launch("sh", "-c", "setsid sleep 600 & wait")
    (child,) = until(shell.children)
    descriptors = psutil.Process().num_fds()
    held = pauses.pause_family(shell)
    until(lambda: stopped(shell) and stopped(child))
    for pause in held:
        pause.end()
    assert not stopped(shell) and not stopped(child)
    assert psutil.Process().num_fds() <= descriptors


def test_a_paused_process_goes_on_when_its_pauser_is_killed(launch):
    victim = launch("sleep", "600")
    code = "import psutil, sys; from raykernels.node.linux.pauses import Pause; "
    code += "Pause(psutil.Process(int(sys.argv[1]))); input()"
    pauser = launch(sys.executable, "-c", code, str(victim.pid), stdin=subprocess.PIPE)
    until(lambda: stopped(victim))
    assert not pauser.children()  # so this kill leaves nothing of it
    pauser.kill()
    until(lambda: victim.status() == psutil.STATUS_SLEEPING)


def test_what_somebody_else_stopped_stays_stopped(launch):
    process = launch("sleep", "600")
    process.suspend()
    until(lambda: stopped(process))
    assert pauses.pause_family(process) == []
    assert stopped(process)


def test_the_meter_sees_children_wait_for_a_core(launch):
    core = str(min(os.sched_getaffinity(0)))
    shell = launch("taskset", "-c", core, "sh", "-c", "for _ in 1 2 3; do while :; do :; done & done; wait")
    until(lambda: pauses.runnable_threads(shell) == 3 == len(shell.children()))
    meter = pauses.CpuMeter(shell)
    time.sleep(0.3)
    ran, waited = meter.read()
    assert 0 < ran < waited
