"""The link on a shaped network, beside plain ZMQ and `ssh -C`. It needs Linux, iproute2, util-linux and OpenSSH.

The client is in one network namespace, and the kernels and an embedded cluster are in another.
"""

import contextlib
import functools
import getpass
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import network
import zmq
from jupyter_client.connect import port_names, write_connection_file
from network import Far, Wire, background, until

from raykernels.bench import latency, report, stage, throughput, workloads
from raykernels.bench.bandwidth import PLAIN
from raykernels.bench.harness import OURS, Figure, Row, client_of, run_cell, settle, times_as_much, times_less
from raykernels.client.discovery.booting import listening

SSH = "ssh -C"
RELAY_PORT, SSH_PORT = 10070, 2222
IDLE = "time.sleep(600)"
FLOOD = """
import base64
while True:  # 32 Mbit/s
    print(base64.b64encode(os.urandom(30_000)).decode(), flush=True)
    time.sleep(0.01)
"""
INTERRUPT_AFTER = 1


def ours(stack, bench, far, wire, folder):
    (config := folder / "config.toml").write_text(f'[relay]\nhost = "0.0.0.0"\nport = {RELAY_PORT}\n')
    os.environ["RAYKERNELS_HOME"] = str(folder / "home")
    command = [*far.prefix, sys.executable, "-m", "raykernels"]
    options = {"check": True, "stdout": subprocess.DEVNULL, "env": dict(os.environ)}
    stack.callback(subprocess.run, [*command, "down", "--cluster=embedded", "--force"], **options)
    subprocess.run([*command, "up", "--cluster=embedded", f"--config={config}"], **options)
    os.environ["RAYKERNELS_RELAY"] = f"{wire.address}:{RELAY_PORT}"
    return stack.enter_context(bench.start()).connection_file


