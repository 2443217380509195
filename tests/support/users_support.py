"""One cluster for the tests of several users, and clients for its gateway."""

import json
import os
import subprocess
import sys
import uuid
from typing import NamedTuple

import pytest
import requests
import websocket
import zmq
from jupyter_server.services.kernels.connection import base
from support import SHARED, RayCluster, free_port, until

from raykernels.client.discovery import access, clusters, relay
from raykernels.net.connection import Keys
from raykernels.wire.jupyter import is_notice
from raykernels.wire.ops import ListKernels, StopKernel
from raykernels.wire.users import Credential, Issue, Revoke

V1 = "v1.kernel.websocket.jupyter.org"
CONFIG = """
park_after = 0
pool.spares = 0
preemption.enabled = false

[users]
profiles = ["small", "locked"]
max_kernels = 3

[quotas.default]
kernels = 1

[quotas.eve]
kernels = 2

[quotas.gus]
kernels = 2

[groups.vision]
profiles = ["special"]
quota = { kernels = 2 }

[profiles.small]
description = "Small"
resources = { CPU = 0.25, memory = "512Mi" }
max = { CPU = 0.5 }
isolation = "process"

[profiles.special]
resources = { CPU = 0.25, widget = 1 }
isolation = "process"

[profiles.locked]
resources = { CPU = 0.25 }
"""


class Holder(NamedTuple):
    """`name` is that of a saved cluster, for `cluster=`."""

    id: str
    token: str
    name: str


class Site:
    def __init__(self, cluster=None):
        self.ray = cluster or RayCluster(cpus=4, resources={"widget": 2})
        self.address, self.env = self.ray.address, self.ray.env

    def ask(self, op):
        return relay.ask(clusters.find(self.address), op)

    def issue(self, namespace, **fields):
        """As `token create` and `login` do, without their two processes."""
        public, secret = (key.decode() for key in zmq.curve_keypair())
        issued = self.ask(Issue(Credential(key=public, namespace=namespace, **fields)))
        ours = clusters.find(self.address).access
        token = access.to_token(ours.relays, Keys(ours.keys.relay, secret), namespace)
        access.save(access.named(issued.id), access.from_token(token))
        return Holder(issued.id, token, issued.id)

    def revoke(self, holder):
        self.ask(Revoke(holder.id))

    def kernels(self, namespace=None, dead=False):
        return self.ask(ListKernels(namespace, dead))


_site = []


@pytest.fixture(scope="session")
def shared_site():
    """Each module that imports a fixture gets its own, so the cluster is kept here."""
    if not _site:
        site = Site()
        SHARED.callback(site.ray.close)
        site.ray.up(CONFIG)
        _site.append(site)
    return _site[0]


@pytest.fixture
def site(shared_site):
    yield shared_site
    for info in shared_site.kernels():
        shared_site.ask(StopKernel(info.id, "the test is over"))
    for name in access.saved_names():
        access.named(name).unlink()


class Server:
    """A process that serves HTTP at `url`. `probe` is a path that answers once it is up."""

    def __init__(self, command, url, probe, log, env=None, verify=True):
        self.command, self.url, self.probe, self.log, self.verify = command, url, probe, log, verify
        self.env = {**os.environ, **(env or {})}
        self.start()

    def start(self):
        with self.log.open("a") as output:
            self.process = subprocess.Popen(
                list(map(str, self.command)), stdout=output, stderr=output, env=self.env, cwd=self.log.parent
            )

    def ready(self):
        def answers():
            assert self.process.poll() is None, self.log.read_text()
            try:
                return self.call("GET", self.probe).status_code == 200
            except requests.ConnectionError:
                return False

        until(answers, 120)
        return self

    def call(self, method, path, token=None, **options):
        return call(method, f"{self.url}/{path}", token, **{"verify": self.verify, **options})

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            print(self.log.read_text()[-6000:])


def call(method, url, token=None, **options):
    with requests.Session() as session:
        session.trust_env = False
        headers = {"Authorization": f"token {token}"} if token else {}
        return session.request(method, url, headers=headers, timeout=90, allow_redirects=False, **options)


def gateway(site, folder, *options, scheme="http", verify=True):
    port = free_port()
    command = [sys.executable, "-m", "raykernels", "gateway", "--auth=token", f"--port={port}", *options]
    return Server(command, f"{scheme}://127.0.0.1:{port}", "health", folder / f"gateway-{port}.log", site.env, verify)


class Notebook:
    """A kernel's websocket, as a browser holds it. It reads and writes with Jupyter's own functions."""

    def __init__(self, url, kernel, token, *, v1=False, session=None, **options):
        self.session = session or uuid.uuid4().hex
        self.socket = websocket.create_connection(
            f"ws{url[4:]}/api/kernels/{kernel}/channels?session_id={self.session}",
            header={"Authorization": f"token {token}"},
            subprotocols=[V1] if v1 else None,
            timeout=60,
            http_no_proxy=["127.0.0.1"],
            skip_utf8_validation=True,
            **options,
        )
        self.v1 = v1

    def send(self, msg_type, content, channel="shell", buffers=()):
        header = {"msg_id": uuid.uuid4().hex, "msg_type": msg_type, "session": self.session, "version": "5.3"}
        message = {"header": header, "parent_header": {}, "metadata": {}, "content": content}
        if self.v1:
            parts = [json.dumps(part).encode() for part in message.values()]
            self.socket.send_binary(base.serialize_msg_to_ws_v1([*parts, *buffers], channel))
        elif buffers:
            self.socket.send_binary(base.serialize_binary_message({**message, "channel": channel, "buffers": buffers}))
        else:
            self.socket.send(json.dumps({**message, "channel": channel}))
        return header["msg_id"]

    def receive(self):
        """None once the socket is closed."""
        if not (frame := self.socket.recv()):
            return None
        if not self.v1:
            return json.loads(frame) if isinstance(frame, str) else base.deserialize_binary_message(frame)
        channel, parts = base.deserialize_msg_from_ws_v1(frame)
        fields = zip(("header", "parent_header", "metadata", "content"), map(json.loads, parts[:4]), strict=True)
        return {**dict(fields), "channel": channel, "buffers": parts[4:]}

    def wait_for(self, msg_type):
        while (message := self.receive())["header"]["msg_type"] != msg_type:
            pass
        return message

    def wait_until_closed(self):
        while self.receive():
            pass

    def begin(self, code):
        content = {"code": code, "silent": False, "allow_stdin": True, "stop_on_error": False}
        return self.send("execute_request", content)

    def finish(self, request):
        """Every message of a cell."""
        messages, ends = [], 0
        while ends < 2:
            message = self.receive()
            assert message, f"the websocket closed, after {messages}"
            if message["parent_header"].get("msg_id") == request:
                messages.append(message)
                ends += message["channel"] == "shell" or message["content"].get("execution_state") == "idle"
        return messages

    def run(self, code):
        return text_of(self.finish(self.begin(code)))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close(timeout=0.1)
        self.socket.shutdown()


def text_of(messages):
    """What a cell printed, or its error. On a slow day there is also a notice that the kernel is on its way."""
    contents = [message["content"] for message in messages if message["channel"] == "iopub" and not is_notice(message)]
    return "".join(each.get("text") or ": ".join(filter(None, map(each.get, ("ename", "evalue")))) for each in contents)
