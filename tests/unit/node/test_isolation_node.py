"""The parts of a sandbox that need no cluster."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from nobody import as_nobody
from support import python

from raykernels.config import Config, Profile
from raykernels.errors import InvalidRequest
from raykernels.model import Request
from raykernels.node.protocol import SandboxSpec
from raykernels.node.sandbox import bubblewrap, device_files, disk, landlock, linux, view
from raykernels.policy import admission
from raykernels.policy.capacity import Node

# A network of the test's own, with a default route that leads nowhere. Its "outside world" is two local addresses.
WORLD = """
ip link set lo up; ip link add out type veth peer name end; ip link set out up; ip link set end up
ip address add 10.9.0.2/24 dev out; ip route add default via 10.9.0.1
ip address add 10.8.0.1/32 dev lo; ip address add 10.8.0.2/32 dev lo
exec "$@"
"""
REACH = """
import json, os, socket, tempfile
from pathlib import Path
from raykernels.node import sandbox
from raykernels.node.linux import children
from raykernels.node.protocol import SandboxSpec

server = socket.create_server(("0.0.0.0", 0))
port = server.getsockname()[1]

def reaches(host, tied=False):
    try:
        with socket.socket() as connection:
            if tied:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"out")
            connection.settimeout(20)
            connection.connect((host, port))
        return True
    except OSError:
        return False

def report(kind):
    hosts = {"outside": "10.8.0.1", "blocked": "10.8.0.2", "loopback": "127.0.0.1", "node": "10.9.0.2"}
    reached = [name for name, host in hosts.items() if reaches(host)]
    print(json.dumps([kind, reached + ["blocked, by its interface"] * reaches("10.8.0.2", tied=True)]), flush=True)

children.adopt_orphans()
for network, path in (("outbound", os.environ["PATH"]), ("none", os.environ["PATH"]), ("outbound", None)):
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(scratch := f"{folder}/scratch")
        os.symlink(__import__("shutil").which("bwrap"), f"{folder}/bwrap")
        os.environ["PATH"] = path or folder  # without pasta
        spec = SandboxSpec(scratch, "bubblewrap", network, ("10.8.0.2/32",), shm=2**20)
        box = sandbox.build(spec, Path(folder, "box"))
        os.waitpid(box.fork(lambda: report([box.info.network, box.info.debugger, list(box.info.gaps)]), [server]), 0)
        children.kill_children()
