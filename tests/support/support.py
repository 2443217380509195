"""Real Ray clusters for tests, and ways to wait on them."""

import concurrent.futures
import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import venv
from pathlib import Path

import psutil

PARTS = {"client", "logs", "monitor", "metrics"}
"""Processes of Ray's that take seconds of CPU each, so a cluster has only those that it names in `needs`."""
RAY = [sys.executable, str(Path(__file__).with_name("light_ray.py"))]
# Given no ports, a raylet waits for its agents to choose some, and on a loaded machine gives up.
AGENTS = ("runtime-env-agent", "metrics-export", "dashboard-agent-grpc", "dashboard-agent-listen")
SERVE = """
import json, os, sys, traceback
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for line in sys.stdin:
    *before, last = json.loads(line).splitlines()
    try:
        exec("\\n".join(before))
        answer = False, eval(last)
    except Exception:
        answer = True, traceback.format_exc()
    print(json.dumps(answer, default=str), file=answers, flush=True)
"""

_PORTS = itertools.cycle(random.sample(range(20000, 32000), 12000))

SHARED = contextlib.ExitStack()
"""Holds a cluster that several files use. It is closed after their last test, since an idle Ray is not free."""


def until(condition, timeout=60, what=None):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout}s: {what or condition}"
        time.sleep(0.03)
    return value


