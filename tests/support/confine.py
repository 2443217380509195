"""Runs a command with only loopback and a process table of its own, where the system allows.

Ray listens on every interface and looks for cloud metadata, and a test that fails may leave processes behind.
"""

import os
import shutil
import socket
import struct
import subprocess
import sys

INSIDE = "--inside"


def as_init(command):
    import fcntl

    set_flags, up = 0x8914, 1
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sh22x", b"lo", up))
    unproxied = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    child = subprocess.Popen(command, env=unproxied)
    while True:  # as process 1, we inherit every orphan
        try:
            pid, status = os.wait()
        except KeyboardInterrupt:
            continue
        if pid == child.pid:
            return os.waitstatus_to_exitcode(status)


def main(command):
    if command[0] == INSIDE:
        return as_init(command[1:])
    unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    unshare += ["--map-root-user"] if os.getuid() else []
    if shutil.which("unshare") and subprocess.run([*unshare, "true"], capture_output=True).returncode == 0:
        command = [*unshare, sys.executable, __file__, INSIDE, *command]
    else:
        print("This system allows no private network, so Ray will listen on its real ones.", file=sys.stderr)
    return os.execvp(command[0], command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
