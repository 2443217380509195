"""A start and a round trip beside other ways to serve kernels, each through its server's REST API and websocket.

FOLDER holds an environment for each peer. Those that are missing are installed with uv, before the run is
confined to a network of its own.
"""

import contextlib
import functools
import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from pathlib import Path

import click
import network
import websocket
from ipykernel.kernelspec import get_kernel_dict

from raykernels.bench import latency, report, stage
from raykernels.bench.harness import LOCAL, OURS, settle, times_less
from raykernels.client.discovery.booting import listening
from raykernels.jupyter import kernelspec

PROVISIONERS, ENTERPRISE, GATEWAY = "gateway-provisioners", "Enterprise Gateway", "Kernel Gateway"
PRESPAWNED = "Kernel Gateway, prespawned"
PACKAGES = {
    "provisioners": ["gateway-provisioners==0.5.*", "paramiko", "ipykernel", "jupyter_server"],
    "enterprise": ["jupyter-enterprise-gateway==3.3.*"],
    "gateway": ["jupyter-kernel-gateway==3.0.*"],
}
TOKEN = secrets.token_hex(16)
_ports = itertools.count(8900)


def install(folder):
    uv = shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for name, packages in PACKAGES.items():
        if not (done := folder / name / "installed").exists():
            if uv is None:
                raise click.ClickException("The peers are installed with uv. Run `pip install uv`.")
            subprocess.run([uv, "venv", "-q", "--clear", "--python", sys.executable, folder / name], check=True)
            python = folder / name / "bin/python"
            subprocess.run([uv, "pip", "install", "-q", "--compile-bytecode", "-p", python, *packages], check=True)
            done.touch()


class Server:
    def __init__(self, stack, command, folder, **variables):
        self._address = f"127.0.0.1:{(port := next(_ports))}"
        path = f"{Path(command[0]).parent}:{os.environ['PATH']}"
        env = {**os.environ, "PATH": path, **dict.fromkeys(["JUPYTER_TOKEN", "KG_AUTH_TOKEN", "EG_AUTH_TOKEN"], TOKEN)}
        log = stack.enter_context((file := folder / f"{port}.log").open("w"))
        options = {"env": {**env, **variables}, "cwd": folder, "stdout": log, "stderr": log}
        server = stack.enter_context(network.background([*command, "--ip=127.0.0.1", f"--port={port}"], **options))
        network.until(lambda: server.poll() is not None or listening(self._address), command[0])
        if server.poll() is not None:
            raise click.ClickException(f"{command[0]} did not start:\n{file.read_text()[-2000:]}")

    def _ask(self, method, path="", body=None):
        url, headers = f"http://{self._address}/api/kernels{path}", {"Authorization": f"token {TOKEN}"}
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
            return json.loads(response.read() or "null")

    @contextlib.contextmanager
    def kernel(self, name):
        """A websocket to a new kernel of that kernelspec; with None, to one that the server started ahead."""
        body = {"name": name, "env": {"KERNEL_USERNAME": "bench"}}
        path = "/" + (self._ask("POST", body=body) if name else self._ask("GET")[0])["id"]
        url, header = f"ws://{self._address}/api/kernels{path}/channels", [f"Authorization: token {TOKEN}"]
        socket = websocket.create_connection(url, 300, header=header, http_no_proxy=["*"], skip_utf8_validation=True)
        try:
            yield socket
        finally:
            socket.close()
            self._ask("DELETE", path)


def run_cell(socket):
    """Milliseconds until the reply and the result have come."""
    began, msg_id = time.perf_counter(), uuid.uuid4().hex
    header = {"msg_id": msg_id, "msg_type": "execute_request", "session": "bench", "username": "", "version": "5.3"}
    content = {"code": latency.CELL, "silent": False, "allow_stdin": False}
    request = {"header": header, "parent_header": {}, "metadata": {}, "content": content, "channel": "shell"}
    socket.send(json.dumps(request))
    awaited = {"execute_reply", "execute_result", "idle"}
    while awaited:
        message = json.loads(socket.recv())
        if message["parent_header"].get("msg_id") == msg_id:
            awaited -= {message["header"]["msg_type"], message["content"].get("execution_state")}
    return (time.perf_counter() - began) * 1000