def free_port():
    """A port below those that Linux gives to outgoing connections, which could take it before its server does."""
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            return port


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def cli(*arguments, check=True, env=None, **options):
    command = [sys.executable, "-m", "raykernels", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(env or {})}, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def python(code, *, env=None, check=True, **options):
    """Run a program in a process of its own."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(env or {})}, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def value(kernel, expression):
    """Evaluate the last line of a cell to something that JSON can hold."""
    *before, last = textwrap.dedent(expression).strip().splitlines()
    code = "\n".join([*before, f"print(__import__('json').dumps({last}, default=str))"])
    return json.loads(kernel.execute(code, timeout=120).raise_for_error().stdout.splitlines()[-1])


def thin_python(folder):
    """An interpreter that sees our packages from an empty environment, for Ray copies the one that it runs in."""
    venv.create(folder, symlinks=True)
    sites = "".join(f"import site; site.addsitedir({place!r})\n" for place in site.getsitepackages())
    next(folder.glob("lib/*/site-packages")).joinpath("outer.pth").write_text(sites)
    return str(folder / "bin/python")


class Program:
    """A Python process that stays. Calling it runs code there, and returns the value of the last line."""

    def __init__(self, python, *, env, cwd):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([python, "-c", SERVE], stdin=pipe, stdout=pipe, text=True, env=env, cwd=cwd)

    def __call__(self, code):
        print(json.dumps(textwrap.dedent(code).strip()), file=self.process.stdin, flush=True)
        failed, answer = json.loads(self.process.stdout.readline())
        assert not failed, answer
        return answer

    def close(self):
        """Kill it. Its children may hold its output open, so that is not read to its end."""
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


class Threads(concurrent.futures.ThreadPoolExecutor):
    """Does not wait for its work when a test has failed, since that work may never end."""

    def __exit__(self, failure, *_):
        self.shutdown(wait=failure is None)


class Node:
    def __init__(self, process, name):
        self.process, self.name = process, name
        self.selector = {"name": name}

    def kill(self):
        """As a machine that loses power: only processes below the one that we started."""
        with contextlib.suppress(psutil.Error):
            family = [root := psutil.Process(self.process.pid), *root.children(recursive=True)]
            for member in family:
                with contextlib.suppress(psutil.Error):
                    member.send_signal(signal.SIGKILL)
        self.process.wait()


class RayCluster:
    """A head, and nodes added with `add_node`. Each node has the label `name`. Use it as a context manager.

    It has a RAYKERNELS_HOME of its own: pass `cluster=it.address` to the API, and `env=it.env` to commands.
    """

    def __init__(self, cpus=2, *, client_port=None, env=None, needs=(), **head):
        self.folder = Path(tempfile.mkdtemp(prefix="rk-", dir="/tmp"))
        port = free_port()
        client_port = client_port or free_port()
        self.address, self.client_address = f"127.0.0.1:{port}", f"ray://127.0.0.1:{client_port}"
        self.env = {"RAYKERNELS_HOME": str(self.folder / "home"), "RAYKERNELS_CLUSTER": self.address}
        self._env = {
            **os.environ,
            "RAYKERNELS_HOME": self.env["RAYKERNELS_HOME"],
            "GRPC_ENABLE_FORK_SUPPORT": "0",  # with it, Ray Client's server sometimes aborts as it forks
            # Each idle node would spend a tenth of a core on looking for new logs, and on its own statistics.
            "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
            "LOG_NAME_UPDATE_INTERVAL_S": "1",
            "REPORTER_UPDATE_INTERVAL_MS": "600000",
            "RAYKERNELS_TEST_FORK_WORKERS": os.environ.get("RAYKERNELS_TEST_FORK_WORKERS", "1"),
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_metrics_collection": str(int("metrics" in needs)),
            "TEST_RAY_WITHOUT": " ".join(PARTS - set(needs)),
            **(env or {}),
        }
        self._env.pop("RAYKERNELS_CLUSTER", None)
        self.nodes = {}
        self._driver = None
        self._head_cpus = cpus
        arguments = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={self.folder}/ray"]
        arguments += [f"--ray-client-server-port={client_port}", *head.pop("arguments", ())]
        self._head_options = {"arguments": arguments, **head}
        try:
            self.start_head()
        except BaseException:
            self.close()
            raise

    def start_head(self, **options):
        """Start the head, or start it again at the same address after it was killed."""
        if self._driver:
            self._driver.close()
            self._driver = None
        self._head_options |= options
        self.head = self._start("head", self._head_cpus, **self._head_options)

    def add_node(self, name, cpus=2, *, arguments=(), **options):
        """Options: gpus, memory, resources, labels, env, `python`, `prefix` (to run it under), `arguments`."""
        return self._start(name, cpus, arguments=[f"--address={self.address}", *arguments], **options)

    def _start(
        self,
        name,
        cpus,
        *,
        arguments,
        gpus=0,
        memory=4 * 2**30,
        resources=None,
        labels=None,
        env=None,
        prefix=(),
        python=sys.executable,
    ):
        labels = ",".join(f"{key}={label}" for key, label in {"name": name, **(labels or {})}.items())
        command = [
            *prefix,
            python,
            *RAY[1:],
            "start",
            "--block",
            "--disable-usage-stats",
            "--node-ip-address=127.0.0.1",
        ]
        command += [f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--memory={memory}", f"--labels={labels}"]
        command += [f"--resources={json.dumps(resources or {})}", f"--object-store-memory={200 * 2**20}"]
        command += [
            "--min-worker-port=0",
            "--max-worker-port=0",
            *(f"--{agent}-port={free_port()}" for agent in AGENTS),
            *arguments,
        ]
        log = self.folder / f"{name}.log"
        for _ in range(3):  # a port that was free may have been taken
            with log.open("w") as output:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env={**self._env, "PYTHONUNBUFFERED": "1", **(env or {})},
                    cwd=self.folder,
                    start_new_session=True,
                )
            node = self.nodes[name] = Node(process, name)
            until(lambda p=process: "Ray runtime started" in log.read_text() or p.poll() is not None, 120, name)
            if process.poll() is None:
                return node
        raise AssertionError(log.read_text())

    def up(self, config=""):
        """Put the service up, or change its config."""
        (file := self.folder / "config.toml").write_text(textwrap.dedent(config))
        return cli("up", "--config", file, env=self.env)

    def ray(self, code):
        """Run code in a Ray driver that stays, and return the value of its last line.

        The tests' own process never initialises Ray: that would decide which cluster `start` finds.
        """
        if self._driver is None:
            self._driver = Program(sys.executable, env=self._env, cwd=self.folder)
            self._driver(f"import ray\nray.init({self.address!r}, logging_level='ERROR') and None")
        return self._driver(code)

    def free(self, resource):
        return round(self.ray("ray.available_resources()").get(resource, 0), 4)

    def pid_of(self, actor):
        """Once it is running."""
        code = f"""
            handle = ray.get_actor({actor!r}, namespace='raykernels')
            entry = ray._private.state.actors(handle._actor_id.hex())
            entry['State'] == 'ALIVE' and entry['Pid']
        """
        return until(lambda: (pid := self.ray(code)) and alive(pid) and pid)

    def close(self):
        if self._driver:
            self._driver.close()
        for node in reversed(self.nodes.values()):
            node.kill()
        if kept := os.environ.get("RAYKERNELS_TEST_LOGS"):
            shutil.copytree(self.folder / "ray/session_latest/logs", Path(kept, self.folder.name))
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