"""


@pytest.mark.skipif(
    bool(bubblewrap.Bubblewrap.problem()) or not (shutil.which("pasta") and shutil.which("ip")),
    reason="it needs bubblewrap, passt and iproute2",
)
@pytest.mark.parametrize("another_user", [False, True])
def test_the_way_out(another_user):
    if another_user and os.getuid():
        pytest.skip("only root can become another user")
    command = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else []), "sh", "-ec", WORLD, "sh"]
    command += [*(as_nobody() if another_user else []), sys.executable, "-c", REACH]
    done = subprocess.run(command, capture_output=True, text=True)
    assert [json.loads(line) for line in done.stdout.splitlines()] == [
        [["outbound", True, []], ["outside"]],
        [["none", True, []], []],
        [["node", False, ["network"]], ["outside", "blocked", "loopback", "node"]],
    ], done.stderr


@pytest.mark.skipif(bool(why := landlock.Landlock.problem()), reason=f"{why}")
def test_a_landlock_that_knows_no_sockets_hides_their_paths_and_is_recognised(tmp_path):
    program = f"""
        import os, socket
        from pathlib import Path
        from raykernels.node import sandbox
        from raykernels.node.protocol import SandboxSpec
        from raykernels.node.sandbox import landlock, linux

        landlock.abi = lambda: 6
        os.chdir({str(tmp_path)!r})
        os.mkdir("scratch")
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(path := os.path.abspath("s"))
        listener.listen()

        def inside():
            for act in (
                lambda: open("/proc/net/unix"),
                lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 4),
                lambda: os.listdir(os.path.dirname(path)),
                os.openpty,
                lambda: open("/proc/self/status"),
            ):
                try:
                    print(bool(act()), flush=True)
                except OSError:
                    print(False, flush=True)
            (connection := socket.socket(socket.AF_UNIX)).connect(path)
            connection.recv(1)

        box = sandbox.build(SandboxSpec(os.path.abspath("scratch"), "landlock"), Path("box").absolute())
        box.fork(inside, [listener])
        print(linux.is_from_a_sandbox(listener.accept()[0]), "sockets" in box.info.gaps)
        (ours := socket.socket(socket.AF_UNIX)).connect(path)
        print(linux.is_from_a_sandbox(listener.accept()[0]))
    """
    assert python(program).stdout.split() == ["False"] * 4 + ["True"] * 3 + ["False"]


@pytest.mark.parametrize("release", ["6.12.9-200.fc41.x86_64", "6.12.55+", "6.12+unreleased-amd64", "6.12-rc1"])
def test_a_release_of_linux_is_read_whatever_its_vendor_adds(release, monkeypatch):
    monkeypatch.setattr(linux.platform, "release", lambda: release)
    assert linux.version() == (6, 12)


def test_a_node_with_neither_method_refuses():
    program = """
        from raykernels.node.sandbox import isolation
        from raykernels.node.sandbox import landlock
        landlock.abi = lambda: 3
        print(isolation.available()["sandbox"])
    """
    said = python(program, env={"PATH": "/nowhere"}).stdout
    assert "bubblewrap is not installed; its Landlock (version 3) cannot stop a kernel from killing" in said


def test_what_is_hidden_is_left_out_of_a_folder_that_is_shown(tmp_path, monkeypatch):
    __import__("uv").find_uv_bin()  # while the modules that this needs can still be found
    for name in ("lib/code", "var/state", "var/other"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "var/state")
    monkeypatch.setattr(sys, "path", ["/", os.path.expanduser("~"), "/etc", str(tmp_path)])
    shown = view.readable(SandboxSpec("", hidden=(str(tmp_path / "var/state"),)))
    assert [path for path in shown if path.is_relative_to(tmp_path)] == [tmp_path / "lib", tmp_path / "var/other"]
    assert not {Path("/"), Path.home(), Path("/etc"), Path("/etc/shadow")} & set(shown)


def test_gpus_are_counted_as_the_container_sees_them(tmp_path):
    (tmp_path / "dev").mkdir()
    for bus, minor, present in (("0000:01", 2, False), ("0000:02", 5, True), ("0000:03", 0, True)):
        (folder := tmp_path / "proc/driver/nvidia/gpus" / bus).mkdir(parents=True)
        (folder / "information").write_text(f"Model: \t X\nGPU UUID: \t GPU-{minor}\nDevice Minor: \t {minor}\n")
        if present:
            (tmp_path / f"dev/nvidia{minor}").touch()
    found = {name: Path(device).name for name, device in device_files.gpus(tmp_path).items()}
    assert found == {"0": "nvidia5", "GPU-5": "nvidia5", "1": "nvidia0", "GPU-0": "nvidia0"}


def test_scratch_is_measured_without_following_links(tmp_path):
    (scratch := tmp_path / "scratch/closed").mkdir(parents=True)
    for file in (tmp_path / "outside", scratch / "inside"):
        file.write_bytes(os.urandom(2**20))
    os.link(scratch / "inside", scratch / "again")
    (scratch / "link").symlink_to(tmp_path)
    scratch.chmod(0)
    assert 2**20 <= disk.used(scratch.parent) < 1.1 * 2**20
    scratch.joinpath(*"d" * disk.MAX_DEPTH).mkdir(parents=True)
    assert disk.used(scratch.parent) >= disk.UNKNOWABLE


def test_a_single_use_node_is_for_those_who_ask_for_one():
    config = Config(profiles={"alone": Profile(isolation="node")})
    for asked in ({"isolation": "node"}, {"profile": "alone"}, {"resources": {"isolated": 1}}):
        request = admission.resolve(Request(namespace="a", name="b", **asked), config)
        assert (request.isolation, request.resources) == ("node", {"isolated": 1})
    with pytest.raises(InvalidRequest, match="single-use"):
        admission.resolve(Request(namespace="a", name="b", isolation="process", resources={"isolated": 1}), config)
    offer = {"isolated": 1, "CPU": 2}
    assert Node("idle", offer, free=offer).suits({"isolated": 1}, {})
    assert not Node("idle", offer, free=offer).suits({"CPU": 1}, {})
    assert not Node("head", offer, free=offer, head=True).suits({"isolated": 1}, {})
    assert not Node("busy", offer, free={"isolated": 1, "CPU": 1}).suits({"isolated": 1}, {})
