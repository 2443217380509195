"""With no cluster: one is started on demand, keeps to loopback, and stops by itself."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# An interface with a default route, so that Ray has somewhere else to listen and to send. It leads nowhere.
WITH_A_NETWORK = """
ip link set lo up
ip link add near type veth peer name far
echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6
ip address add 192.0.2.2/24 dev near
ip link set near up; ip link set far up
ip route add default via 192.0.2.1
"$@"
exit
"""
PROGRAM = """
import json, psutil, raykernels, sys
from support import cli, cli_json, until

def ray_runs():
    found = [process.info for process in psutil.process_iter(["name", "status"])]
    return any(info["name"] in ("raylet", "gcs_server") and info["status"] != "zombie" for info in found)

assert cli_json("ls") == [] and not ray_runs()
with raykernels.start() as kernel:
    assert kernel.execute("import ray; ray.init(); ray.get(ray.remote(num_cpus=0)(lambda: 42).remote())").text == "42"
    assert 'raylet' not in [child.name() for child in psutil.Process().children(recursive=True)]  # VS Code ends those
    assert [info["id"] for info in cli_json("ls")] == [kernel.id]
    listening = {c.laddr.ip.removeprefix("::ffff:") for c in psutil.net_connections() if c.status == "LISTEN"}
    cli("up", "--config", sys.argv[1])
    assert kernel.execute("1").ok
until(lambda: not ray_runs())
print(json.dumps([sorted(listening), psutil.net_io_counters(pernic=True)["near"].packets_sent]))
"""


def test_the_embedded_cluster(tmp_path):
    unshare = [
        "unshare",
        "--net",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        *["--map-root-user"] * bool(os.getuid()),
    ]
    if not shutil.which("ip") or not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this needs iproute2 and the right to make namespaces")
    (config := tmp_path / "config.toml").write_text("stop_after = 1")
    env = {name: text for name, text in os.environ.items() if not name.startswith(("RAY_", "RAYKERNELS_"))}
    env.update(
        RAYKERNELS_HOME=str(tmp_path / "home"),
        HOME=str(tmp_path),
        TMPDIR=(temporary := tempfile.mkdtemp(prefix="as-long-as-a-macs-" * 2, dir="/tmp")),
        PYTHONPATH=str(Path(__file__).parents[1] / "support"),
    )
    command = [*unshare, "sh", "-ec", WITH_A_NETWORK, "-", sys.executable, "-c", PROGRAM, config]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    shutil.rmtree(temporary)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Starting an embedded Ray") == 1
    assert json.loads(done.stdout) == [["127.0.0.1"], 0]
