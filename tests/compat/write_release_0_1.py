"""Wrote the folder `release_0_1`, with that release's code and a real cluster. It is kept to show how.

Run it from an empty folder, with commit 123a574 installed and `tests/support` on PYTHONPATH. The keys and the token
in those files are of a cluster that lasted for this run alone.
"""

import asyncio
import base64
import json
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import surface
from support import RayCluster, cli, cli_json

import raykernels
from raykernels import errors, model
from raykernels.client.files import ledger
from raykernels.jupyter import kernelspec, options
from raykernels.node import protocol
from raykernels.wire import calls, files, frames, health, ops, session

OUT = Path(__file__).parent / "release_0_1"

CONFIG = """\
version = 1
pass_env = ["HF_*"]
park_after = "5m"
idle_timeout = "3h"

[pool]
spares = 0

[journal]
disk = "32Mi"

[hibernation]
max_size = "1Gi"

[preemption]
default = "pause"

[sandbox]
network = "none"
mounts = ["/data:ro"]

[quotas.default]
kernels = 5
resources = { CPU = 8, memory = "16Gi" }

[profiles.small]
description = "Half a CPU"
resources = { CPU = 0.5 }
max = { CPU = 1 }

[groups.staff]
profiles = ["small"]
"""

CELL = """\
import functools, os, sys
import numpy as np
os.environ["FROM_CELL"] = "kept"
rate = 2
def scaled(x, by=3): return x * rate * by
def counter():
    count = 0
    def add():
        nonlocal count
        count += 1
    return add, lambda: count
add, read = counter(); add()
@functools.lru_cache(maxsize=7)
def square(n): return n * n
class Box:
    @functools.cached_property
    def size(self): return 4
box = Box()
grid = np.arange(8192.0).reshape(2, 4096); corner = grid[1:, :4:2]
with open(os.devnull, "w") as file: pass
shell, out = get_ipython(), sys.stdout
print("ready")
6 * 7
"""


def write(name, data):
    (OUT / name).parent.mkdir(parents=True, exist_ok=True)
    (OUT / name).write_bytes(data.encode() if isinstance(data, str) else data)


def write_what_a_cluster_stores():
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(16).hex(), RAY_USAGE_STATS_ENABLED="0")
    with RayCluster(cpus=1) as cluster:
        os.environ.update(cluster.env)
        write("config.toml", CONFIG)
        cli("up", "--config", OUT / "config.toml", "--name", "lab")
        token = cli_json("token", "create", "team", "--profile", "small", "--group", "staff", "--label", "a laptop")
        write("token.txt", token["token"])
        asked = {"name": "saved", "namespace": "team", "profile": "small", "env": {"GIVEN": "at the start"}}
        kernel = raykernels.start(**asked, detached=True)
        result = kernel.execute(CELL).raise_for_error()
        failed = kernel.execute("1 / 0")
        things = {"result": result, "failed": failed, "listing": raykernels.list_kernels("team")}
        things["report"] = kernel.hibernate()
        home = Path(cluster.env["RAYKERNELS_HOME"])
        stored = {f"snapshot.{part}": f"state/*/snapshots/*.{part}" for part in ("launch", "variables", "link")}
        stored |= {"record.json": "state/*/records/*", "credential.json": "state/*/credentials/*"}
        stored |= {"keys.json": "state/*/keys.json", "cluster.json": "clusters/lab.json"}
        for name, pattern in stored.items():
            [file] = home.glob(pattern)
            write(name, file.read_bytes())
        kernel.close()
    return things


def write_pickles(things):
    sandbox = model.SandboxInfo("landlock", "none", False, {"network": "no namespaces"})
    shm = health.ShmReport(True, [health.NodeShm(node_id="abc", host="a", verdict="warn", capacity=2**30)])
    versions, scratch = health.Versions("3.11.7", "0.1.0", "2.61.0"), health.Scratch(path="/scratch", free=5)
    node = health.NodeHealth(label="a", versions=versions, scratch=scratch, isolation={"node": "no"}, sandbox=sandbox)
    things["diagnosis"] = health.Diagnosis(False, [health.Check("relay", "fail", "silent")], shm, [node], "http://a")
    things["request"] = model.Request(namespace="team", grace=5, grant=model.Grant("id", ("small",), ("staff",)))
    details = {"usage": model.Usage(0.5, 1024), "link": model.LinkInfo("a:1", "curve", 0.25, 9, 3, 1)}
    details |= {"sandbox": sandbox, "owner": "me@laptop", "created": 1.5, "idle_since": 2.5}
    things["info"] = model.KernelInfo(id="1", name="k", namespace="team", state=model.State.parked, **details)
    kinds = [getattr(errors, name) for name in raykernels.__all__ if hasattr(errors, name)]
    things["errors"] = {kind.__name__: kind("the cause") for kind in kinds}
    things["loss"] = errors.StateLoss("the cause", {"lock": "it cannot be pickled"})
    write("objects.pickle", pickle.dumps(things, 4))


