"""What must not be there once the users have gone."""

import contextlib
import re
import time
from pathlib import Path

import psutil
from support import cli, until

import raykernels
from raykernels.node.inkernel.kernel import CLAIMED

from .site import SPARES

GONE_WITHIN = 15


def _processes():
    """The soak has a process table of its own."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            yield process, " ".join(process.cmdline()).strip(), process.status()


def _is_a_kernels(process, command, site):
    with contextlib.suppress(psutil.Error):
        return Path(process.cwd()).is_relative_to(site.scratch) or "raykernels_hold" in command
    return False


def _of_kernels(site):
    """While the service is up, it keeps spares and prewarmed kernels."""
    processes, actors = list(_processes()), site.actors("kernel-")
    nodes = [node for _, _, node in actors]
    stored = ("snapshots/*", "uploads/*", "checkpoints/*/*", "runs/*.files")
    patterns = [(site.store, f"state/{pattern}") for pattern in stored]
    patterns += [(site.scratch, "*/.packages/tmp*"), *((disk, f"*/{CLAIMED}") for disk in site.disks.values())]
    return {
        "reservation": site.ray("driver.reservations()"),
        "process": [
            *(f"{each.pid} {command}" for each, command, _ in processes if _is_a_kernels(each, command, site)),
            *(f"the actor {name}, beyond the spares" for name, _, node in actors if nodes.count(node) > SPARES),
        ],
        "file": [str(file) for folder, pattern in patterns for file in folder.glob(pattern)],
        "paused worker": [
            f"{each.pid} {command}" for each, command, status in processes if status == psutil.STATUS_STOPPED
        ],
        "kernel": [f"{info.name}, {info.state}" for info in raykernels.list_kernels("*")],
    }


def _of_the_service(site):
    def ours(command):
        return re.search(r"raykernels[._-](node|hold|template)|^ray::(?!IDLE|\w+Agent)", command)

    return {
        "process": [f"{each.pid} {command}" for each, command, _ in _processes() if ours(command)],
        "file": [str(file) for disk in site.disks.values() for file in disk.iterdir()],
    }


def check_they_are_seen(site, tally):
    """A check that cannot see a kernel which is there would pass whatever was left."""
    with raykernels.start(namespace="control") as kernel:
        (process := psutil.Process(kernel.info().pid)).suspend()
        until(lambda: process.status() == psutil.STATUS_STOPPED)
        found = [*_of_kernels(site).items(), *_of_the_service(site).items()]
        process.resume()
    for kind in [kind for kind, things in found if not things]:
        tally.violate("blind", f"The check for a {kind} that is left does not see a stopped kernel's.")


def _check(find, site, tally, when):
    deadline = time.monotonic() + GONE_WITHIN
    while any((found := find(site)).values()) and time.monotonic() < deadline:
        time.sleep(0.3)
    for kind, things in found.items():
        if things:
            tally.violate(f"{kind} left", f"{when}: {'; '.join(things)}")


def check_none(site, tally):
    _check(_of_kernels, site, tally, "After every kernel was closed")
    cli("down", "--force", timeout=120)
    _check(_of_the_service, site, tally, "After the service was taken down")