def first_result(kernel):
    settle(5)
    began = time.perf_counter()
    with kernel() as socket:
        run_cell(socket)
        return (time.perf_counter() - began) * 1000


def serve(stack, bench, peers, folder):
    """For each way, a function that gives a kernel."""
    os.environ.update(JUPYTER_PATH=str(folder / "share/jupyter"), JUPYTER_CONFIG_DIR=str(folder / "config"))
    kernelspec.install("plain", {**get_kernel_dict(), "env": {}}, prefix=str(folder))
    kernelspec.install("ray", kernelspec.build("ray", {"cluster": bench.cluster}), prefix=str(folder))
    command = [peers / "provisioners/bin/jupyter-ssh-spec", "install", "--remote-hosts=localhost", f"--prefix={folder}"]
    subprocess.run(command, check=True, capture_output=True)

    def jupyter(python, **variables):
        return Server(stack, [python, "-m", "jupyter_server", "--allow-root"], folder, **variables)

    ours = jupyter(sys.executable)
    logs = dict.fromkeys(["GP_KERNEL_LOG_DIR", "EG_KERNEL_LOG_DIR"], str(folder))
    provisioners = jupyter(peers / "provisioners/bin/python", KERNEL_USERNAME="bench", **logs)
    enterprise = Server(stack, [peers / "enterprise/bin/jupyter-enterprisegateway"], folder, **logs)
    # Its pool is filled once and never again, so it must hold a kernel for every trial.
    command = [peers / "gateway/bin/jupyter-kernelgateway", "--JupyterWebsocketPersonality.list_kernels=True"]
    pool = {"KG_PRESPAWN_COUNT": str(bench.runs + 1), "KG_DEFAULT_KERNEL_NAME": "plain"}
    gateway = Server(stack, command, folder, **pool)
    ways = {
        OURS: (ours, "ray"),
        LOCAL: (ours, "plain"),
        PROVISIONERS: (provisioners, "ssh_python"),
        ENTERPRISE: (enterprise, "plain"),
        PRESPAWNED: (gateway, None),
        GATEWAY: (gateway, "plain"),
    }
    return {label: functools.partial(server.kernel, name) for label, (server, name) in ways.items()}


def measure(bench, ways):
    with contextlib.ExitStack() as stack:
        sockets = {label: stack.enter_context(kernel()) for label, kernel in ways.items() if label != GATEWAY}
        trials = {label: functools.partial(run_cell, socket) for label, socket in sockets.items()}
        bench.interleave("Warming up", trials, 10)
        settle()
        trips = bench.interleave("Round trips", trials, 40 * bench.runs)
    starts = bench.interleave("Starts", {label: functools.partial(first_result, way) for label, way in ways.items()})
    return [
        times_less(what, "ms", found[OURS], found[label])
        for what, found in (("Start through a server", starts), ("Round trip through a server", trips))
        for label in found
        if label != OURS
    ]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, resolve_path=True, path_type=Path))
@click.option("--runs", type=click.IntRange(1), default=5, show_default=True)
@click.option("--install-only", is_flag=True, help="Install the peers, and measure nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def main(folder, runs, install_only, as_json):
    install(folder)
    if install_only:
        return
    network.confine()
    network.Wire(far := network.Far(), 0)  # two of the peers do not start without an address beside loopback
    found = report.Report()
    with contextlib.ExitStack() as stack:
        stack.callback(report.show, found, as_json)  # even if a server then fails to stop
        stack.callback(far.close)
        bench = stack.enter_context(stage.staged("embedded", runs))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raykernels-")))
        found.results["peers"] = measure(bench, serve(stack, bench, folder, scratch))


if __name__ == "__main__":
    main()