async def write_ledger():
    """The file's name is part of the format, and so is the mirror's place, which comes from the file `id`."""
    folder = Path("/projects/study")
    write("ledger/place.txt", ledger.place_of(folder))
    kept = ledger.Ledger(folder, "a mirror")
    async with kept.held():
        here, there = files.Stamp("file", 12, 1, 2, 0o644), files.Stamp("file", 12, 3, 4, 0o644)
        kept.entries["data/notes.txt"] = ledger.Agreed(here, there, b"digest")
        kept.entries["data"] = ledger.Agreed(files.Stamp("folder"), files.Stamp("folder"))
    for file in Path(os.environ["RAYKERNELS_HOME"]).glob("files/*"):
        if file.suffix != ".lock":
            write(f"ledger/files/{file.name}", file.read_bytes())


def write_kernelspec():
    argv = ["launch", "--cpus=2", "--memory=4Gi", "--label=zone=a", "--env=MODE=fast", "--detached", "-f", "unused"]
    spec = kernelspec.build("big", options.parse_launch(argv))
    spec["argv"][0] = "python"
    write("kernel.json", json.dumps(spec, indent=2) + "\n")


def write_link():
    sender = session.Ledger()
    sender.journals[session.Channel.SHELL].append([b"header", b"request"])
    image = b'{"image/png": "' + base64.b64encode(bytes(range(256)) * 3) + b'"}'
    sender.journals[session.Channel.IOPUB].append([image, b"a line of output\n" * 1000])
    data = session.Session(sender, {}, frames.prefix(frames.Kind.DATA, 7)).frames(0)
    loss = errors.StateLoss("the cause", {"lock": "it cannot be pickled"})
    link = {
        "hello": frames.pack(frames.Kind.HELLO, frames.Hello((1,), "0.1.0", "kernel-1")),
        "welcome": frames.pack(frames.Kind.WELCOME, frames.Welcome(1, "0.1.0", "head:6379")),
        "refused": frames.pack(frames.Kind.REFUSED, frames.Refused("revoked", True, True)),
        "call": frames.pack(frames.Kind.CALL, calls.call_of(3, ops.Find("team", "saved"))),
        "failure": frames.pack(frames.Kind.CALL, calls.Failure.of(3, loss)),
    }
    for name, frame in link.items():
        write(f"frames/{name}", frame)
    write("frames/data.hex", "".join(f"{frame.hex()}\n" for frame in data))


def write_fork_server_lines():
    messages = [
        protocol.Recipe("/run/socket", ("numpy",), 3),
        protocol.OneMore(),
        protocol.Walls("/scratch", "landlock", "none", readable=("/data",), ray=True, processes=64),
        protocol.Ceiling(2**30, 2**20, False, 64),
        protocol.Peek(),
        protocol.Claim("/scratch", "/scratch/work", {"A": "1"}, {"B": "2"}, "bash", True),
        protocol.Ready(11, 10, "/run/kernel", "/run", "/scratch/work", {"transport": "ipc"}, True),
        protocol.Unfit(),
        protocol.Failed("no sandbox", True),
        protocol.Interrupt(),
        protocol.Exited(-9, "Killed", 5, 4),
    ]
    write("fork_server.jsonl", b"".join(map(protocol.line, messages)))


if __name__ == "__main__":
    if hasattr(ops.Find, "wire_name"):
        sys.exit("This is a later raykernels. Install commit 123a574.")
    shutil.rmtree(OUT, ignore_errors=True)
    for part, facts in surface.PARTS.items():
        write(f"surface/{part}.txt", "".join(f"{line}\n" for line in sorted(set(facts()))))
    write_pickles(write_what_a_cluster_stores())
    with tempfile.TemporaryDirectory() as os.environ["RAYKERNELS_HOME"]:
        asyncio.run(write_ledger())
    write_kernelspec()
    write_link()
    write_fork_server_lines()
