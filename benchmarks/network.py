"""Two network namespaces joined by shaped veth pairs. Nothing of the machine's own network is touched."""

import contextlib
import json
import os
import subprocess
import sys
import time

_INSIDE = "RAYKERNELS_BENCH_NAMESPACE"
QUEUE = "200ms"
"""How much a shaped link holds before it drops packets, as a home router might."""


def confine():
    """Run this program again in network and mount namespaces of its own, which have only loopback."""
    if os.environ.get(_INSIDE) != str(os.getpid()):
        os.environ[_INSIDE] = str(os.getpid())
        user = ["--map-current-user", "--keep-caps"] if os.getuid() else []
        os.execvp("unshare", ["unshare", "--net", "--mount", *user, sys.executable, *sys.argv])
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    run("ip link set lo up")


def run(command, prefix=()):
    return subprocess.run([*prefix, *command.split()], check=True, stdout=subprocess.PIPE, text=True).stdout


@contextlib.contextmanager
def background(command, **options):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def until(condition, what, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout}s for {what}.")
        time.sleep(0.05)


class Far:
    """The other machine. It lasts while this process holds its pipe; `prefix` runs a command there."""

    def __init__(self):
        pipe = subprocess.PIPE
        self._holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=pipe, stdout=pipe)
        self._holder.stdout.readline()
        self.pid = self._holder.pid
        self.prefix = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        run("ip link set lo up", self.prefix)

    def close(self):
        self._holder.communicate()


class Wire:
    """A link to `far`, whose end has the address `address`."""

    def __init__(self, far, number):
        self._device, self.address = f"wire{number}", f"10.77.{number}.2"
        self._ends = ((), far.prefix)
        run(f"ip link add name {self._device} type veth peer name {self._device} netns {far.pid}")
        for host, end in enumerate(self._ends, 1):
            run(f"ip address add 10.77.{number}.{host}/24 dev {self._device}", end)
            # No IPv6 chatter; and packets of 1,500 bytes, so that each one's headers are counted.
            run(f"ip link set {self._device} addrgenmode none", end)
            run(f"ip link set {self._device} gso_max_segs 1 up", end)

    def shape(self, megabits):
        burst = megabits * 500  # 4 ms
        for end in self._ends:
            run(f"tc qdisc replace dev {self._device} root tbf rate {megabits}mbit burst {burst} latency {QUEUE}", end)

    def bytes(self):
        """So far, both ways, with Ethernet, IP and TCP headers."""
        counts = json.loads(run(f"ip -json -statistics link show {self._device}"))[0]["stats64"]
        return counts["rx"]["bytes"] + counts["tx"]["bytes"]
