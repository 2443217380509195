"""`ray start`, without the work that no test needs. `TEST_RAY_WITHOUT` names the processes to leave out.

Each kernel has a Ray worker, and most of a worker's start is `import ray`. So each node of the tests has a fork server
that has imported Ray. The raylet starts this file as its worker, and that asks the server to fork the real one.
Workers with a runtime_env start as usual. So do all workers if `RAYKERNELS_TEST_FORK_WORKERS` is 0 or unset.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import struct
import subprocess
import sys

WORKER = "ray._private.workers.default_worker"
SERVER = "TEST_RAY_FORK_SERVER"
"""The variable that names the node's fork server, which listens on an abstract socket."""
METHODS = {"client": "start_ray_client_server", "logs": "start_log_monitor", "monitor": "start_monitor"}
STREAMS = [0, 1, 2]


def start_node():
    from ray._private import node, parameter, services
    from ray.scripts import scripts

    without = os.environ.get("TEST_RAY_WITHOUT", "").split()
    # The dashboard's process is slow to start, and queries cloud metadata addresses.
    if "--include-dashboard=true" in sys.argv:
        serve_only_jobs()
    else:
        node.Node.start_api_server = lambda *arguments, **options: None
    if "--head" in sys.argv:  # Ray would take a node that has outlived its head for a cluster at that address
        services.find_gcs_addresses = set
    for method in (METHODS[part] for part in without if part in METHODS):
        setattr(node.Node, method, lambda *arguments, **options: None)
    if "metrics" in without:
        leave_out_dashboard_agent()
    if SERVER in os.environ:
        fill_in = parameter.RayParams.update_if_absent
        parameter.RayParams.update_if_absent = lambda self, **given: fill_in(self, **given | {"worker_path": __file__})
    scripts.main()


def serve_only_jobs():
    """Leave out the dashboard's other modules. The one for usage statistics makes those queries."""
    from ray._private import services

    def start(command, kind, *arguments, stock=services.start_ray_process, **options):
        modules = ["--modules-to-load=JobHead,NodeHead"] if kind == "dashboard" else []
        return stock(command + modules, kind, *arguments, **options)

    services.start_ray_process = start


def leave_out_dashboard_agent():
    """That agent only exports metrics. But a raylet waits to be told its ports, and ends if its process does."""
    from ray import _raylet

    def command_line(command, join=subprocess.list2cmdline):
        if not any(word.endswith("dashboard/agent.py") for word in command):
            return join(command)
        flags = dict(word.split("=", 1) for word in command if "=" in word)
        for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
            _raylet.persist_port(flags["--session-dir"], flags["--node-id"], getattr(_raylet, f"{port}_PORT_NAME"), -1)
        return join([sys.executable, "-Sc", "import signal; signal.pause()"])

    subprocess.list2cmdline = command_line


def serve(listener, node):
    """Fork a worker for each request, and return in that worker. The server exits with the process `node`."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener.settimeout(1)
    while os.getppid() == node:
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            continue
        with connection:
            _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user == os.getuid() and os.fork() == 0:
                listener.close()
                return become_worker(connection)
    os._exit(0)


def become_worker(connection):
    """Take over the streams, arguments, variables and folder of the process that the raylet started."""
    os.setpgid(0, 0)  # a raylet ends a worker's whole group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(connection, 1, len(STREAMS))
    for number, stream in zip(STREAMS, streams, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    with connection.makefile() as request:
        sys.argv, variables, folder = json.load(request)
    os.environ.update(variables)
    os.chdir(folder)


def ask_for_worker():
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"\0{os.environ[SERVER]}")
        socket.send_fds(connection, [b"."], STREAMS)
        connection.sendall(json.dumps([sys.argv, dict(os.environ), os.getcwd()]).encode())


def main():
    del sys.path[0]  # a node must not see the tests' modules
    if sys.argv[1] != "start":
        return ask_for_worker() if "--runtime-env-hash=0" in sys.argv else runpy.run_module(WORKER, run_name="__main__")
    if sys.platform == "linux" and os.environ.get("RAYKERNELS_TEST_FORK_WORKERS", "0") != "0":
        importlib.import_module(WORKER)
        del sys.modules[WORKER]  # it is to run again, as a program
        importlib.import_module("ray.dag.compiled_dag_node")  # Ray imports this in every actor
        gc.freeze()
        os.environ[SERVER] = f"light-ray-{os.urandom(8).hex()}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{os.environ[SERVER]}")
            listener.listen(128)
            node = os.getpid()
            if os.fork() == 0:
                serve(listener, node)
                return runpy.run_module(WORKER, run_name="__main__")
    return start_node()


if __name__ == "__main__":
    main()