def ipykernel(stack, far, file, ip, first_port):
    ports = {name: first_port + offset for offset, name in enumerate(port_names)}
    _, connection = write_connection_file(str(file), ip=ip, key=os.urandom(16).hex().encode(), **ports)
    command = [*far.prefix, sys.executable, "-m", "ipykernel_launcher", "-f", file]
    stack.enter_context(background(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    return connection


def plain(stack, bench, far, wire, folder):
    return ipykernel(stack, far, folder / "plain.json", wire.address, 9000)


def ssh(stack, bench, far, wire, folder):
    connection = ipykernel(stack, far, folder / "ssh.json", "127.0.0.1", 9100)
    until(lambda: f":{connection['iopub_port']} " in network.run("ss -Hltn", far.prefix), "a kernel")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known").write_text(f"[{wire.address}]:{SSH_PORT} {(folder / 'host.pub').read_text()}")
    if os.getuid() == 0 and not os.path.isdir("/run/sshd"):  # root's sshd needs it; the mount is ours alone
        network.run("mount -t tmpfs -o mode=755 none /run")
        os.mkdir("/run/sshd", 0o755)
    server = [f"ListenAddress={wire.address}:{SSH_PORT}", f"HostKey={folder}/host", "PidFile=none", "StrictModes=no"]
    server += [f"AuthorizedKeysFile={folder}/user.pub", "AuthenticationMethods=publickey", "LogLevel=FATAL"]
    sshd = [shutil.which("sshd"), "-D", "-e", "-f", os.devnull, *(f"-o{option}" for option in server)]
    stack.enter_context(background([*far.prefix, *sshd]))
    until(lambda: listening(f"{wire.address}:{SSH_PORT}"), "sshd")
    client = [f"UserKnownHostsFile={folder}/known", "IdentitiesOnly=yes", "BatchMode=yes", f"Port={SSH_PORT}"]
    command = ["ssh", "-C", "-N", "-F", os.devnull, "-i", folder / "user", *(f"-o{option}" for option in client)]
    command += [f"-L{connection[name]}:127.0.0.1:{connection[name]}" for name in port_names]
    stack.enter_context(background([*command, f"{getpass.getuser()}@{wire.address}"]))
    until(lambda: listening(f"127.0.0.1:{connection['shell_port']}"), "the ssh tunnel", 30)
    return connection


def kilobytes(client, wire, cell):
    before = wire.bytes()
    run_cell(client, cell)
    time.sleep(0.3)  # for the last acknowledgements
    return (wire.bytes() - before) / 1000


def interrupted(client, cell):
    """Milliseconds from the interrupt to the cell's reply, while output is read as it comes."""
    poller = zmq.Poller()
    for channel in (client.iopub_channel, client.shell_channel):
        poller.register(channel.socket, zmq.POLLIN)
    client.execute(cell, stop_on_error=False)
    due, asked, delay, idle = time.perf_counter() + INTERRUPT_AFTER, None, None, False
    while delay is None or not idle:
        ready = dict(poller.poll(10))
        if asked is None and time.perf_counter() > due:
            asked = time.perf_counter()
            client.control_channel.send(client.session.msg("interrupt_request", {}))
        if client.shell_channel.socket in ready:
            delay = (time.perf_counter() - asked) * 1000
            assert client.get_shell_msg()["content"]["ename"] == "KeyboardInterrupt"
        if client.iopub_channel.socket in ready:
            idle = client.get_iopub_msg()["content"].get("execution_state") == "idle"
        if time.perf_counter() > due + 120:
            raise TimeoutError("An interrupted cell did not end.")
    client.get_control_msg(timeout=60)
    return delay


def measure(bench, clients, wires, counted, timed):
    """Adds rows of bytes to `counted`, and of times to `timed`."""

    def compare(what, trial, runs=None):
        return bench.interleave(what, {side: functools.partial(trial, side) for side in clients}, runs)

    def everywhere(cell):
        for client in clients.values():
            run_cell(client, cell)

    def shape(megabits):
        for wire in wires.values():
            wire.shape(megabits)

    few = bench.runs // 3 + 1  # of what is slow, and varies little
    everywhere(workloads.MAKE_BUFFER)
    shape(100)
    settle()
    found = compare(
        what := "Round trip at 100 Mbit/s", lambda side: run_cell(clients[side], latency.CELL), 40 * bench.runs
    )
    timed += [times_as_much(what, "ms", found[OURS], found[peer]) for peer in (PLAIN, SSH)]

    for work in workloads.WORKLOADS:
        everywhere(work.setup)
        found = compare(work.name, lambda side, cell=work.cell: kilobytes(clients[side], wires[side], cell), few)
        for peer, target in ((PLAIN, work.target), (SSH, "2 or more" if work in workloads.TEXT else "")):
            counted.append(times_less(work.name, "kB", found[OURS], found[peer], "times fewer bytes", target))

    found = compare(what := "64 MiB at 100 Mbit/s", lambda side: 8 * throughput.speed(clients[side]), few)
    timed.append(times_as_much(what, "Mbit/s", found[OURS], Figure.of("the link", [100]), "of it", "0.9 or more"))
    timed += [times_as_much(what, "Mbit/s", found[OURS], found[peer], "times as fast") for peer in (PLAIN, SSH)]

    shape(10)
    idle = bench.interleave("Interrupt, idle link", {"the idle link": lambda: interrupted(clients[OURS], IDLE)})
    found = compare(what := "Interrupt in a flood at 10 Mbit/s", lambda side: interrupted(clients[side], FLOOD))
    later = found[OURS].median - idle["the idle link"].median
    timed.append(Row(what, "ms", found[OURS], idle["the idle link"], later, "ms later", "200 or less"))
    timed += [times_less(what, "ms", found[OURS], found[peer]) for peer in (PLAIN, SSH)]


@click.command(help=__doc__)
@click.option("--runs", type=click.IntRange(1), default=5, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def main(runs, as_json):
    network.confine()
    far, clients, wires = Far(), {}, {}
    found = report.Report(results={"link-bytes": [], "link-time": []})
    with contextlib.ExitStack() as stack:
        stack.callback(report.show, found, as_json)  # also what was measured before a failure
        stack.callback(far.close)
        bench = stack.enter_context(stage.staged("embedded", runs, cluster=False))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raykernels-")))
        # A wire for each, so that one's keep-alives are not counted against another.
        for number, (side, reach) in enumerate({OURS: ours, PLAIN: plain, SSH: ssh}.items()):
            bench.progress(f"Setting up {side}", 0, 1)
            wires[side] = Wire(far, number)
            clients[side] = stack.enter_context(client_of(reach(stack, bench, far, wires[side], folder)))
        measure(bench, clients, wires, *found.results.values())


if __name__ == "__main__":
    main()
